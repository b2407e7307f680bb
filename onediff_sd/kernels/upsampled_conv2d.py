"""Nearest-neighbour upsampling and the 3x3 convolution after it.

When an image is doubled, the nine taps of each output pixel fall on four input pixels. So each of the four phases of
the output is a 2x2 convolution of the small image with sums of the weights, which takes 4/9 of the arithmetic.
"""

import itertools

import triton
import triton.language as tl
from torch import Tensor

from onediff_sd.kernels import conv2d, upsample
from onediff_sd.kernels.jit.launch import Value, dense, empty, launch, op

MIN_PHASE = 1 << 20  # output elements; fewer would leave much of the GPU idle


def reference(x: Tensor, size: list[int] | None, weight: Tensor, bias: Tensor | None) -> Tensor:
    return conv2d.reference(upsample.reference(x, size), weight, bias, stride=1, padding=1)


@op(reference)
def upsampled_conv2d(x: Tensor, size: list[int] | None, weight: Tensor, bias: Tensor | None) -> Tensor:
    (batch, height, width, channels), outputs = x.shape, len(weight)
    doubled = size is None or list(size) == [2 * height, 2 * width]
    in_bulk = conv2d.loads_in_bulk(x) and x.element_size() == 2 and outputs % 8 == 0
    if not (doubled and in_bulk and batch * height * width * outputs >= MIN_PHASE):
        return conv2d.conv2d(upsample.upsample(x, size), weight, bias, stride=1, padding=1)
    x, folded = dense(x), empty((2, 2, outputs, 2, 2, channels), x.dtype, x.device)
    grid = (triton.cdiv(outputs * channels, 1024),)
    launch(fold_taps, grid, weight=dense(weight.movedim(1, -1)), out=folded, N=outputs, C=channels, BLOCK=1024)
    out = empty((batch, 2 * height, 2 * width, outputs), x.dtype, x.device)
    for line, column in itertools.product((0, 1), repeat=2):
        filters, phase = folded[line, column].movedim(-1, 1), out[:, line::2, column::2]
        conv2d.convolve(x, filters, phase, 1, (1 - line, 1 - column), bias=bias)
    return out


@triton.jit
def fold_taps(weight: Value, out: Value, N: Value, C: Value, BLOCK: tl.constexpr) -> None:
    """Along an axis, phase 0 has taps {0} and {1, 2}, and phase 1 has {0, 1} and {2}."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    n, c = i // C, i % C
    for folded in tl.static_range(16):  # its bits: the phase's line and column, then the new tap's
        total = tl.zeros((BLOCK,), tl.float32)
        for tap in tl.static_range(9):
            if (tap // 3 + 1 - folded // 8) // 2 == folded // 2 % 2 and (
                tap % 3 + 1 - folded // 4 % 2
            ) // 2 == folded % 2:
                total += tl.load(weight + (n * 9 + tap) * C + c, i < N * C)
        tl.store(out + ((folded // 4 * N + n) * 4 + folded % 4) * C + c, total, i < N * C)
