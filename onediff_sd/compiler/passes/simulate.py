"""Finds ATen's linears and convolutions with 8-bit weights, for a backend that computes in floats.

Leaves their input rounded as our ops would round it, and scaled back.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from onediff_sd.compiler.passes.rewrite import aten, insert, names_of, shape_of, source
from onediff_sd.ops.int8 import FP8, TINY, Int8Weight


def simulate_rounding(graph: fx.Graph, int8: Mapping[str, Int8Weight]) -> None:
    for node in list(graph.nodes):
        if node.target in (aten.linear.default, aten.conv2d.default):
            names = names_of(node.args[1])
            if names and names[0] in int8:
                node.update_arg(0, _rounded(node, int8[names[0]], spatial=node.target is aten.conv2d.default))


def _rounded(layer: fx.Node, weight: Int8Weight, spatial: bool) -> fx.Node:
    x, gains = source(layer), weight.gain.view(-1, 1, 1) if spatial else weight.gain

    def then(target: Any, *args: Any, dtype: torch.dtype = torch.float32) -> fx.Node:
        node = insert(layer, target, *args, shape=shape_of(x))
        node.meta["dtype"] = dtype
        return node

    with layer.graph.inserting_before(layer):
        gain = layer.graph.placeholder("gain")
    gain.target = gain.name  # which FX has made unique
    gain.meta = layer.meta | {"source": ("constant", gains.tolist()), "shape": gains.shape, "dtype": torch.float32}
    y = then(aten.to.dtype, x, torch.float32)
    if not weight.static:
        largest = then(aten.abs.default, then(aten.mul.Tensor, y, gain))
        largest = then(aten.amax.default, largest, [-3, -2, -1] if spatial else [-1], True)
        gain = then(
            aten.div.Tensor, gain, then(aten.clamp_min.default, then(aten.div.Tensor, largest, 127), TINY.value)
        )
    y = then(aten.mul.Tensor, y, gain)
    if weight.values.dtype == FP8:
        y = then(
            aten.to.dtype, then(aten.to.dtype, then(aten.clamp.default, y, -448, 448), FP8, dtype=FP8), torch.float32
        )
    else:
        y = then(aten.clamp.default, then(aten.round.default, y), -127, 127)
    return then(aten.to.dtype, then(aten.div.Tensor, y, gain), x.meta["dtype"], dtype=x.meta["dtype"])
