"""What the passes share. Our ops take their input as the one positional argument, and all else by keyword."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from onediff_sd.ir.graph import Slot, is_random
from onediff_sd.kernels.jit.gpu import KERNEL_DTYPES

aten = torch.ops.aten


def prune(graph: fx.Graph) -> fx.Graph:
    """Drop what nothing reads."""
    for node in reversed(graph.nodes):
        if not node.users and node.op != "output" and not is_random(node):
            graph.erase_node(node)
    return graph


def insert(like: fx.Node, target: Any, *args: Any, shape: Sequence[Any] | None = None, **kwargs: Any) -> fx.Node:
    """A new node ahead of `like`, with its dtype and device, and by default its shape."""
    with like.graph.inserting_before(like):
        node = like.graph.create_node("call_function", target, args, kwargs, name=target.__name__.split(".")[0])
    node.meta = like.meta | ({} if shape is None else {"shape": tuple(shape)})
    return node


def permuted(like: fx.Node, x: fx.Node, order: Sequence[int]) -> fx.Node:
    """`x` with its axes in that order. Two permutations become one, or none."""
    if x.target is aten.permute.default:
        x, order = source(x), [order_of(x)[axis] for axis in order]
    if list(order) == sorted(order):
        return x
    node = insert(like, aten.permute.default, x, list(order))
    node.meta = {"dtype": x.meta["dtype"], "device": x.meta["device"], "shape": tuple(shape_of(x)[a] for a in order)}
    return node


def source(node: fx.Node) -> Any:
    return node.args[0]


def order_of(permute: Any) -> list[int]:
    return [axis % len(permute.args[1]) for axis in permute.args[1]]


def shape_of(node: Any) -> tuple[Any, ...]:
    return node.meta["shape"]


def only_user(node: fx.Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def operands(node: fx.Node, target: Any) -> list[tuple[Any, Any]]:
    """Its two tensors in either order, if it is that commutative op."""
    if node.target is not target or node.kwargs or not all("shape" in getattr(x, "meta", ()) for x in node.args):
        return []
    a, b = node.args
    return [(a, b), (b, a)]


def is_like(a: Any, b: Any) -> bool:
    """Whether they are tensors of one shape, dtype and device."""
    first, second = ([getattr(x, "meta", {}).get(key) for key in ("shape", "dtype", "device")] for x in (a, b))
    return first == second and None not in first


def for_each_sample(row: Any, x: fx.Node) -> bool:
    """Whether `x` is [batch, tokens, channels], and `row` is one token of floats for each sample."""
    floats = getattr(row, "meta", {}).get("dtype") in KERNEL_DTYPES and len(shape_of(x)) == 3
    return floats and row.meta.get("shape") == (shape_of(x)[0], 1, shape_of(x)[2])


def channel_halves(cat: Any) -> list[Any] | None:
    """The two tensors of one kind that it joins along the last axis, if it does."""
    if cat.target is not aten.cat.default:
        return None
    parts, axis = cat.args[0], cat.args[1] if len(cat.args) > 1 else 0
    alike = all(x.meta.get("dtype") == cat.meta["dtype"] and shape_of(x)[:-1] == shape_of(cat)[:-1] for x in parts)
    return parts if alike and len(parts) == 2 and axis in (-1, len(shape_of(cat)) - 1) else None


def names_of(node: Any) -> tuple[str, ...]:
    """The weights that a node stands for, if any."""
    kind, name = getattr(node, "meta", {}).get("source", (None, ""))
    return (name,) if kind == "weight" else name.names if kind == "slot" else ()


def slot(like: fx.Node, names: tuple[str, ...], shape: Sequence[Any]) -> fx.Node:
    """A placeholder for these weights, stacked and laid out for our ops."""
    return placeholder(like, "slot", Slot(names, as_float=False), shape=tuple(shape))


def placeholder(like: fx.Node, kind: str, stands_for: Any, **meta: Any) -> fx.Node:
    with like.graph.inserting_before(like):
        node = like.graph.placeholder(kind)
    node.target = node.name  # which FX has made unique
    node.meta = like.meta | {"source": (kind, stands_for)} | meta
    return node
