"""`F.linear` and `F.conv2d` on an 8-bit weight, for a module that is not compiled."""

from typing import Any

from torch import Tensor

from onediff_sd.ir.shapes import is_pointwise, square
from onediff_sd.kernels.conv2d import conv2d
from onediff_sd.kernels.int8 import Int8Weight
from onediff_sd.kernels.linear import linear
from onediff_sd.kernels.quantize import quantize


def int8_linear(x: Tensor, weight: Int8Weight, bias: Tensor | None = None) -> Any:
    return linear(quantize(x, weight), weight, bias)


def int8_conv2d(
    x: Tensor,
    weight: Int8Weight,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """None for a convolution that our ops cannot take."""
    if (steps := square(x.ndim, stride, padding, dilation, groups)) is None:
        return None
    x = x.movedim(1, -1)
    if is_pointwise(weight.values.shape, *steps):
        return int8_linear(x, weight, bias).movedim(-1, 1)
    return conv2d(quantize(x, weight, per_sample=True), weight, bias, *steps).movedim(-1, 1)
