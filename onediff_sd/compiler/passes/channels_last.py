"""Finds permutations that feed an elementwise op, a concatenation or another permutation.

Leaves them after that op instead, so that they meet and cancel, and activations stay channels-last between our ops.
"""

from typing import Any

import torch
from torch import fx

from onediff_sd.ir.rewrite import aten, insert, order_of, permuted, shape_of, source


def sink_permutes(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        described = all("shape" in x.meta for x in (node, *node.all_input_nodes))
        if node.op == "call_function" and described and (better := _rewrite(node)):
            node.replace_all_uses_with(better)


def _rewrite(node: Any) -> fx.Node | None:
    rank = len(shape_of(node))
    if node.target in (aten.mul.Tensor, aten.div.Tensor) and node.args[1] == 1:
        return source(node) if source(node).meta["dtype"] == node.meta["dtype"] else None
    if node.target is aten.permute.default:
        return permuted(node, source(node), order_of(node))
    if node.target is aten.transpose.int and rank:
        order = list(range(rank))
        a, b = node.args[1:]
        order[a], order[b] = order[b], order[a]
        return permuted(node, source(node), order)
    if node.target is aten.movedim.int and rank:
        order = list(range(rank))
        moved = order.pop(node.args[1])
        order.insert(node.args[2] % rank, moved)
        return permuted(node, source(node), order)

    inputs = [x for x in node.all_input_nodes if shape_of(x)]
    first = next((x for x in inputs if x.target is aten.permute.default), None)
    joins = node.target is aten.cat.default
    if first is None or not (joins or torch.Tag.pointwise in getattr(node.target, "tags", ())):
        return None
    if any(len(shape_of(x)) != rank for x in inputs):
        return None
    order = order_of(first)
    inverse = [order.index(axis) for axis in range(rank)]
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: permuted(node, x, inverse) if shape_of(x) else x)
    if joins:
        args = (args[0], order[args[1] if len(args) > 1 else 0])
    return permuted(node, insert(node, node.target, *args, shape=[shape_of(node)[a] for a in inverse], **kwargs), order)
