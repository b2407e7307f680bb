"""Notes which Python functions run during a trace, and takes back what they wrote outside the module."""

import functools
import gc
import random
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import SymInt, Tensor, nn
from torch.utils import _pytree as pytree

from onediff_sd.compiler.capture.call_events import python_calls
from onediff_sd.compiler.guards.closures import ABSENT, assigned, cell_contents
from onediff_sd.compiler.guards.code import DEPTH, CodeGuards, Ran, is_standard, usage_of
from onediff_sd.compiler.guards.digests import code_digest
from onediff_sd.compiler.hints import Hints

TRACER = ("onediff_sd", "torch", "sympy", "mpmath")  # but for torch.nn, which is a model's code
MUTATORS = frozenset({"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "clear"})
DRAWS = frozenset(random.__all__)  # NumPy's are reached through `random` too

Contents = dict[object, object]  # what a container or an object holds, by key, index or name


class Execution:
    def __init__(self, hints: Hints) -> None:
        self.users_code: dict[int, CodeType] = {}  # by id, since two modules may have equal code
        self.patch_calls = 0  # of a user's code that can see a size; import hooks and version checks cannot
        self.trust_is_broken = False
        self._hints = hints
        self._code: set[CodeType] = set()
        self._before: dict[int, tuple[str, object, Contents]] = {}  # a name, a container, and what it held
        self._globals: dict[tuple[int, str], tuple[dict[str, object], object]] = {}
        self._cells: dict[tuple[CodeType, str], object] = {}
        self._generators: tuple[Any, Any] | None = None  # the states of Python's and NumPy's
        self._iterators: list[str] = []  # that the code was about to advance

    def watching(self) -> AbstractContextManager[None]:
        return python_calls(self._on_call)

    @contextmanager
    def trusting(self) -> Iterator[None]:
        """Around a library's code of which something is assumed. A patch that runs inside breaks that trust."""
        before = self.patch_calls
        yield
        self.trust_is_broken |= self.patch_calls > before

    def ran(self) -> Ran:
        names = frozenset().union(*(usage_of(code).names for code in self._code))
        return Ran(sorted(map(code_digest, self._code)), sorted(names | {"forward"}))

    def undo(self, guards: CodeGuards) -> str | None:
        """Restores all that the model's code changed, and names the first such thing. A cache may keep plain data."""
        changed = list(self._iterators)
        for (_, name), (namespace, value) in self._globals.items():
            if id(namespace) in guards.reached and namespace.get(name, ABSENT) is not value:
                changed.append(name)
                _put(namespace, name, value)
        for name, owner, then in self._before.values():
            if id(owner) in guards.reached and _is_written(owner, then):
                changed.append(name)
                _restore(owner, then)
        for value in guards.reached.values():
            if isinstance(value, FunctionType):
                changed += self._undo_cells(value)
            elif isinstance(value, functools._lru_cache_wrapper) and self._filled(value.__wrapped__):
                value.cache_clear()  # it may hold fake tensors
        if self._generators and self._generators != _generator_states():
            changed.append("the random generator of Python or NumPy")
            random.setstate(self._generators[0])
            np.random.set_state(self._generators[1])
        return next(iter(changed), None)

    def _filled(self, cached: object) -> bool:
        code = getattr(cached, "__code__", None)
        return code in self._code and not usage_of(code).names.isdisjoint({"torch", "device", "dtype"})

    def _undo_cells(self, function: FunctionType) -> list[str]:
        changed = []
        cell: CellType
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            then = self._cells.get((function.__code__, name), ABSENT)
            if then is not ABSENT and cell_contents(cell) is not then:
                changed.append(name)
                cell.cell_contents = then
        return changed

    def _on_call(self, frame: FrameType) -> bool:
        """Whether it is a user's code, whose later calls matter too."""
        code = frame.f_code
        home = frame.f_globals.get("__name__", "")
        is_ours = home.partition(".")[0] in TRACER and not home.startswith("torch.nn.")
        if is_ours or is_standard(home) or code.co_name == "<module>":
            return False
        self._code.add(code)
        if self._hints.is_library(home):
            return False
        if id(code) not in self.users_code:
            self.users_code[id(code)] = code
            self._on_users_first_call(frame)
        if home.startswith("namedtuple_"):  # Python generates those constructors, and PyTorch calls some
            return False
        self.patch_calls += any(_shows_sizes(value, DEPTH) for value in frame.f_locals.values())
        return True

    def _on_users_first_call(self, frame: FrameType) -> None:
        usage = usage_of(frame.f_code)
        if usage.names & DRAWS:
            self._generators = self._generators or _generator_states()
        if "next" in usage.names:
            self._stop_before_iterators(frame)
        if usage.stores or usage.names & MUTATORS:
            self._keep_what_it_may_change(frame)

    def _stop_before_iterators(self, frame: FrameType) -> None:
        """An item that the trace took could not be put back."""
        code = frame.f_code
        named = {name: frame.f_globals.get(name) for name in usage_of(code).globals}
        named |= {name: frame.f_locals.get(name) for name in code.co_freevars if self._is_shared(code, name)}
        self._iterators += [name for name, value in named.items() if isinstance(value, Iterator)]
        if self._iterators:
            raise RuntimeError(f"it advances the iterator {self._iterators[0]}")

    def _is_shared(self, code: CodeType, name: str) -> bool:
        """Whether a closure's variable is older than the trace."""
        return not any(code in outer.co_consts and name in outer.co_cellvars for outer in self._code)

    def _keep_what_it_may_change(self, frame: FrameType) -> None:
        code = frame.f_code
        for name in usage_of(code).globals:
            value = frame.f_globals.get(name, ABSENT)
            if name in assigned(code, "STORE_GLOBAL"):
                self._globals.setdefault((id(frame.f_globals), name), (frame.f_globals, value))
            self._keep(name, value, DEPTH)
        variables = frame.f_locals
        for name in code.co_freevars:
            if name in assigned(code, "STORE_DEREF"):
                self._cells[code, name] = variables.get(name, ABSENT)
            self._keep(name, variables.get(name), DEPTH)
        if "self" in variables:
            self._keep(type(variables["self"]).__name__, type(variables["self"]), DEPTH)

    def _keep(self, name: str, value: object, depth: int) -> None:
        if not depth or id(value) in self._before or isinstance(value, ModuleType | Tensor):
            return
        home = (value if isinstance(value, type) else type(value)).__module__
        is_plain_object = hasattr(value, "__dict__") and not self._hints.is_library(home) and home != "logging"
        if not (is_plain_object or isinstance(value, dict | list | set | deque)):
            return
        contents = _contents(value)
        self._before[id(value)] = (name, value, contents)
        for inner in contents.values():
            self._keep(name, inner, depth - 1)


def _shows_sizes(value: object, depth: int) -> bool:
    """Calls none of the value's methods, since it may be half built."""
    if depth and issubclass(type(value), dict | list | tuple):
        return any(_shows_sizes(inner, depth - 1) for inner in gc.get_referents(value))
    return issubclass(type(value), Tensor | SymInt | nn.Module)


def _generator_states() -> tuple[Any, Any]:
    """In plain numbers, which can be compared."""
    name, key, *rest = np.random.get_state()
    return random.getstate(), (name, list(key), *rest)


def _contents(owner: object) -> Contents:
    if isinstance(owner, list | set | deque):
        return dict(enumerate(owner))
    if isinstance(owner, dict):
        return dict(owner)
    return {name: value for name, value in vars(owner).items() if not name.startswith("__")}


def _is_written(owner: object, then: Contents) -> bool:
    now = _contents(owner)
    if any(now.get(key, ABSENT) is not value for key, value in then.items()):
        return True
    added = [value for key, value in now.items() if key not in then]
    fills_a_cache = isinstance(owner, dict) and not pytree.tree_any(lambda x: isinstance(x, Tensor), added)
    return bool(added) and not fills_a_cache


def _restore(owner: object, then: Contents) -> None:
    if isinstance(owner, list | deque):
        owner.clear()
        owner.extend(then.values())
    elif isinstance(owner, set):
        owner.clear()
        owner.update(then.values())
    else:
        for key, value in (dict.fromkeys(_contents(owner), ABSENT) | then).items():
            _put(owner, key, value)


def _put(owner: object, key: Any, value: object) -> None:
    if not isinstance(owner, type):
        namespace = owner if isinstance(owner, dict) else vars(owner)
        namespace[key] = value
        if value is ABSENT:
            del namespace[key]
    elif value is ABSENT:
        delattr(owner, key)
    else:
        setattr(owner, key, value)
