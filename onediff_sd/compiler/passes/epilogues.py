"""Finds the additions, gates, SiLU, GELU, GEGLU and concatenation next to one of our ops.

Leaves the op alone, doing that work too.
"""

import operator
from collections.abc import Sequence
from typing import Any

from torch import fx

from onediff_sd.ir.graph import by_name
from onediff_sd.ir.patterns import CASTS, matches
from onediff_sd.ir.rewrite import (
    Dim,
    aten,
    channel_halves,
    for_each_sample,
    insert,
    is_like,
    only_user,
    shape_of,
    source,
    two_results,
)
from onediff_sd.kernels.conv2d import conv2d
from onediff_sd.kernels.group_norm import group_norm
from onediff_sd.kernels.linear import linear


def fuse_epilogues(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target is aten.add.Tensor and not node.kwargs:
            _add(node, *node.args[::-1]) or _add(node, *node.args)
        elif node.target is aten.silu.default:
            _silu(node, source(node))
        elif node.target is aten.mul.Tensor:
            _geglu(node, *node.args) or _geglu(node, *node.args[::-1]) or _gate(node)
        elif node.target is aten.gelu.default and node.kwargs.get("approximate") == "tanh":
            _gelu(node, source(node))
        elif node.target in CASTS:
            _gated_in_float32(node)
    order = {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        if node.users:
            _join(node, min(node.users, key=lambda user: order.get(user, -1)))


def _is_bare(node: fx.Node, *ops: object, but_for: str = "") -> bool:
    """Whether it is one of these ops with no epilogue yet, and has a single reader."""
    taken = {"residual", "shift", "gate", "geglu", "gelu", "silu"} - {but_for}
    return getattr(node, "target", None) in ops and only_user(node) and not taken & node.kwargs.keys()


def _absorb(last: fx.Node, op: fx.Node, shape: Sequence[Dim], **epilogue: object) -> fx.Node:
    """`op` with an epilogue, moved to where `last` is."""
    return insert(last, op.target, *op.args, shape=shape, **op.kwargs, **epilogue)


def _add(node: fx.Node, result: Any, other: Any) -> bool:
    if not all(isinstance(x, fx.Node) and x.meta.get("dtype") == node.meta.get("dtype", x) for x in node.args):
        return False
    reshaped = result.target is aten.reshape.default and only_user(result)
    op = source(result) if reshaped else result
    if result is other or not _is_bare(op, linear, conv2d, but_for="gate") or shape_of(result) != shape_of(node):
        return False
    if is_like(other, node):
        fused = _absorb(node, op, shape_of(op), residual=other)
    elif result.target is conv2d and shape_of(other) == (shape_of(op)[0], 1, 1, shape_of(op)[3]):
        fused = _absorb(node, op, shape_of(op), shift=other)
    else:
        return False
    node.replace_all_uses_with(insert(node, aten.reshape.default, fused, result.args[1]) if reshaped else fused)
    return True


def _silu(node: fx.Node, norm: fx.Node) -> None:
    if _is_bare(norm, group_norm):
        node.replace_all_uses_with(_absorb(node, norm, shape_of(norm), silu=True))
        node.graph.erase_node(node)
        node.graph.erase_node(norm)


def _gelu(node: fx.Node, op: fx.Node) -> None:
    if _is_bare(op, linear):
        node.replace_all_uses_with(_absorb(node, op, shape_of(op), gelu=True))


def _gate(node: fx.Node) -> bool:
    for found in matches((aten.mul.Tensor, "op", "gate"), node):
        op = found["op"]
        gate = found["gate"]
        if (
            _is_bare(op, linear)
            and op is not gate
            and is_like(node, op)
            and for_each_sample(gate, op)
            and _leads_only_to(op, node)
        ):
            node.replace_all_uses_with(_absorb(node, op, shape_of(op), gate=gate))
            return True
    return False


def _gated_in_float32(node: fx.Node) -> None:
    for found in matches((aten.add.Tensor, "residual", (aten.mul.Tensor, "op", "gate")), node):
        op = found.pop("op")
        alike = is_like(node, op) and is_like(node, found["residual"])
        if alike and _is_bare(op, linear) and for_each_sample(found["gate"], op) and _leads_only_to(op, node):
            node.replace_all_uses_with(_absorb(node, op, shape_of(op), **found))


def _leads_only_to(node: fx.Node | None, last: fx.Node) -> bool:
    return node is last or (node is not None and _leads_only_to(only_user(node), last))


def _geglu(node: fx.Node, value: Any, gated: Any) -> bool:
    if getattr(gated, "target", None) is not aten.gelu.default or gated.kwargs.get("approximate", "none") != "none":
        return False
    gate = source(gated)
    if getattr(value, "target", None) is not operator.getitem or gate.target is not operator.getitem:
        return False
    chunk = source(value)
    if chunk.target is not aten.chunk.default or (value.args[1], gate.args) != (0, (chunk, 1)):
        return False
    op, chunks, axis = by_name(chunk.target, chunk.args, chunk.kwargs).values()
    halves = chunks == 2 and axis in (-1, len(shape_of(node)) - 1) and shape_of(value) == shape_of(gate)
    if not (halves and _is_bare(op, linear) and all(map(only_user, (value, gate, gated)))):
        return False
    node.replace_all_uses_with(_absorb(node, op, shape_of(node), geglu=True))
    return True


def _join(cat: fx.Node, norm: fx.Node) -> None:
    """`norm` is the first to read `cat`; it joins the tensors as it measures them, and later readers take that."""
    if norm.target is group_norm and source(norm) is cat and (parts := channel_halves(cat)):
        both = insert(norm, group_norm, parts[0])
        both.kwargs = {**norm.kwargs, "skip": parts[1]}
        result, joined = two_results(both, norm)
        norm.replace_all_uses_with(result)
        cat.replace_all_uses_with(joined)
