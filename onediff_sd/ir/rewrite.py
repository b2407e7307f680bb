"""What the passes share. Our ops take their input as the one positional argument, and all else by keyword."""

import operator
from collections.abc import Container, Sequence
from typing import Any, cast

import torch
from torch import fx

from onediff_sd.ir.graph import Slot, by_name, is_random
from onediff_sd.kernels.jit.gpu import KERNEL_DTYPES

aten = torch.ops.aten

Dim = int | str  # a size in a graph: a number, or the text of an expression in the symbols


def prune(graph: fx.Graph) -> fx.Graph:
    """Drop what nothing reads."""
    for node in reversed(graph.nodes):
        if not node.users and node.op != "output" and not is_random(node):
            graph.erase_node(node)
    return graph


def insert(like: fx.Node, target: Any, *args: Any, shape: Sequence[Dim] | None = None, **kwargs: Any) -> fx.Node:
    """A new node ahead of `like`, with its dtype and device, and by default its shape."""
    with like.graph.inserting_before(like):
        node = like.graph.create_node("call_function", target, args, kwargs, name=target.__name__.split(".")[0])
    node.meta = like.meta | ({} if shape is None else {"shape": tuple(shape)})
    return node


def two_results(both: fx.Node, like: fx.Node) -> list[fx.Node]:
    """Of an op that returns a pair, each like `like`."""
    return [insert(like, operator.getitem, both, index) for index in range(2)]


def permuted(like: fx.Node, x: fx.Node, order: Sequence[int]) -> fx.Node:
    """`x` with its axes in that order. Two permutations become one, or none."""
    if x.target is aten.permute.default:
        order = [order_of(x)[axis] for axis in order]
        x = source(x)
    if list(order) == sorted(order):
        return x
    node = insert(like, aten.permute.default, x, list(order))
    node.meta = {"dtype": x.meta["dtype"], "device": x.meta["device"], "shape": tuple(shape_of(x)[a] for a in order)}
    return node


def source(node: fx.Node) -> fx.Node:
    return cast(fx.Node, node.args[0])


def sources(node: fx.Node) -> list[fx.Node]:
    """Of a node whose first argument is a list: a `cat`, or the graph's output."""
    return cast(list[fx.Node], node.args[0])


def order_of(permute: fx.Node) -> list[int]:
    order = cast(list[int], permute.args[1])
    return [axis % len(order) for axis in order]


def shape_of(node: Any) -> tuple[Any, ...]:
    return node.meta["shape"]


def only_user(node: fx.Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_like(a: object, b: object) -> bool:
    """Whether they are tensors of one shape, dtype and device."""
    first, second = ([getattr(x, "meta", {}).get(key) for key in ("shape", "dtype", "device")] for x in (a, b))
    return first == second and None not in first


def for_each_sample(row: object, x: fx.Node) -> bool:
    """Whether `x` is [batch, tokens, channels], and `row` is one token of floats for each sample."""
    meta = getattr(row, "meta", {})
    floats = meta.get("dtype") in KERNEL_DTYPES and len(shape_of(x)) == 3
    return floats and meta.get("shape") == (shape_of(x)[0], 1, shape_of(x)[2])


def channel_halves(cat: fx.Node) -> list[fx.Node] | None:
    """The two tensors of one kind that it joins along the last axis, if it does."""
    if cat.target is not aten.cat.default:
        return None
    parts, axis = by_name(cat.target, cat.args, cat.kwargs).values()
    alike = all(x.meta.get("dtype") == cat.meta["dtype"] and shape_of(x)[:-1] == shape_of(cat)[:-1] for x in parts)
    return parts if alike and len(parts) == 2 and axis in (-1, len(shape_of(cat)) - 1) else None


def names_of(node: object) -> tuple[str, ...]:
    """The weights that a node stands for, if any."""
    kind, name = getattr(node, "meta", {}).get("source", (None, ""))
    return (name,) if kind == "weight" else name.names if kind == "slot" else ()


def is_8_bit(weight: object, int8: Container[str]) -> bool:
    """Whether a node stands for one of the weights named in `int8`."""
    return any(name in int8 for name in names_of(weight))


def slot(like: fx.Node, names: tuple[str, ...], shape: Sequence[Dim]) -> fx.Node:
    """A placeholder for these weights, stacked and laid out for our ops."""
    return placeholder(like, "slot", Slot(names, as_float=False), shape=tuple(shape))


def placeholder(like: fx.Node, kind: str, stands_for: object, **meta: object) -> fx.Node:
    with like.graph.inserting_before(like):
        node = like.graph.placeholder(kind)
    node.target = node.name  # which FX has made unique
    node.meta = like.meta | {"source": (kind, stands_for)} | meta
    return node
