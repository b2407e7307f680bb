"""Finds a wide float linear with a residual and perhaps a gate, whose result a LayerNorm is the first to read.

Leaves those to that norm, so that cuBLAS can compute the GEMM.
"""

import math
from collections.abc import Mapping

from torch import fx

from onediff_sd.ir.rewrite import insert, names_of, shape_of, source, two_results
from onediff_sd.kernels.int8 import Int8Weight
from onediff_sd.kernels.layer_norm import layer_norm
from onediff_sd.kernels.linear import CUBLAS_ELEMENTS, linear


def defer_residuals(graph: fx.Graph, int8: Mapping[str, Int8Weight]) -> None:
    order = {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.find_nodes(op="call_function", target=linear):
        names = names_of(node.kwargs["weight"])
        norm = min(node.users, key=lambda user: order.get(user, -1))
        if node.kwargs.keys() - {"gate"} != {"weight", "bias", "residual"} or not names or names[0] in int8:
            continue
        wide = math.prod(shape_of(node.kwargs["weight"])) >= CUBLAS_ELEMENTS
        residual = node.kwargs["residual"]
        reads = norm.target is layer_norm and source(norm) is node and node not in norm.kwargs.values()
        if wide and reads and shape_of(residual) == shape_of(node):
            both = insert(norm, layer_norm, node, **norm.kwargs, skip=residual, gate=node.kwargs.get("gate"))
            result, total = two_results(both, norm)
            norm.replace_all_uses_with(result)
            node.replace_all_uses_with(total)
            both.update_arg(0, node)
            node.kwargs = {key: node.kwargs[key] for key in ("weight", "bias")}
