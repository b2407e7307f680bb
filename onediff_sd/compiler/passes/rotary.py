"""Finds an RMSNorm over each head, and `x * cos + turned(x) * sin`, where each pair of channels is turned.

Leaves the one op that does either or both.
"""

import operator
from typing import Any

import torch
from torch import fx

from onediff_sd.compiler.graph import by_name
from onediff_sd.compiler.passes.rewrite import aten, insert, operands, shape_of, source
from onediff_sd.ops.launch import KERNEL_DTYPES
from onediff_sd.ops.rms_rotary import MAX_WIDTH, rms_rotary


def fuse_rotary(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.rms_norm.default):
        _, over, weight, eps = by_name(node.target, node.args, node.kwargs).values()
        if _has_heads(node) and len(over) == 1 and weight and isinstance(eps, float):
            node.replace_all_uses_with(insert(node, rms_rotary, source(node), weight=weight, eps=eps))
    for node in list(graph.nodes):
        for straight, across in operands(_uncast(node), aten.add.Tensor):
            for x, cos in operands(straight, aten.mul.Tensor):
                for turned, sin in operands(across, aten.mul.Tensor):
                    _rotate(node, _uncast(x), _uncast(turned), cos, sin)


def _rotate(node: fx.Node, x: Any, turned: Any, cos: Any, sin: Any) -> None:
    if (
        _has_heads(x)
        and node.meta.items() <= x.meta.items()
        and _turns(turned, x)
        and _is_table(cos, x)
        and _is_table(sin, x)
    ):
        normed = x.target is rms_rotary and "cos" not in x.kwargs
        first, norm = (source(x), x.kwargs) if normed else (x, {})
        node.replace_all_uses_with(insert(node, rms_rotary, first, **norm, cos=cos, sin=sin))


def _is_table(table: fx.Node, x: fx.Node) -> bool:
    """A row for each token. Its length may be another expression than that of `x`, which the guards hold equal."""
    shape = shape_of(table)
    fits = len(shape) == 4 and shape[1] != 1 and (shape[0], *shape[2:]) == (1, 1, shape_of(x)[3])
    return fits and table.meta["dtype"] == torch.float32


def _turns(turned: Any, x: fx.Node) -> bool:
    """Whether it is `stack([-imaginary, real], -1).flatten(3)`, of `x.reshape(..., -1, 2).unbind(-1)`."""
    if turned.target is not aten.flatten.using_ints or turned.args[1:] != (3,):
        return False
    stack = source(turned)
    if stack.target is not aten.stack.default or stack.args[1:] != (-1,) or len(stack.args[0]) != 2:
        return False
    negated, real = stack.args[0]
    if negated.target is not aten.neg.default or {source(negated).target, real.target} != {operator.getitem}:
        return False
    halves = source(real)
    if halves.target is not aten.unbind.int or halves.args[1:] != (-1,):
        return False
    pairs, (*leading, width) = source(halves), shape_of(x)
    paired = pairs.target is aten.reshape.default and shape_of(pairs) == (*leading, width // 2, 2)
    return paired and source(pairs) is x and (real.args, source(negated).args) == ((halves, 0), (halves, 1))


def _has_heads(x: fx.Node) -> bool:
    shape = x.meta.get("shape", ())
    return len(shape) == 4 and shape[-1] in range(2, MAX_WIDTH + 1) and x.meta["dtype"] in KERNEL_DTYPES


def _uncast(node: Any) -> Any:
    """Seen through a cast to or from float32, in which the op computes."""
    dtypes = {node.args[1], source(node).meta.get("dtype")} if node.target is aten.to.dtype else set()
    return source(node) if torch.float32 in dtypes and dtypes <= {*KERNEL_DTYPES} else node
