"""Finds linears that read one input: Q, K and V; every cross-attention's K and V; the time projections.

Leaves one linear with their weights stacked, and slices of its output.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from onediff_sd.compiler.passes.rewrite import aten, insert, names_of, shape_of, slot, source
from onediff_sd.ops.int8 import Int8Weight
from onediff_sd.ops.linear import linear


def merge_linears(graph: fx.Graph, int8: Mapping[str, Int8Weight]) -> None:
    readers = Counter(name for node in graph.nodes for name in names_of(node) for _ in node.users)
    groups: dict[tuple[Any, ...], list[list[Any]]] = {}
    for node in list(graph.nodes):
        if node.target is not linear or node.kwargs.keys() != {"weight", "bias"}:
            continue
        weight, bias = node.kwargs["weight"], node.kwargs["bias"]
        # A tensor can lie in one stack only. Slices that are not multiples of 16 bytes would slow their readers.
        if (
            all(names_of(x) and readers[names_of(x)[0]] == 1 for x in (weight, bias) if x)
            and shape_of(weight)[0] % 8 == 0
        ):
            candidates = groups.setdefault((source(node), bias and bias.meta["dtype"], shape_of(weight)[1:]), [])
            group = next((g for g in candidates if _same_input(_int8(g[0], int8), _int8(node, int8))), None)
            candidates.append([node]) if group is None else group.append(node)
    for group in (group for candidates in groups.values() for group in candidates if len(group) > 1):
        _merge(group)


def _int8(node: Any, int8: Mapping[str, Int8Weight]) -> Int8Weight | None:
    return int8.get(names_of(node.kwargs["weight"])[0])


def _same_input(a: Int8Weight | None, b: Int8Weight | None) -> bool:
    return (
        (a.static, a.values.dtype) == (b.static, b.values.dtype) and torch.equal(a.gain, b.gain) if a and b else a is b
    )


def _merge(group: list[Any]) -> None:
    first, total = group[0], sum(shape_of(node)[-1] for node in group)

    def stack(key: str) -> fx.Node | None:
        like = first.kwargs[key]
        return like and slot(like, tuple(names_of(n.kwargs[key])[0] for n in group), (total, *shape_of(like)[1:]))

    shape = (*shape_of(first)[:-1], total)
    merged, start = insert(first, linear, source(first), shape=shape, weight=stack("weight"), bias=stack("bias")), 0
    for node in group:
        end = start + shape_of(node)[-1]
        node.replace_all_uses_with(insert(node, aten.slice.Tensor, merged, -1, start, end))
        start = end
