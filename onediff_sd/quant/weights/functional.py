"""`F.linear` and `F.conv2d` on an 8-bit weight, for a layer that runs outside any graph."""

from collections.abc import Callable

from torch import Tensor

from onediff_sd.ir.shapes import Pair, is_pointwise, square
from onediff_sd.kernels.conv2d import conv2d
from onediff_sd.kernels.int8 import Int8Weight, values_of
from onediff_sd.kernels.jit.launch import dense
from onediff_sd.kernels.jit.tape import taped
from onediff_sd.kernels.linear import linear
from onediff_sd.kernels.quantize import quantize


def int8_linear(x: Tensor, weight: Int8Weight, bias: Tensor | None = None) -> Tensor:
    return _run(lambda rows: values_of(linear(quantize(rows, weight), weight, bias)), x, weight, bias, ())


def int8_conv2d(
    x: Tensor,
    weight: Int8Weight,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor | None:
    """None for a convolution that our ops cannot take."""
    window = square(x.ndim, stride, padding, dilation, groups)
    if window is None:
        return None
    if is_pointwise(weight.values.shape, *window):
        return int8_linear(x.movedim(1, -1), weight, bias).movedim(-1, 1)

    def convolve(pixels: Tensor) -> Tensor:
        return conv2d(quantize(pixels, weight, per_sample=True, padding=window[1]), weight, bias, *window)

    return _run(convolve, x.movedim(1, -1), weight, bias, window).movedim(-1, 1)


def _run(
    layer: Callable[[Tensor], Tensor], x: Tensor, weight: Int8Weight, bias: Tensor | None, window: tuple[int, ...]
) -> Tensor:
    x = dense(x)
    inputs = [x, *weight.tensors(), *([] if bias is None else [bias])]
    layouts = tuple((tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs)
    return taped(lambda: layer(x), inputs, (layouts, weight.static, window))
