"""Finds a LayerNorm without weights, times a slope and plus a shift for each sample.

Leaves our LayerNorm, with those for its weight and bias.
"""

from typing import Any

from torch import fx

from onediff_sd.compiler.graph import by_name
from onediff_sd.compiler.passes.rewrite import aten, for_each_sample, insert, operands, shape_of
from onediff_sd.ops.launch import KERNEL_DTYPES
from onediff_sd.ops.layer_norm import MAX_CHANNELS, layer_norm


def fuse_modulation(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        for product, shift in operands(node, aten.add.Tensor):
            for norm, slope in operands(product, aten.mul.Tensor):
                if _has_no_weights(norm) and for_each_sample(slope, norm) and for_each_sample(shift, norm):
                    eps = by_name(norm.target, norm.args, norm.kwargs)["eps"]
                    node.replace_all_uses_with(
                        insert(node, layer_norm, norm.args[0], weight=slope, bias=shift, eps=eps)
                    )


def _has_no_weights(norm: Any) -> bool:
    if norm.target is not aten.layer_norm.default or shape_of(norm)[-1] not in range(MAX_CHANNELS + 1):
        return False
    named, fits = by_name(norm.target, norm.args, norm.kwargs), norm.meta["dtype"] in KERNEL_DTYPES
    return not (named["weight"] or named["bias"]) and len(named["normalized_shape"]) == 1 and fits
