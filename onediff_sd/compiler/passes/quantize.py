"""Finds linears and convolutions with 8-bit weights.

Leaves their input rounded by the norm or GEGLU that writes it, or else by a `quantize` op, which also joins
the input if it comes in two parts.
"""

import operator
from collections.abc import Mapping
from typing import Any

from torch import fx

from onediff_sd.compiler.passes.merge_linears import read_alike
from onediff_sd.ir.rewrite import aten, channel_halves, insert, is_8_bit, names_of, only_user, shape_of, source
from onediff_sd.kernels.conv2d import conv2d
from onediff_sd.kernels.group_norm import group_norm
from onediff_sd.kernels.int8 import Int8Weight, Quantized
from onediff_sd.kernels.layer_norm import layer_norm
from onediff_sd.kernels.linear import linear
from onediff_sd.kernels.quantize import quantize


def quantize_inputs(graph: fx.Graph, int8: Mapping[str, Int8Weight]) -> None:
    for node in list(graph.nodes):
        if node.target in (linear, conv2d) and is_8_bit(node.kwargs["weight"], int8):
            weight: Any = node.kwargs["weight"]
            if not _round_in_producer(node, weight, int8):
                x = source(node)
                first, second = channel_halves(x) or (x, None)
                options = {"to": weight, "beside": second}
                if node.target is conv2d:
                    options |= {"per_sample": True, "padding": node.kwargs["padding"]}
                node.update_arg(0, insert(node, quantize, first, shape=shape_of(x), **options))


def _round_in_producer(layer: fx.Node, weight: fx.Node, int8: Mapping[str, Int8Weight]) -> bool:
    x = source(layer)
    static = int8[names_of(weight)[0]].static
    if any(x in reader.kwargs.values() for reader in x.users):
        return False
    shared = all(reader.target is linear and read_alike(reader, layer, int8) for reader in x.users)
    reshapes = []
    while _keeps_channels(x) and only_user(x):
        reshapes.append(x)
        x = source(x)
    producer = source(x) if x.target is operator.getitem and x.args[1] == 0 else x
    if not (only_user(x) or (shared and not reshapes)):
        return False
    if not (producer.target in (group_norm, layer_norm) or producer.kwargs.get("geglu")):
        return False
    if layer.target is conv2d and not static and (reshapes or producer.target is not group_norm):
        return False  # a convolution needs one scale for each of its samples
    producer.update_kwarg("to", weight)
    if layer.target is conv2d and not static:
        producer.update_kwarg("padding", layer.kwargs["padding"])
    for reshape in reshapes:
        reshape.replace_all_uses_with(insert(reshape, Quantized.reshape, *reshape.args))
    return True


def _keeps_channels(node: fx.Node) -> bool:
    return node.target is aten.reshape.default and shape_of(node)[-1:] == source(node).meta.get("shape", ())[-1:]
