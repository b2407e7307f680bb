"""Rewrites a captured graph onto our ops. What no pass matches stays an ATen op."""

from collections.abc import Mapping

from torch import fx

from onediff_sd.compiler.passes.attention import fuse_attention
from onediff_sd.compiler.passes.channels_last import sink_permutes
from onediff_sd.compiler.passes.epilogues import fuse_epilogues
from onediff_sd.compiler.passes.int8_attention import quantize_attention
from onediff_sd.compiler.passes.lower import lower_layers
from onediff_sd.compiler.passes.merge_linears import merge_linears
from onediff_sd.compiler.passes.narrow import narrow_to_bfloat16
from onediff_sd.compiler.passes.norms import fuse_norms
from onediff_sd.compiler.passes.quantize import quantize_inputs
from onediff_sd.compiler.passes.rejoin import rejoin
from onediff_sd.compiler.passes.residuals import defer_residuals
from onediff_sd.compiler.passes.rotary import fuse_rotary
from onediff_sd.compiler.passes.streams import fuse_streams
from onediff_sd.compiler.passes.upsampling import fuse_upsampling
from onediff_sd.ir.rewrite import prune
from onediff_sd.kernels.int8 import Int8Weight


def fuse(graph: fx.Graph, int8: Mapping[str, Int8Weight], narrow: bool = False) -> None:
    """`int8` are the 8-bit weights by name. Only their gains and whether they are static matter here."""
    for rewrite in (rejoin, lower_layers, fuse_norms, fuse_rotary, fuse_streams, sink_permutes, fuse_epilogues):
        rewrite(prune(graph))
    defer_residuals(prune(graph), int8)
    merge_linears(prune(graph), int8)
    quantize_inputs(prune(graph), int8)
    quantize_attention(prune(graph), int8)
    fuse_attention(prune(graph), int8)
    fuse_upsampling(prune(graph))
    if narrow:
        narrow_to_bfloat16(prune(graph), int8)
    prune(graph)
