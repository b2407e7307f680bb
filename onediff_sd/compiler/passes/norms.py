"""Finds an RMSNorm that is written out, the slope and the shift after a norm, and the casts to float32 around one.

Leaves our LayerNorm, doing that work.
"""

from typing import Any

from torch import fx

from onediff_sd.ir.patterns import matches, unrounded, unwidened
from onediff_sd.ir.rewrite import aten, for_each_sample, insert, is_like, shape_of, source
from onediff_sd.kernels.jit.gpu import KERNEL_DTYPES
from onediff_sd.kernels.layer_norm import MAX_CHANNELS, layer_norm

MEAN_SQUARE = (aten.mean.dim, (aten.pow.Tensor_Scalar, "x", 2), [-1], True)
RMS_NORM = (aten.mul.Tensor, "x", (aten.rsqrt.default, (aten.add.Tensor, MEAN_SQUARE, "eps")))


def fuse_norms(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.meta.get("dtype") in KERNEL_DTYPES and (norm := _written_out(node) or _affine(node) or _uncast(node)):
            node.replace_all_uses_with(norm)


def _written_out(node: fx.Node) -> fx.Node | None:
    for found in matches(RMS_NORM, node):
        x = found["x"]
        eps = found["eps"]
        if is_like(node, x) and isinstance(eps, float) and shape_of(x) and shape_of(x)[-1] in range(MAX_CHANNELS + 1):
            return insert(node, layer_norm, x, weight=None, bias=None, eps=eps, centered=False)
    return None


def _affine(node: fx.Node) -> fx.Node | None:
    for target, term in ((aten.mul.Tensor, "weight"), (aten.add.Tensor, "bias")):
        for found in matches((target, "norm", "row"), node) if node.target is target else ():
            norm = found["norm"]
            row = found["row"]
            if not (is_like(node, norm) and norm.target is layer_norm and "shape" in getattr(row, "meta", ())):
                continue
            free = not (norm.kwargs[term] or norm.kwargs["bias"])
            for_all = shape_of(row) == shape_of(norm)[-1:] and row.meta["dtype"] in KERNEL_DTYPES
            if free and term == "weight" and for_each_sample(row, norm) and _adds_one(row):
                return insert(node, layer_norm, source(norm), **norm.kwargs | {term: source(row), "plus_one": True})
            if free and (for_all or for_each_sample(row, norm)):
                return insert(node, layer_norm, source(norm), **norm.kwargs | {term: row})
    return None


def _adds_one(row: fx.Node) -> bool:
    """As a modulation does to its scale."""
    return row.target is aten.add.Tensor and row.args[1:] == (1,) and not row.kwargs and is_like(row, source(row))


def _uncast(node: fx.Node) -> fx.Node | None:
    norm: Any = unrounded(node)
    if norm is not node and norm.target is layer_norm and is_like(node, x := unwidened(source(norm))):
        return insert(node, layer_norm, x, **norm.kwargs)
    return None
