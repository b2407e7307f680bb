"""Finds linears that read one input: Q, K and V; every cross-attention's K and V; the time projections.

Leaves one linear with their weights stacked, and slices of its output. Wide ones that PyTorch's elementwise kernels
read stay apart.
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from onediff_sd.ir.rewrite import aten, insert, names_of, shape_of, slot, source
from onediff_sd.kernels.int8 import Int8Weight
from onediff_sd.kernels.linear import CUBLAS_ELEMENTS, linear

MAX_STACK = 1 << 29  # elements; stacking weights, or merging an adapter into a stack, takes that memory again


def merge_linears(graph: fx.Graph, int8: Mapping[str, Int8Weight]) -> None:
    readers = Counter(name for node in graph.nodes for name in names_of(node) for _ in node.users)
    groups: dict[tuple[object, ...], list[list[fx.Node]]] = {}
    for node in list(graph.nodes):
        if node.target is not linear or node.kwargs.keys() != {"weight", "bias"} or _is_faster_alone(node):
            continue
        weight: Any = node.kwargs["weight"]
        bias: Any = node.kwargs["bias"]
        # A tensor can lie in one stack only. Slices that are not multiples of 16 bytes would slow their readers.
        if (
            all(names_of(x) and readers[names_of(x)[0]] == 1 for x in (weight, bias) if x)
            and shape_of(weight)[0] % 8 == 0
        ):
            candidates = groups.setdefault((source(node), bias and bias.meta["dtype"], shape_of(weight)[1:]), [])
            group = next((g for g in candidates if read_alike(g[0], node, int8) and _size(g) < MAX_STACK), None)
            candidates.append([node]) if group is None else group.append(node)
    for group in (group for candidates in groups.values() for group in candidates if len(group) > 1):
        _merge(group)


def _is_faster_alone(node: fx.Node) -> bool:
    """A wide GEMM gains little from a merge, and PyTorch's elementwise kernels take twice as long over a slice."""
    wide = len(shape_of(node)) > 2 and _size([node]) >= CUBLAS_ELEMENTS
    return wide and any(torch.Tag.pointwise in getattr(user.target, "tags", ()) for user in node.users)


def _size(group: list[fx.Node]) -> int:
    return sum(math.prod(shape_of(node.kwargs["weight"])) for node in group)


def read_alike(one: fx.Node, other: fx.Node, int8: Mapping[str, Int8Weight]) -> bool:
    """Whether two linears take their input rounded in the same way, or both as floats."""
    a, b = (int8.get(next(iter(names_of(node.kwargs["weight"])), "")) for node in (one, other))
    if a is None or b is None:
        return a is b
    return (a.static, a.values.dtype) == (b.static, b.values.dtype) and torch.equal(a.gain, b.gain)


def _merge(group: list[fx.Node]) -> None:
    first = group[0]
    total = sum(shape_of(node)[-1] for node in group)

    def stack(key: str) -> fx.Node | None:
        like: Any = first.kwargs[key]
        return like and slot(like, tuple(names_of(n.kwargs[key])[0] for n in group), (total, *shape_of(like)[1:]))

    shape = (*shape_of(first)[:-1], total)
    merged = insert(first, linear, source(first), shape=shape, weight=stack("weight"), bias=stack("bias"))
    start = 0
    for node in group:
        end = start + shape_of(node)[-1]
        node.replace_all_uses_with(insert(node, aten.slice.Tensor, merged, -1, start, end))
        start = end
