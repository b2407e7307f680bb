"""A captured graph as JSON, and the FX graph that passes rewrite.

A node is `{"op", "args", "kwargs"}`, with `"shape"`, `"dtype"` and `"device"` if it yields one tensor. Its op is an
ATen op's name, `getitem`, or one of the SOURCES. An argument is plain JSON, `{"node": index}` or `{kind: name}`.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._ops import OpOverload

from onediff_sd.utils.types import JsonObject, Kwargs

# An argument's path; a weight's path; a constant's values; the tree of a size; the trees of the floats that vary.
SOURCES = ("input", "weight", "constant", "size", "floats")
NAMED = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}
FORBIDDEN = {"as_strided", "as_strided_scatter", "from_file", "save", "_print", "set"}  # they see past the values


class Slot(NamedTuple):
    """A weight that a graph reads: the rows of these tensors in order, as our ops take them or as plain floats."""

    names: tuple[str, ...]
    as_float: bool


def encode(value: object) -> Any:
    """A constant argument as JSON."""
    if isinstance(value, torch.device):
        return {"device": value.type}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    for kind, cls in NAMED.items():
        if isinstance(value, cls):
            return {kind: str(value).removeprefix("torch.")}
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(f"a graph cannot hold an argument of type {type(value).__name__}")


def decode(value: object, nodes: list[fx.Node], device: torch.device) -> Any:
    if isinstance(value, list):
        return [decode(item, nodes, device) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, name),) = value.items()
    if kind == "node":
        return nodes[name]
    if kind == "device":
        return device if name == device.type else torch.device(name)
    if kind == "complex":
        return complex(*name)
    if not isinstance(named := getattr(torch, name), NAMED[kind]):
        raise TypeError(f"{name} is not a {kind}")
    return named


@functools.cache
def target(name: str) -> Callable[..., object]:
    """The op of that name, if a graph may call it: a registered op with no side effects."""
    if name == "getitem":
        return operator.getitem
    namespace, packet, overload = name.split(".")
    op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    if not isinstance(op, OpOverload) or op._schema.is_mutable or packet in FORBIDDEN:
        raise TypeError(f"a graph cannot hold {name}")
    return op


def to_fx(nodes: list[JsonObject], device: torch.device) -> fx.Graph:
    """Sources become placeholders with `meta["source"]`. The last node lists the outputs."""
    graph = fx.Graph()
    built: list[fx.Node] = []
    for index, node in enumerate(nodes[:-1]):
        if node["op"] in SOURCES:
            built.append(graph.placeholder(f"{node['op']}_{index}"))
            built[-1].meta["source"] = (node["op"], node["args"][0])
        else:
            kwargs = {key: decode(value, built, device) for key, value in node["kwargs"].items()}
            args = tuple(decode(node["args"], built, device))
            built.append(graph.create_node("call_function", target(node["op"]), args, kwargs, name=f"n{index}"))
        if "shape" in node:
            built[-1].meta["shape"] = tuple(node["shape"])
            built[-1].meta |= {kind: decode({kind: node[kind]}, built, device) for kind in ("dtype", "device")}
    graph.output(decode(nodes[-1]["args"], built, device))
    return graph


def by_name(op: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Kwargs:
    """An ATen op's arguments by name, defaults included."""
    defaults = _defaults(op)
    return defaults | dict(zip(defaults, args)) | dict(kwargs)


@functools.cache
def _defaults(op: OpOverload) -> Kwargs:
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def is_random(node: fx.Node) -> bool:
    if node.target is torch.ops.aten.scaled_dot_product_attention.default:
        return len(node.args) > 4 and bool(node.args[4])
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
