"""Names for code that hold from one process to the next."""

import functools
import hashlib
from collections import defaultdict
from types import CodeType
from typing import Any


def name_of(value: Any) -> str:
    return without_folders(f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', value.__name__)}")


def without_folders(name: str) -> str:
    """A plug-in's module may be named by its path, which must not go into a graph file."""
    return name.replace("\\", "/").rpartition("/")[2]


def digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:12]


@functools.lru_cache(8192)
def code_digest(code: CodeType) -> str:
    """It follows what the code does, and not where it stands in which file."""
    signature = (code.co_argcount, code.co_kwonlyargcount, code.co_flags, code.co_varnames, code.co_freevars)
    handlers = getattr(code, "co_exceptiontable", b"")
    constants = [_constant(constant) for constant in code.co_consts]
    return digest(repr((code.co_code, code.co_names, signature, handlers, constants)).encode())


def _constant(constant: object) -> str:
    if isinstance(constant, CodeType):
        return code_digest(constant)
    return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)


class UniqueNames:
    """Numbers the things that share a name, such as a factory's classes, in the order in which they are met."""

    def __init__(self) -> None:
        self._holders: dict[str, list[int]] = defaultdict(list)

    def __call__(self, name: str, holder: object) -> str:
        name = without_folders(name)
        holders = self._holders[name]
        if id(holder) not in holders:
            holders.append(id(holder))
        number = holders.index(id(holder))
        return f"{name} #{number + 1}" if number else name
