"""Walks a module, or a call's arguments, and lists all that a graph may depend on."""

import enum
import functools
import logging
import pathlib
import types
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onediff_sd.compiler.adapters import Change, Unwrapped
from onediff_sd.compiler.hints import Hints, Size, SlowPath
from onediff_sd.errors import CaptureError

Facts = dict[str, str | float]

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


class Unreadable:
    """In a copy, takes the place of an object whose state we cannot watch."""

    def __init__(self, path: str, kind: type) -> None:
        self.message = f"{path} is a {kind.__name__}, whose changes a graph cannot follow; leave its module uncompiled"

    def refuse(self, *_: Any, **__: Any) -> Any:
        raise CaptureError(self.message)

    __getattr__ = __call__ = __bool__ = __eq__ = __getitem__ = __len__ = __iter__ = __float__ = __array__ = refuse
    __int__ = __index__ = __mul__ = __rmul__ = __add__ = __radd__ = refuse
    __hash__ = None  # type: ignore[assignment]


class Survey:
    """Facts by path, such as `down_blocks.0.resnets.0.norm1.eps`.

    Given `stand_in`, it also makes `copy`, a twin whose tensors and floats are what `stand_in(path, value)` returns.
    """

    def __init__(self, root: Any, hints: Hints, stand_in: Callable[[str, Any], Any] | None = None) -> None:
        self.hints, self.stand_in = hints, stand_in
        self.root = root
        self.facts: Facts = {}
        self.tensors: dict[str, Tensor] = {}  # under the first path that reaches each
        self.sizes: dict[str, int] = {}
        self.adapters: dict[str, list[Change]] = {}  # by the path of the weight they add to
        self.containers: list[Any] = []  # the dicts, lists, sets and cells that a change would go through
        self.keyed: list[dict[Any, Any]] = []  # those of the dicts that are values, not namespaces
        self.objects: list[Any] = []
        self.copies: dict[str, Any] = {}  # the twin's objects and containers
        self.slow: str | None = None  # why the module has to run uncompiled
        self._seen: dict[int, tuple[str, Any]] = {}
        self.copy = self._visit(root, "")
        if self.adapters:
            self.slow = self.slow or hints.cannot_merge(root, self.objects)

    def _visit(self, value: Any, path: str) -> Any:
        if type(value) in COMMONEST:
            self.facts[path] = repr(value)
            return value
        if isinstance(value, (nn.Module, Tensor)) and id(value) not in self._seen:
            return self._visit_mutable(value, path)
        if isinstance(value, float | np.floating):
            self.facts[path] = float(value) if value == value else "nan"
            return self.stand_in(path, value) if self.stand_in else value
        if isinstance(value, Size):
            self.facts[path], self.sizes[path] = "a size", int(value)
            return self.stand_in(path, value) if self.stand_in else value
        if isinstance(value, BY_REPR):
            self.facts[path] = repr(value)
        elif isinstance(value, torch.device):
            self.facts[path] = value.type
        elif isinstance(value, BY_NAME):
            self.facts[path] = name_of(value)
        elif isinstance(value, tuple | frozenset):
            items = self._items(value, path)
            if any(new is not old for new, old in zip(items, value)):
                return getattr(value, "_make", type(value))(items)
        elif id(value) in self._seen:
            first, copy = self._seen[id(value)]
            self.facts[path] = f"the same as {first or 'the root'}"
            return copy
        else:
            return self._visit_mutable(value, path)
        return value

    def _visit_mutable(self, value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            shape = list(value.shape) if isinstance(self.root, nn.Module) else f"[{value.ndim} axes]"
            self.facts[path], self.tensors[path] = f"{value.dtype}{shape} on {value.device.type}", value
            return self._keep(value, path, self.stand_in(path, value) if self.stand_in else value)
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

    def _dict(self, value: Any, path: str) -> Any:
        self._keep(value, path, value)
        ignored = self.hints.ignored(value)
        entries, attributes = self._entries(value, path, ignored), getattr(value, "__dict__", {})
        self.keyed.append(value)
        if value is not self.root and not ignored:  # a library's config is read by key alone
            self.facts[path] = f"keys {list(value)}"
        if type(value) is not dict:  # diffusers' configs have each item as an attribute too, which may be set apart
            alike = frozenset(key for key in attributes if key in value and attributes[key] is value[key])
            attributes = {k: entries[k] for k in alike & entries.keys()} | self._entries(
                attributes, f"{path}.", alike | ignored
            )
        if not self.stand_in:
            return value
        factory = [value.default_factory] if isinstance(value, defaultdict) else []
        copy = self._keep(value, path, type(value)(*factory, entries))
        if attributes:
            vars(copy).update(attributes)
        return copy

    def _object(self, value: Any, path: str) -> Any:
        kind: Any = type(value)
        self.facts[path] = name_of(kind)
        plain = kind.__new__ in (object.__new__, types.SimpleNamespace.__new__) and hasattr(value, "__dict__")
        if not plain or any(vars(base).get("__slots__") for base in kind.__mro__):
            return Unreadable(path, kind)
        self.objects.append(value)
        copy = self._keep(value, path, kind.__new__(kind) if self.stand_in else value)
        entries = self._entries(vars(value), path, self.hints.ignored(value))
        if self.stand_in:
            vars(copy).update(entries)
        return copy

    def _keep(self, value: Any, path: str, copy: Any) -> Any:
        self._seen[id(value)], self.copies[path] = (path, copy), copy
        return copy

    def _items(self, values: Any, path: str) -> list[Any]:
        # A module's settings are lists or tuples according to whether they came from a file.
        self.facts[path] = f"{len(values)} items" + (
            "" if isinstance(self.root, nn.Module) else f" in a {type(values).__name__}"
        )
        ordered = sorted(values, key=repr) if isinstance(values, set | frozenset) else values
        return [self._visit(value, f"{path}.{index}") for index, value in enumerate(ordered)]

    def _entries(self, values: dict[Any, Any], path: str, skipped: frozenset[str] = frozenset()) -> dict[Any, Any]:
        self.containers.append(values)
        if not values:
            return {}
        prefix = f"{path}." if path else ""
        return {k: self._visit(v, f"{prefix}{k}") for k, v in values.items() if k not in skipped}

    def _function(self, function: Any, path: str) -> Any:
        if isinstance(function, functools.partial):
            func, args, keywords = self._items((function.func, function.args, function.keywords), path)
            return functools.partial(func, *args, **keywords)
        if isinstance(function, types.MethodType):
            return types.MethodType(*self._items((function.__func__, function.__self__), path))
        code, cells = function.__code__, function.__closure__ or ()
        self.facts[path] = f"{name_of(function)}, line {code.co_firstlineno}"
        self.containers += cells
        closure = tuple(types.CellType() for _ in cells)
        copy = self._keep(function, path, types.FunctionType(code, function.__globals__, None, None, closure))
        for name, cell, new in zip(code.co_freevars, cells, closure):
            new.cell_contents = self._visit(cell.cell_contents, f"{path}.{name}")
        copy.__defaults__ = self._visit(function.__defaults__, f"{path}.defaults")
        copy.__kwdefaults__ = self._visit(function.__kwdefaults__, f"{path}.keyword_defaults")
        return copy

    def _module(self, module: nn.Module, path: str) -> Any:
        if module is not self.root:
            self._watch(module, path)
            try:
                if unwrapped := self.hints.unwrap(module):
                    return self._wrapper(module, unwrapped, path)
            except SlowPath as reason:
                self.slow = f"{path} {reason}"
                self.containers += [vars(module), *(v for v in vars(module).values() if isinstance(v, dict | list))]
                return module
        kind = getattr(type(module), "uncompiled_class", type(module))
        self.facts[path] = name_of(kind)
        self.objects.append(module)
        copy = self._keep(module, path, object.__new__(kind) if self.stand_in else module)
        entries = self._entries(vars(module), path, _skipped(self.hints.ignored(module), module is self.root))
        for name in MEMBERS:
            entries[name] = self._entries(vars(module)[name], path)
        if len(module._modules) > 1:
            self.facts[f"{path}.(order)"] = " ".join(module._modules)
        if self.stand_in:
            nn.Module.__init__(copy)
            vars(copy).update(entries)
        return copy

    def _watch(self, module: nn.Module, path: str) -> None:
        for hooks in (module._forward_hooks, module._forward_pre_hooks):
            self.containers.append(hooks)
            if hooks and not all(map(self.hints.owns_hook, hooks.values())):
                self.slow = f"{path} has a forward hook"

    def _wrapper(self, wrapper: nn.Module, unwrapped: Unwrapped, path: str) -> Any:
        self.containers += [vars(wrapper), wrapper._modules, *unwrapped.containers]
        for part in unwrapped.called:
            self._watch(part, path)
        if unwrapped.adapters:
            self.adapters[f"{path}.weight"] = unwrapped.adapters
        return self._keep(wrapper, path, self._visit(unwrapped.layer, path))


@functools.cache
def _skipped(ignored: frozenset[str], root: bool) -> frozenset[str]:
    return NOT_SETTINGS | ignored | (OUTSIDE_FORWARD if root else set())


def name_of(value: Any) -> str:
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', value.__name__)}"


def difference(before: Facts, now: Facts) -> str:
    """The first fact that is not as it was, in words."""
    path = next(path for path in now | before if before.get(path) != now.get(path))
    return f"{path or 'the class'} changed from {before.get(path, 'absent')} to {now.get(path, 'absent')}"
