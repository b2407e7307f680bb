"""Walks a module, or a call's arguments, and lists the guards: all in them that a graph may depend on."""

import enum
import functools
import logging
import pathlib
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm

from onediff_sd.compiler.adapters import Change, Unwrapped
from onediff_sd.compiler.guards.closures import ABSENT, cell_contents, marks_of, needs_its_copy
from onediff_sd.compiler.guards.digests import UniqueNames, code_digest, name_of
from onediff_sd.compiler.hints import Hints, Obstacle, Size
from onediff_sd.errors import CaptureError

Guards = dict[str, str | float]  # by path, what a graph assumes to be there

BY_REPR = (
    type(None),
    int,
    str,
    bytes,
    complex,
    range,
    slice,
    enum.Enum,
    pathlib.PurePath,
    logging.Logger,
    torch.dtype,
    np.generic,
)
COMMONEST = frozenset({type(None), bool, int, str})  # of those, tested first for speed
BY_NAME = (type, types.ModuleType, types.BuiltinFunctionType, types.MethodDescriptorType, torch._ops.OpOverloadPacket)
MEMBERS = ("_parameters", "_buffers", "_modules")
BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", *MEMBERS} | {"_compiled_call_impl"}
NOT_SETTINGS = BOOKKEEPING | set(MEMBERS)
OUTSIDE_FORWARD = frozenset({"forward", "_old_forward", "_hf_hook"})  # on the root, these have run before we are called
MARKS = ("_is_", "_dynamo_", "persistent")  # how the attributes begin that PyTorch and loaders leave on tensors


class Unreadable:
    """In a copy, takes the place of an object whose state we cannot watch."""

    def __init__(self, path: str, kind: type) -> None:
        self.__kind = kind  # under names that the code does not ask for
        self.__message = f"{path} is a {kind.__name__}, whose changes a graph cannot follow"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. PyTorch's C code goes by it too, and would read this as a Generator's memory."""
        return Unreadable if any(base.__module__.startswith("torch") for base in self.__kind.__mro__) else self.__kind

    def refuse(self, *_: object, **__: object) -> Any:
        raise CaptureError(self.__message)

    __getattr__ = __bool__ = __eq__ = __getitem__ = __len__ = __iter__ = __float__ = __array__ = refuse
    __int__ = __index__ = __mul__ = __rmul__ = __add__ = __radd__ = refuse
    __hash__ = None  # type: ignore[assignment]


class UnreadableFunction(Unreadable):
    __call__ = Unreadable.refuse


class State:
    """What `root` holds now, with guards by path, such as `down_blocks.0.resnets.0.norm1.eps`.

    Given `stand_in`, it also makes `copy`, a twin whose tensors and floats are what `stand_in(path, value)`
    returns. `stateful` are the digests of replaced `forward`s that are known to keep state.
    """

    def __init__(
        self,
        root: Any,
        hints: Hints,
        stand_in: Callable[[str, Any], object] | None = None,
        stateful: Collection[str] = (),
    ) -> None:
        self.root = root
        self.hints = hints
        self.stand_in = stand_in
        self.guards: Guards = {}
        self.tensors: dict[str, Tensor] = {}  # under the first path that reaches each
        self.sizes: dict[str, int] = {}
        self.adapters: dict[str, list[Change]] = {}  # by the path of the weight they add to
        self.containers: list[Any] = []  # the dicts, lists, sets and cells that a change would go through
        self.keyed: list[dict[object, object]] = []  # those of the dicts that are values, not namespaces
        self.objects: list[object] = []
        self.code: dict[object, str] = {}  # the classes, functions and Python modules in it, with their guards
        self.copies: dict[str, Any] = {}  # the twin's objects and containers
        self.originals: dict[int, tuple[str, object]] = {}  # by id, all that the twin has replaced, with its path
        self.keys: set[int] = set()  # the ids of its dicts' keys, which are not copied
        self.uncopied_cells: set[int] = set()  # their ids
        self.obstacle: Obstacle | None = None
        self._stateful = stateful
        self._unique = UniqueNames()
        self._seen: dict[int, tuple[str, object]] = {}
        self._cells: dict[int, tuple[str, types.CellType]] = {}
        self.copy = self._visit(root, "")
        if self.adapters and not self.obstacle and (reason := hints.cannot_merge(root, self.objects)):
            self.obstacle = Obstacle(reason)

    def _code_guard(self, value: object) -> str:
        """What the value itself refers to is for `code.py` to follow."""
        if value not in self.code:
            name = name_of(value)
            if isinstance(value, types.FunctionType):  # its closure is part of the state
                name = f"{name} {code_digest(value.__code__)}"
                self.code[value] = self._unique(name, value.__globals__)
            else:
                self.code[value] = self._unique(name, value) if isinstance(value, type) else name
        return self.code[value]

    def _visit(self, value: Any, path: str) -> Any:
        if type(value) in COMMONEST:
            self.guards[path] = repr(value)
            return value
        if isinstance(value, (nn.Module, Tensor)) and id(value) not in self._seen:
            return self._visit_mutable(value, path)
        if isinstance(value, float | np.floating):
            self.guards[path] = float(value) if value == value else "nan"
            return self.stand_in(path, value) if self.stand_in else value
        if isinstance(value, Size):
            self.guards[path] = "a size"
            self.sizes[path] = int(value)
            return self.stand_in(path, value) if self.stand_in else value
        if isinstance(value, BY_REPR):
            self.guards[path] = repr(value)
        elif isinstance(value, torch.device):
            self.guards[path] = value.type
        elif isinstance(value, BY_NAME):
            self.guards[path] = self._code_guard(value)
        elif isinstance(value, tuple | frozenset):
            items = self._items(value, path)
            if any(new is not old for new, old in zip(items, value)):
                return getattr(value, "_make", type(value))(items)
        elif id(value) in self._seen:
            first, copy = self._seen[id(value)]
            self.guards[path] = f"the same as {first or 'the root'}"
            return copy
        else:
            return self._visit_mutable(value, path)
        return value

    def _visit_mutable(self, value: Any, path: str) -> object:
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if isinstance(value, nn.Module):
            return self._module(value, path)
        if isinstance(value, types.FunctionType | types.MethodType | functools.partial):
            return self._function(value, path)
        if type(value) in (list, set):
            self.containers.append(value)
            copy = self._keep(value, path, type(value)())
            (copy.extend if isinstance(value, list) else copy.update)(self._items(value, path))
            return copy
        return self._dict(value, path) if isinstance(value, dict) else self._object(value, path)

    def _tensor(self, value: Tensor, path: str) -> object:
        shape = list(value.shape) if isinstance(self.root, nn.Module) else f"[{value.ndim} axes]"
        self.guards[path] = f"{value.dtype}{shape} on {value.device.type}"
        self.tensors[path] = value
        copy = self._keep(value, path, self.stand_in(path, value) if self.stand_in else value)
        if type(value) in (Tensor, nn.Parameter):  # a subclass's attributes are its own workings
            marks = frozenset(name for name in vars(value) if name.startswith(MARKS))
            attributes = self._entries(vars(value), path, marks)
            if self.stand_in:
                vars(copy).update(attributes)
        if self.stand_in and isinstance(value, nn.Parameter):
            copy._is_param = True  # for `isinstance`
        return copy

    def _dict(self, value: Any, path: str) -> object:
        self._keep(value, path, value)
        ignored = self.hints.ignored(value)
        entries = self._entries(value, path, ignored)
        attributes = getattr(value, "__dict__", {})
        self.keyed.append(value)
        if value is not self.root and not ignored:  # a library's config is read by key alone
            self.guards[path] = f"keys {list(value)}"
        if type(value) is not dict:  # diffusers' configs have each item as an attribute too, which may be set apart
            alike = frozenset(key for key in attributes if key in value and attributes[key] is value[key])
            others = self._entries(attributes, f"{path}.", alike | ignored)
            attributes = {key: entries[key] for key in alike & entries.keys()} | others
        if not self.stand_in:
            return value
        self.keys |= key_ids(value)
        factory = [value.default_factory] if isinstance(value, defaultdict) else []
        copy = self._keep(value, path, type(value)(*factory, entries))
        if attributes:
            vars(copy).update(attributes)
        return copy

    def _object(self, value: object, path: str) -> object:
        kind: Any = type(value)
        self.guards[path] = self._code_guard(kind)
        plain = kind.__new__ in (object.__new__, types.SimpleNamespace.__new__) and hasattr(value, "__dict__")
        if not plain or any(vars(base).get("__slots__") for base in kind.__mro__):
            self._note(value, path)
            return (UnreadableFunction if callable(value) else Unreadable)(path, kind)
        self.objects.append(value)
        copy = self._keep(value, path, kind.__new__(kind) if self.stand_in else value)
        entries = self._entries(vars(value), path, self.hints.ignored(value))
        if self.stand_in:
            vars(copy).update(entries)
        return copy

    def _keep(self, value: object, path: str, copy: object) -> Any:
        self._seen[id(value)] = (path, copy)
        self.copies[path] = copy
        if copy is not value:
            self._note(value, path)
        return copy

    def _note(self, original: object, path: str) -> None:
        self.originals.setdefault(id(original), (path, original))

    def _items(self, values: Collection[object], path: str) -> list[Any]:
        # A module's settings are lists or tuples according to whether they came from a file.
        kind = "" if isinstance(self.root, nn.Module) else f" in a {type(values).__name__}"
        self.guards[path] = f"{len(values)} items{kind}"
        ordered = sorted(values, key=repr) if isinstance(values, set | frozenset) else values
        return [self._visit(value, f"{path}.{index}") for index, value in enumerate(ordered)]

    def _entries(self, values: dict[Any, Any], path: str, skipped: frozenset[str] = frozenset()) -> dict[Any, Any]:
        self.containers.append(values)
        if not values:
            return {}
        prefix = f"{path}." if path else ""
        return {k: self._visit(v, f"{prefix}{k}") for k, v in values.items() if k not in skipped}

    def _function(self, function: Any, path: str) -> object:
        if isinstance(function, functools.partial):
            func, args, keywords = self._items((function.func, function.args, function.keywords), path)
            copy = self._keep(function, path, functools.partial(func, *args, **keywords))
            self._copy_attributes(function, copy, path)
            return copy
        if not isinstance(function, types.MethodType):
            return self._closure(function, path)
        name = getattr(function, "__name__", "")
        if getattr(type(function.__self__), name, None) is not function.__func__:
            return types.MethodType(*self._items((function.__func__, function.__self__), path))
        self.guards[path] = f"the method {name}"  # which is guarded with its class
        return types.MethodType(function.__func__, self._visit(function.__self__, f"{path}.self"))

    def _closure(self, function: types.FunctionType, path: str) -> types.FunctionType:
        code = function.__code__
        cells = function.__closure__ or ()
        self.guards[path] = self._code_guard(function)
        self.containers += cells
        paths = [f"{path}.{name}" for name in code.co_freevars]
        closure = tuple(map(self._cell, cells, paths))
        copy = types.FunctionType(code, function.__globals__, function.__name__, None, closure)
        self._keep(function, path, copy)
        for place, cell, new in zip(paths, cells, closure):
            if place not in self.guards:
                new.cell_contents = self._visit(cell.cell_contents, place)
        copy.__defaults__ = self._visit(function.__defaults__, f"{path}.defaults")
        copy.__kwdefaults__ = self._visit(function.__kwdefaults__, f"{path}.keyword_defaults")
        self._copy_attributes(function, copy, path)
        # Code may ask whether its activation is `F.relu`, so a function stands for itself where it can.
        if self.stand_in and not needs_its_copy(function, copy):
            del self.originals[id(function)]
            self.uncopied_cells.update(map(id, cells))
            return self._keep(function, path, function)
        return copy

    def _copy_attributes(self, function: object, copy: object, path: str) -> None:
        vars(copy).update(vars(function) | self._entries(vars(function), f"{path}.", marks_of(function)))

    def _cell(self, cell: types.CellType, path: str) -> types.CellType:
        """Its copy, which functions share as they do the cell. One that is not to be filled gets its guard here."""
        first, copy = self._cells.setdefault(id(cell), (path, types.CellType()))
        self._note(cell, path)
        if first != path:
            self.guards[path] = f"the same variable as {first}"
        elif cell_contents(cell) is ABSENT:
            self.guards[path] = "unset"
        return copy

    def _module(self, module: nn.Module, path: str) -> object:
        if module is not self.root:
            self._watch(module, path)
            try:
                if self._stateful and forward_digest(module) in self._stateful:
                    raise Obstacle("has a forward that keeps state")
                if unwrapped := self.hints.unwrap(module):
                    return self._wrapper(module, unwrapped, path)
            except Obstacle as obstacle:
                self.obstacle = self.obstacle or Obstacle(obstacle.reason, path)
                self.containers += [vars(module), *(v for v in vars(module).values() if isinstance(v, dict | list))]
                return module
        kind = getattr(type(module), "uncompiled_class", type(module))
        self.guards[path] = self._code_guard(kind)
        self.objects.append(module)
        copy = self._keep(module, path, object.__new__(kind) if self.stand_in else module)
        weight_norms = [] if module is self.root else _weight_norms(module)
        skipped = _skipped(self.hints.ignored(module), module is self.root)
        for hook in weight_norms:
            self.guards[f"{path}.{hook.name}"] = f"normalized along {hook.dim}"
            skipped |= {hook.name}
        entries = self._entries(vars(module), path, skipped)
        for name in MEMBERS:
            entries[name] = self._entries(vars(module)[name], path)
        if len(module._modules) > 1:
            self.guards[f"{path}.(order)"] = " ".join(module._modules)
        if self.stand_in:
            nn.Module.__init__(copy)
            vars(copy).update(entries)
            for hook in weight_norms:  # it sets the weight anew for each call
                copy.register_forward_pre_hook(hook)
                copy.register_forward_hook(lambda layer, *_, name=hook.name: delattr(layer, name))
        return copy

    def _watch(self, module: nn.Module, path: str) -> None:
        self.containers += [module._forward_hooks, module._forward_pre_hooks]
        if not self.obstacle and has_hooks(module, self.hints):
            self.obstacle = Obstacle("has a forward hook", path)

    def _wrapper(self, wrapper: nn.Module, unwrapped: Unwrapped, path: str) -> object:
        self.containers += [vars(wrapper), wrapper._modules, *unwrapped.containers]
        for part in unwrapped.called:
            self._watch(part, path)
        if unwrapped.adapters:
            self.adapters[f"{path}.weight"] = unwrapped.adapters
        return self._keep(wrapper, path, self._visit(unwrapped.layer, path))


@functools.cache
def _skipped(ignored: frozenset[str], root: bool) -> frozenset[str]:
    return NOT_SETTINGS | ignored | (OUTSIDE_FORWARD if root else set())


def has_hooks(module: nn.Module, hints: Hints) -> bool:
    if not (module._forward_hooks or module._forward_pre_hooks):
        return False
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return not all(type(hook) is WeightNorm or hints.owns_hook(hook) for hook in hooks)


def _weight_norms(module: nn.Module) -> list[WeightNorm]:
    return [hook for hook in module._forward_pre_hooks.values() if type(hook) is WeightNorm]


def key_ids(table: Iterable[object]) -> set[int]:
    """Of what the keys stand for: a table may go by weak references, or by ids."""
    keys = (key() if isinstance(key, weakref.ref) else key for key in list(table))
    return {key if type(key) is int else id(key) for key in keys}


def forward_digest(module: nn.Module) -> str | None:
    """That of the function that stands in for this one module's `forward`, if any does."""
    forward = vars(module).get("forward")
    code = getattr(getattr(forward, "func", forward), "__code__", None)
    return code and code_digest(code)


def difference(before: Guards, now: Guards) -> str:
    """The first guard that is not as it was, in words."""
    path = next(path for path in now | before if before.get(path) != now.get(path))
    return f"{path or 'the class'} changed from {before.get(path, 'absent')} to {now.get(path, 'absent')}"
