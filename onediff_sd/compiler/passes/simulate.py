"""Finds ATen's linears and convolutions with 8-bit weights, for a backend that computes in floats.

Leaves their input rounded as `quantize` would round it, and scaled back.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch import fx

from onediff_sd.ir.graph import by_name
from onediff_sd.ir.rewrite import Dim, aten, insert, names_of, placeholder, shape_of, source
from onediff_sd.ir.shapes import is_pointwise, square
from onediff_sd.kernels.int8 import FP8, MIN_SCALE, Int8Weight


def simulate_rounding(graph: fx.Graph, int8: Mapping[str, Int8Weight]) -> None:
    rounded: dict[Hashable, fx.Node] = {}  # Q, K and V round their input once
    for layer in list(graph.nodes):
        names = names_of(layer.args[1]) if layer.target in (aten.linear.default, aten.conv2d.default) else ()
        if names and (weight := int8.get(names[0])) and (axes := _range_axes(layer)):
            key = (source(layer), axes, weight.static, weight.sums is None, weight.values.dtype, *weight.gain.tolist())
            if key not in rounded:
                rounded[key] = _rounded(layer, weight, axes)
            layer.update_arg(0, rounded[key])


def _range_axes(layer: fx.Node) -> tuple[int, ...]:
    """Those that one measured range spans, channels first. There are none for a convolution left in floats."""
    if layer.target is aten.linear.default:
        return (-1,)
    _, weight, _, *geometry = by_name(layer.target, layer.args, layer.kwargs).values()
    if (steps := square(len(shape_of(layer)), *geometry)) is None:
        return ()
    return (-3,) if is_pointwise(shape_of(weight), *steps) else (-3, -2, -1)


def _rounded(layer: fx.Node, weight: Int8Weight, axes: tuple[int, ...]) -> fx.Node:
    x = source(layer)
    whole = shape_of(x)

    def then(
        target: Callable[..., object], *args: object, shape: Sequence[Dim] = whole, dtype: torch.dtype = torch.float32
    ) -> fx.Node:
        node = insert(layer, target, *args, shape=shape)
        node.meta["dtype"] = dtype
        return node

    gain = _constant(layer, weight.gain.view(-1, *[1] * (-1 - axes[0])))
    scale = None
    y = then(aten.mul.Tensor, then(aten.to.dtype, x, torch.float32), gain)
    if not weight.static:
        ranges = [1 if axis in axes else size for axis, size in enumerate(whole, -len(whole))]

        def reach(values: fx.Node) -> fx.Node:
            largest = then(aten.amax.default, values, list(axes), True, shape=ranges)
            return then(aten.clamp_min.default, largest, 0, shape=ranges)

        if weight.sums is None:
            scale = then(aten.div.Tensor, reach(then(aten.abs.default, y)), 127, shape=ranges)
        else:
            span = then(aten.add.Tensor, reach(y), reach(then(aten.neg.default, y)), shape=ranges)
            scale = then(aten.div.Tensor, span, 255, shape=ranges)
        scale = then(aten.clamp_min.default, scale, MIN_SCALE, shape=ranges)
        y = then(aten.div.Tensor, y, scale)
    if weight.values.dtype == FP8:
        y = then(aten.to.dtype, then(aten.clamp.default, y, -448, 448), FP8, dtype=FP8)
        y = then(aten.to.dtype, y, torch.float32)
    elif weight.sums is not None:  # the zero point is a whole number of steps, so it cancels
        y = then(aten.round.default, y)
    else:
        y = then(aten.clamp.default, then(aten.round.default, y), -127, 127)
    if scale is not None:
        y = then(aten.mul.Tensor, y, scale)
    return then(aten.to.dtype, then(aten.div.Tensor, y, gain), x.meta["dtype"], dtype=x.meta["dtype"])


def _constant(layer: fx.Node, values: torch.Tensor) -> fx.Node:
    return placeholder(layer, "constant", values.tolist(), shape=tuple(values.shape), dtype=values.dtype)
