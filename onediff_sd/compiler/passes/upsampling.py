"""Finds an upsampling that feeds a 3x3 float convolution.

Leaves the one op that does both.
"""

from torch import fx

from onediff_sd.ir.rewrite import insert, only_user, shape_of, source
from onediff_sd.kernels.conv2d import conv2d
from onediff_sd.kernels.upsample import upsample
from onediff_sd.kernels.upsampled_conv2d import upsampled_conv2d


def fuse_upsampling(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=upsample):
        conv = only_user(node)
        if conv and conv.target is conv2d:
            layer = {key: conv.kwargs[key] for key in ("weight", "bias")}
            if conv.kwargs == layer | {"stride": 1, "padding": 1} and shape_of(layer["weight"])[2:] == (3, 3):
                conv.replace_all_uses_with(insert(conv, upsampled_conv2d, source(node), **node.kwargs, **layer))
