"""Finds the norm of queries or keys, and the rotary embedding, which turns each pair of their channels.

Leaves the one op that does either or both.
"""

import operator
import sys
from typing import Any

import torch
from torch import fx

from onediff_sd.ir.patterns import Names, matches, unwidened
from onediff_sd.ir.rewrite import aten, insert, is_like, shape_of, source
from onediff_sd.kernels.jit.gpu import KERNEL_DTYPES
from onediff_sd.kernels.layer_norm import MAX_CHANNELS, layer_norm
from onediff_sd.kernels.norm_rotary import norm_rotary
from onediff_sd.utils.types import Args, Kwargs

MAX_HEAD = 256  # channels


def _assigned(into: object, start: int, value: object) -> tuple[object, ...]:
    """The pattern of `into[:, :, :, start::2] = value`."""
    return aten.slice_scatter.default, into, (aten.copy.default, ..., value), 3, start, sys.maxsize, 2


ADD = aten.add.Tensor
SUB = aten.sub.Tensor
MUL = aten.mul.Tensor
FLATTEN = aten.flatten.using_ints
REAL, IMAGINARY = ((operator.getitem, (aten.unbind.int, "pairs", -1), index) for index in (0, 1))
TURNED = (FLATTEN, (aten.stack.default, [(aten.neg.default, IMAGINARY), REAL], -1), "axis")
EVEN = (SUB, (MUL, REAL, "cos"), (MUL, IMAGINARY, "sin"))
ODD = (ADD, (MUL, REAL, "sin"), (MUL, IMAGINARY, "cos"))


# As Flux and LTX-Video write it, as Wan does, and as Qwen-Image does.
BY_CHANNEL = (ADD, (MUL, "x", "cos"), (MUL, TURNED, "sin"))
BY_PAIR = _assigned(_assigned(..., 0, EVEN), 1, ODD)
COMPLEX = (FLATTEN, (aten.view_as_real.default, (MUL, (aten.view_as_complex.default, "pairs"), "turns")), "axis")


def fuse_rotary(graph: fx.Graph) -> None:
    made: dict[Args, fx.Node] = {}  # tables, which all blocks share
    for node in list(graph.nodes):
        for pattern in (BY_CHANNEL, BY_PAIR, COMPLEX):
            for found in matches(pattern, node):
                if (x := _whole(found)) and is_like(node, x) and _has_tables(found, x):
                    node.replace_all_uses_with(_rotated(node, x, *_tables(found, node, made)))
    for node in graph.find_nodes(op="call_function", target=layer_norm):
        if (norm := _norm_of(node)) and has_heads(node):
            node.replace_all_uses_with(insert(node, norm_rotary, source(node), **norm))


def has_heads(x: fx.Node) -> bool:
    shape = x.meta.get("shape", ())
    return len(shape) == 4 and shape[3] in range(1, MAX_HEAD + 1)


def _whole(found: Names) -> fx.Node | None:
    """The tensor whose neighbouring channels are the pairs."""
    pairs = found["pairs"]
    if pairs.target not in (aten.reshape.default, aten.unflatten.int):
        return None
    x = unwidened(source(pairs))
    shape = x.meta.get("shape", ())
    if len(shape) not in (3, 4) or shape[-1] not in range(2, MAX_CHANNELS + 1) or x.meta["dtype"] not in KERNEL_DTYPES:
        return None
    on_last_axis = found.get("axis", 3) in (-2, len(shape) - 1) and shape_of(pairs) == (*shape[:-1], shape[-1] // 2, 2)
    return x if on_last_axis and found.get("x", x) is x else None


def _has_tables(found: Names, x: fx.Node) -> bool:
    """Whether the angles have a row for each token, which all heads share. The op would copy out any fewer."""
    table, dtypes = (found["turns"], [torch.complex64]) if "turns" in found else (found["cos"], KERNEL_DTYPES)
    if not is_like(table, found.get("sin", table)) or table.meta["dtype"] not in dtypes or len(shape_of(table)) < 3:
        return False
    *heads, width = shape_of(x)[2:]
    _, tokens, *row = (1, *shape_of(table))[-len(shape_of(x)) :]
    # `tokens` may be another expression than that of `x`, which the guards hold equal.
    return tokens != 1 and row == [1] * len(heads) + [width if "x" in found else width // 2]


def _tables(found: Names, node: fx.Node, made: dict[Args, fx.Node]) -> list[fx.Node]:
    """The cosines and the sines, as the op takes them."""

    def once(*call: Any) -> fx.Node:
        if call not in made:
            made[call] = insert(node, *call)
            made[call].meta = {}
        return made[call]

    if turns := found.get("turns"):
        tables = [once(aten.real.default, turns), once(aten.imag.default, turns)]
    else:
        tables = [found["cos"], found["sin"]]
    if len(shape_of(turns or tables[0])) == 3:  # it lacks the samples' axis, or the heads'
        tables = [once(aten.unsqueeze.default, table, 0 if len(shape_of(node)) == 4 else 2) for table in tables]
    return tables if "x" in found else [once(aten.repeat_interleave.self_int, table, 2, -1) for table in tables]


def _rotated(node: fx.Node, x: fx.Node, cos: fx.Node, sin: fx.Node) -> fx.Node:
    normed_across_heads = x.target is aten.unflatten.int and _norm_of(source(x)) and len(shape_of(x)) == 4
    if normed_across_heads and shape_of(source(x))[:-1] == shape_of(x)[:2]:
        return insert(node, x.target, _rotated(node, source(x), cos, sin), *x.args[1:])
    norm = _norm_of(x)
    return insert(node, norm_rotary, source(x) if norm else x, shape=shape_of(x), **norm, cos=cos, sin=sin)


def _norm_of(x: fx.Node) -> Kwargs:
    """The op's arguments, if `x` is a norm that it can do."""
    if x.target is not layer_norm or x.kwargs["bias"] or (x.kwargs["weight"] and len(shape_of(x.kwargs["weight"])) > 1):
        return {}
    return {key: x.kwargs[key] for key in ("weight", "eps", "centered")}
