"""Guards on code: the functions that ran in a capture, and the globals, class attributes and cells that they name.

The walk starts at the classes and functions in a module's state, and goes on only through functions
that ran. Functions go by a digest of their code and plain data by value, so the guards hold in a graph
file too. Within a process, the identity of all that the walk read says cheaply that nothing has changed.
"""

import dis
import functools
import gc
import logging
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from itertools import chain
from operator import is_
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onediff_sd.compiler.guards.closures import ABSENT, cell_contents
from onediff_sd.compiler.guards.dict_watch import DictWatch
from onediff_sd.compiler.guards.digests import UniqueNames, code_digest, digest, name_of, without_folders
from onediff_sd.compiler.guards.snapshot import VERSIONED
from onediff_sd.compiler.guards.state import BY_REPR, key_ids
from onediff_sd.compiler.hints import Hints
from onediff_sd.utils.namespaces import unproxied

LOOKUPS = ("getattr", "hasattr", "vars", "__dict__")
DEPTH = 3  # of the objects under a global that are followed without a name to go by
# What the objects that wrap a function hold it by.
WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
}


class Ran(NamedTuple):
    """The functions that a capture ran."""

    digests: Collection[str]
    names: Collection[str]  # all that their code mentions


class CodeGuards:
    """`guards` has only what exists now: a library's lazy imports differ from one process to the next."""

    def __init__(self, roots: Iterable[object], ran: Ran, hints: Hints) -> None:
        self.guards: dict[str, str] = {}
        self.reached: dict[int, object] = {}  # every object, container, cell and namespace that was met, by id
        self.keys: set[int] = set()  # the ids of the keys of those dicts and sets
        self._ran = frozenset(ran.digests)
        self._names = frozenset(ran.names)
        self._hints = hints
        self._unique = UniqueNames()
        self._described: dict[int, str] = {}
        self._function_tables: dict[str, Collection[str]] = {}  # the keys of such registries, by path
        self._snapshot = _Snapshot()
        functions = []
        for root in (*roots, Tensor):
            if isinstance(root, FunctionType):
                functions.append(root)
                self._globals_of(root)
            else:
                self._describe(root, "", names=self._names)
        self.outside = frozenset(self.reached)  # what the code reaches other than through the state
        for function in functions:
            self._function(function, is_root=True)
        self._guard_absent_entries()
        self._snapshot.take()

    def are_current(self) -> bool:
        return self._snapshot.holds()

    def difference(self, assumed: Mapping[str, str]) -> str | None:
        """The first guard that no longer holds, in words."""
        changed = (path for path, guard in assumed.items() if self.guards.get(path, guard) != guard)
        return next((f"{path} changed" for path in changed), None)

    def _guard(self, path: str, value: object, registry: bool = False, names: Collection[str] | None = None) -> None:
        self.guards[path] = self._describe(value, path, registry, names)

    def _describe(self, value: object, path: str, registry: bool = False, names: Collection[str] | None = None) -> str:
        """Adds the guards of what `value` holds. Of a `registry`, only the functions matter."""
        if value is ABSENT or isinstance(value, logging.Logger):
            return "absent" if value is ABSENT else "a logger"
        if isinstance(value, str | bytes | PurePath):  # a graph file must not carry a path or a secret
            return f"text {digest(repr(value).encode())}"
        if isinstance(value, (*BY_REPR, float, torch.device)):
            return repr(value)
        if isinstance(value, ModuleType):
            self._python_module(value, self._names if names is None else names)
            return f"module {without_folders(value.__name__)}"
        if id(value) not in self._described:
            self.reached[id(value)] = value
            self._described[id(value)] = "itself"  # for a cycle
            self._described[id(value)] = self._composite(value, path, registry)
        return self._described[id(value)]

    def _composite(self, value: object, path: str, registry: bool) -> str:
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, Tensor):  # a graph that reads its values is refused
            return f"{value.dtype}{list(value.shape)}"
        if isinstance(value, np.ndarray):
            self._snapshot.arrays.append(value)
            return f"{value.dtype}{list(value.shape)} {digest(value.tobytes())}"
        if isinstance(value, dict | list | tuple | set | frozenset | deque):
            return self._container(value, path, registry)
        if isinstance(value, weakref.WeakKeyDictionary | weakref.WeakSet):
            return self._describe(vars(value)["data"], path, registry)
        if type(value) in WRAPPERS:
            for name in WRAPPERS[type(value)]:
                self._guard(f"{path}.{name}", getattr(value, name), registry)
            return type(value).__name__
        if isinstance(value, functools._lru_cache_wrapper):  # a full cache hides that its function would run
            self._guard(f"{path}.__wrapped__", value.__wrapped__)
            return f"cached {code_digest(value.__wrapped__.__code__) if hasattr(value.__wrapped__, '__code__') else ''}"
        return self._object(value, path, registry)

    def _function(self, function: FunctionType, is_root: bool = False) -> str:
        """The state has a root's closure, and its globals were walked first."""
        code = function.__code__
        home = function.__globals__.get("__name__", "")
        self._snapshot.functions.append(function)
        if code_digest(code) not in self._ran:
            wrapped = self._describe(vars(function).get("__wrapped__"), name_of(function))
            return f"a function of {without_folders(home).partition('.')[0]}" + (
                f" around {wrapped}" if "code" in wrapped else ""
            )

        path = self._unique(f"{name_of(function)} {code_digest(code)}", function)
        registry = self._hints.is_library(home)
        usage = usage_of(code)
        if not is_root:
            self._globals_of(function)
        cells = () if is_root else function.__closure__ or ()
        for name, cell in zip(code.co_freevars, cells):
            self.reached[id(cell)] = cell
            self._snapshot.cells.append(cell)
            self._named(f"{path}: {name}", cell_contents(cell), registry, name in usage.caches, usage.names)
        self._guard(f"{path}: defaults", function.__defaults__, registry)
        self._guard(f"{path}: keyword defaults", function.__kwdefaults__, registry)
        if not registry:
            self._attributes(vars(function), path, registry)
            self._environment(usage)
        if usage.computes_names and not registry:
            named = {name: function.__globals__.get(name) for name in usage.globals}
            named |= zip(code.co_freevars, map(cell_contents, cells))
            for name, value in named.items():
                self._every_attribute(value, f"{path}: all of {name}", DEPTH)
        return f"code {path}"

    def _globals_of(self, function: FunctionType) -> None:
        if not self._has_run(function):
            return
        usage = usage_of(function.__code__)
        for name in usage.globals:
            self._global(function.__globals__, name, usage)
        for name in usage.imports:  # `import x` inside the function
            if name in sys.modules:
                self._python_module(sys.modules[name], usage.names)

    def _environment(self, usage: "Usage") -> None:
        """A function that reads the environment may read any variable that it mentions."""
        for name in sorted(usage.names) if usage.names & {"environ", "getenv"} else ():
            self._snapshot.variables.append(name)
            self._guard(f"${name}", os.environ.get(name))

    def _global(self, namespace: dict[str, Any], name: str, usage: "Usage") -> None:
        home = namespace.get("__name__", "")
        if _is_dunder(name) or name in self._hints.ignored(sys.modules.get(home)):
            return
        self.reached[id(namespace)] = namespace
        value = self._snapshot.read(namespace, name)
        path = f"{self._unique(home, namespace)}.{name}"
        self._named(path, value, self._hints.is_library(home), name in usage.caches, usage.names)

    def _named(self, path: str, value: object, registry: bool, is_cache: bool, names: Collection[str]) -> None:
        if is_cache and isinstance(value, dict):
            self.reached[id(value)] = value
            self._described.setdefault(id(value), "a cache")
        self._guard(path, value, registry, names)

    def _python_module(self, module: ModuleType, names: Collection[str], seen: tuple[ModuleType, ...] = ()) -> None:
        """Its attributes that one function mentions."""
        if module in seen or is_standard(module.__name__):
            return
        namespace = vars(module)
        library = self._hints.is_library(module.__name__)
        for name in sorted((namespace.keys() & names) - self._hints.ignored(module)):
            value = self._snapshot.read(namespace, name)
            if isinstance(value, ModuleType):
                self._python_module(value, names, (*seen, module))
            elif not _is_dunder(name):
                self._guard(f"{self._unique(module.__name__, namespace)}.{name}", value, library)

    def _class(self, kind: type) -> str:
        path = self._unique(name_of(kind), kind)
        if is_standard(kind.__module__):
            return path
        self._attributes(vars(kind), path, self._hints.is_library(kind.__module__))
        bases = [self._describe(base, "") for base in kind.__bases__]
        self.guards[f"{path}: bases"] = ", ".join(bases)
        return path

    def _object(self, value: object, path: str, registry: bool) -> str:
        kind = self._describe(type(value), "")
        namespace = getattr(value, "__dict__", None) if type(value).__dictoffset__ else None
        if not registry and _HiddenAttributes.are_in(value):
            self._attributes(_HiddenAttributes(value), path, registry)
        elif isinstance(namespace, dict):
            self.reached[id(namespace)] = namespace
            self._attributes(namespace, path, registry)
        elif callable(value) and hasattr(value, "__name__"):  # written in C
            return name_of(value)
        return f"a {kind}"

    def _attributes(self, namespace: Mapping[str, object], path: str, registry: bool) -> None:
        """Those that the code mentions, and those that run without a mention, as `__call__` does."""
        self._snapshot.views.append(namespace)  # its keys, for one that is added
        chosen = []
        for name, value in list(namespace.items()):
            special = isinstance(value, FunctionType) and (_is_dunder(name) or self._has_run(value))
            if special or (name in self._names and not _is_dunder(name)):
                chosen.append(name)
        self.guards[f"{path}: what it defines"] = digest(" ".join(sorted(chosen)).encode())
        for name in sorted(chosen):
            self._guard(f"{path}.{name}", self._snapshot.read(namespace, name), registry)

    def _every_attribute(self, owner: object, path: str, depth: int) -> None:
        home = owner.__name__ if isinstance(owner, ModuleType) else getattr(owner, "__module__", None) or ""
        is_foreign = self._hints.is_library(home) or (isinstance(owner, ModuleType | type) and is_standard(home))
        if not depth or is_foreign or isinstance(owner, Tensor | logging.Logger) or not hasattr(owner, "__dict__"):
            return
        namespace = vars(owner)
        names = sorted(name for name in namespace.keys() - self._hints.ignored(owner) if not _is_dunder(name))
        self._snapshot.views.append(namespace)
        self.guards[path] = digest(" ".join(names).encode())
        for name in names:
            value = self._snapshot.read(namespace, name)
            self._guard(f"{path}.{name}", value)
            if not (callable(value) or isinstance(value, ModuleType)):
                self._every_attribute(value, f"{path}.{name}: all", depth - 1)

    def _container(self, container: Any, path: str, registry: bool) -> str:
        if isinstance(container, dict | set | frozenset):
            self.keys |= key_ids(container)
        if isinstance(container, dict):
            items = {_key_name(key): value for key, value in list(container.items())}
        else:
            ordered = sorted(container, key=repr) if isinstance(container, set | frozenset) else container
            items = {str(index): value for index, value in enumerate(ordered)}
        if registry and not isinstance(container, tuple):
            return self._registry(container, items, path) if isinstance(container, dict) else "a registry"
        self._snapshot.views += [container, container.values()] if isinstance(container, dict) else [container]
        for name, value in items.items():
            self._guard(f"{path}[{name}]", value, registry)
        return f"{type(container).__name__} of {digest(repr(list(items)).encode())}"

    def _registry(self, container: dict[object, object], items: dict[str, object], path: str) -> str:
        """Its keys do not count, since a library adds entries as it is imported."""
        holds_functions = all(callable(value) and not isinstance(value, type) for value in items.values())
        if holds_functions:  # any other may be a cache, which changes with each call
            self._snapshot.views += [container, container.values()]
            self._function_tables[path] = items.keys()
        for name, value in items.items():
            if holds_functions or (isinstance(value, FunctionType) and self._has_run(value)):
                self._guard(f"{path}[{name}]", value)
        return "a registry"

    def _guard_absent_entries(self) -> None:
        """A new entry in one table may hide another table's, as transformers' local attentions hide its global ones."""
        names = set().union(*self._function_tables.values())
        for path, present in self._function_tables.items():
            self.guards |= {f"{path}[{name}]": "absent" for name in sorted(names.difference(present))}

    def _has_run(self, function: FunctionType) -> bool:
        return code_digest(function.__code__) in self._ran


class _HiddenAttributes(Mapping[str, object]):
    """A live view of what an object keeps in slots, or apart for each thread or context."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self._slots = _slots_of(type(owner))

    @staticmethod
    def are_in(owner: object) -> bool:
        return isinstance(owner, ContextVar | threading.local) or bool(_slots_of(type(owner)))

    def _present(self) -> dict[str, object]:
        if isinstance(self._owner, ContextVar):
            return {"get": self._owner.get(ABSENT)}
        slots = {name: getattr(self._owner, name, ABSENT) for name in self._slots}
        return getattr(self._owner, "__dict__", {}) | slots

    def __getitem__(self, name: str) -> object:
        return self._present()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._present())

    def __len__(self) -> int:
        return len(self._present())


def _slots_of(kind: type) -> list[str]:
    bases = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for base in bases for name, member in base.items() if isinstance(member, MemberDescriptorType)]


class _Snapshot:
    def __init__(self) -> None:
        self.views: list[Collection[object]] = []
        self.cells: list[CellType] = []
        self.functions: list[FunctionType] = []
        self.arrays: list[np.ndarray] = []
        self.variables: list[str] = []  # of the environment
        self._reads: dict[tuple[int, str], tuple[Mapping[str, object], str]] = {}

    def read(self, namespace: Mapping[str, object], name: str) -> object:
        self._reads[id(namespace), name] = (namespace, name)
        return namespace.get(name, ABSENT)

    def take(self) -> None:
        """Most of what was read lies in dicts, whose versions spare us reading it again."""
        reads = self._reads.values()
        views = self.views
        behind = map(_versioned_dict, chain(views, (namespace for namespace, _ in reads)))
        self._watch = DictWatch({id(found): found for found in behind if found}.values())
        self._all = _Contents(views, reads)
        self._unversioned = _Contents(
            [view for view in views if not _versioned_dict(view)],
            [read for read in reads if not _versioned_dict(read[0])],
        )
        self._values = self._present_values()
        self._objects = self._present_objects()

    def holds(self) -> bool:
        if not (self._all if self._watch.written() else self._unversioned).hold():
            return False
        self._watch.accept()
        objects = self._present_objects()
        are_same = len(objects) == len(self._objects) and all(map(is_, objects, self._objects))
        return are_same and self._present_values() == self._values

    def _present_values(self) -> list[object]:
        return [*map(np.ndarray.tobytes, self.arrays), *map(os.environ.get, self.variables)]

    def _present_objects(self) -> list[object]:
        # Functions refer to their code and defaults. Reading those by name would call filelock's audit hook for each.
        return [*map(cell_contents, self.cells), *gc.get_referents(*self.functions)]


class _Contents:
    """All that some containers hold, and what some namespaces hold under certain names."""

    def __init__(self, views: list[Collection[object]], reads: Iterable[tuple[Mapping[str, object], str]]) -> None:
        self._views = views
        self._reads = list(reads)
        self._lengths = list(map(len, views))
        self._objects = self._present_objects()

    def hold(self) -> bool:
        return list(map(len, self._views)) == self._lengths and all(map(is_, self._present_objects(), self._objects))

    def _present_objects(self) -> list[object]:
        return [*(namespace.get(name, ABSENT) for namespace, name in self._reads), *chain.from_iterable(self._views)]


def _versioned_dict(container: object) -> dict[str, object] | None:
    """The dict that it is, or that a class's namespace shows, if every change of that advances its version."""
    behind = unproxied(container)
    return behind if type(behind) in VERSIONED and behind else None


class Usage(NamedTuple):
    """What a function's code mentions, with that of the functions and comprehensions inside it."""

    names: frozenset[str]
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    caches: frozenset[str]  # the globals and cells that it fills in as `name[key] = value`
    stores: bool  # whether it assigns to anything but its own variables
    computes_names: bool  # whether it may read an attribute that it does not mention


@functools.lru_cache(8192)
def usage_of(code: CodeType) -> Usage:
    instructions = list(dis.get_instructions(code))
    inner = [usage_of(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    words = {constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier()}

    def arguments(*opnames: str) -> set[str]:
        return {instruction.argval for instruction in instructions if instruction.opname in opnames}

    caches = {instructions[at].argval for at in range(len(instructions)) if _is_filled(instructions, at)}
    stores = arguments("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR")
    return Usage(
        names=frozenset(code.co_names).union(words, *(usage.names for usage in inner)),  # words are for `getattr`
        globals=tuple(sorted(arguments("LOAD_GLOBAL", "STORE_GLOBAL").union(*(usage.globals for usage in inner)))),
        imports=tuple(sorted(arguments("IMPORT_NAME").union(*(usage.imports for usage in inner)))),
        caches=frozenset(caches).union(*(usage.caches for usage in inner)),
        stores=bool(stores) or any(usage.stores for usage in inner),
        computes_names=any(_computes_name(instructions, at) for at in range(len(instructions)))
        or any(usage.computes_names for usage in inner),
    )


def _computes_name(instructions: list[dis.Instruction], at: int) -> bool:
    """Whether an attribute is looked up from here under a name that is no constant."""
    if instructions[at].opname == "LOAD_CONST" or instructions[at].argval not in LOOKUPS:
        return False
    depth = 0  # of the stack, above the function
    is_constant = False  # the last thing in the second argument's place
    for instruction in instructions[at + 1 :] if instructions[at].argval in ("getattr", "hasattr") else ():
        depth += dis.stack_effect(instruction.opcode, instruction.arg)
        if depth < 1:
            break
        if depth == 2:
            is_constant = instruction.opname == "LOAD_CONST"
    return not is_constant


def _is_filled(instructions: list[dis.Instruction], at: int) -> bool:
    """Whether the name that is loaded here is then assigned to under a key that is computed."""
    if instructions[at].opname not in ("LOAD_GLOBAL", "LOAD_DEREF"):
        return False
    depth = 0  # of the stack, above that name
    for index in range(at + 1, min(at + 16, len(instructions))):
        instruction = instructions[index]
        if instruction.argval == "setdefault" and index == at + 1:
            return True
        if instruction.opname == "STORE_SUBSCR":
            return depth == 1 and instructions[index - 1].opname not in ("LOAD_CONST", "LOAD_SMALL_INT")
        depth += dis.stack_effect(instruction.opcode, instruction.arg)
        if depth < 1:
            return False
    return False


def _key_name(key: object) -> str:
    if isinstance(key, type | FunctionType):
        return name_of(key)
    return key if isinstance(key, str) and key.isidentifier() else digest(repr(key).encode())


def _is_dunder(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def is_standard(python_module: str) -> bool:
    """A user's own module may have a name such as `code`, so the file's place counts too."""
    if python_module.partition(".")[0] not in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(python_module), "__file__", None)
    return file is None or file.startswith(sys.base_prefix)
