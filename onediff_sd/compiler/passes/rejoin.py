"""Finds a slice that takes everything, and a tensor cut in two and joined again.

Leaves the tensor.
"""

import sys

from torch import fx

from onediff_sd.ir.graph import by_name
from onediff_sd.ir.rewrite import aten, source


def rejoin(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target is aten.slice.Tensor and _cut(node)[2:] == (0, sys.maxsize, 1):
            node.replace_all_uses_with(source(node))
        elif node.target is aten.cat.default:
            parts, axis = by_name(node.target, node.args, node.kwargs).values()
            if len(parts) == 2 and all(part.target is aten.slice.Tensor for part in parts):
                whole, _, _, middle, _ = _cut(parts[0])
                if [*map(_cut, parts)] == [(whole, axis, 0, middle, 1), (whole, axis, middle, sys.maxsize, 1)]:
                    node.replace_all_uses_with(whole)


def _cut(node: fx.Node) -> tuple[fx.Node, object, object, object, object]:
    whole, axis, start, end, step = by_name(node.target, node.args, node.kwargs).values()
    return whole, axis, start or 0, sys.maxsize if end is None else end, step
