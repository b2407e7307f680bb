"""The shape of a module's result as JSON: null for a leaf, or `[kind, class, keys, members]`."""

import dataclasses
import functools
import sys
from collections.abc import Iterator
from typing import Any

from onediff_sd.compiler.guards.digests import name_of

Structure = list[Any] | None

_classes: dict[str, type] = {}  # for a loaded graph, since one defined in a function cannot be looked up


def flatten(value: object, leaves: list[object], classes: dict[str, type]) -> Structure:
    """The structure of `value`. Its leaves are added to `leaves`, and its containers' classes to `classes`."""
    if isinstance(value, dict):
        kind = "dict"
        members = dict(value)
    elif isinstance(value, list | tuple):
        kind = "sequence"
        members = dict(enumerate(value))
    elif dataclasses.is_dataclass(value):
        kind = "dataclass"
        members = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        leaves.append(value)
        return None
    if not all(isinstance(key, str | int) for key in members):
        raise TypeError("a graph's result can only have strings and integers as keys")
    cls = type(value)
    classes[name_of(cls)] = _classes[name_of(cls)] = cls
    return [
        kind,
        [cls.__module__, cls.__qualname__],
        list(members),
        [flatten(x, leaves, classes) for x in members.values()],
    ]


def unflatten(structure: Structure, leaves: Iterator[object], classes: dict[str, type]) -> object:
    if structure is None:
        return next(leaves)
    kind, (module, name), keys, members = structure
    known = classes.get(f"{module}.{name}") or _classes.get(f"{module}.{name}")
    cls: Any = known or functools.reduce(getattr, name.split("."), sys.modules[module])
    values = dict(zip(keys, [unflatten(member, leaves, classes) for member in members], strict=True))
    has_fields = bool(dataclasses.is_dataclass(cls))
    if kind == "dict" and issubclass(cls, dict):
        return cls(**values) if has_fields else cls(values)
    if kind == "sequence" and issubclass(cls, list | tuple):
        return getattr(cls, "_make", cls)(values.values())
    if kind != "dataclass" or not has_fields:
        raise TypeError(f"{name} is not a {kind}")
    result = object.__new__(cls)  # its `__post_init__` ran in the capture
    for key, value in values.items():
        object.__setattr__(result, key, value)
    return result
