"""Nearest-neighbour upsampling and the 3x3 convolution after it.

When an image is doubled, the nine taps of each output pixel fall on four input pixels. So each of the four phases of
the output is a 2x2 convolution of the small image with sums of the weights, which takes 4/9 of the arithmetic.
"""

from __future__ import annotations

import itertools

from torch import Tensor

from onediff_sd.kernels import conv2d, upsample
from onediff_sd.kernels.gemm import epilogue_of
from onediff_sd.kernels.jit.language import Value, cdiv, jit, tl
from onediff_sd.kernels.jit.launch import dense, empty, launch
from onediff_sd.kernels.jit.op import op

MIN_PHASE = 1 << 20  # output elements; fewer would leave much of the GPU idle


def reference(x: Tensor, size: list[int] | None, weight: Tensor, bias: Tensor | None) -> Tensor:
    return conv2d.reference(upsample.reference(x, size), weight, bias, stride=1, padding=1)


@op(reference)
def upsampled_conv2d(x: Tensor, size: list[int] | None, weight: Tensor, bias: Tensor | None) -> Tensor:
    batch, height, width, channels = x.shape
    outputs = len(weight)
    doubled = size is None or list(size) == [2 * height, 2 * width]
    by_tma = conv2d.loads_by_tma(x) and x.element_size() == 2 and outputs % 8 == 0
    if not (doubled and by_tma and batch * height * width * outputs >= MIN_PHASE):
        return conv2d.conv2d(upsample.upsample(x, size), weight, bias, stride=1, padding=1)
    x = dense(x)
    folded = empty((2, 2, outputs, 2, 2, channels), x.dtype, x.device)  # the phase, then its filters
    grid = (cdiv(outputs * channels, 1024),)
    launch(fold_taps, grid, weight=dense(weight.movedim(1, -1)), out=folded, N=outputs, C=channels, BLOCK=1024)
    out = empty((batch, 2 * height, 2 * width, outputs), x.dtype, x.device)
    for line, column in itertools.product((0, 1), repeat=2):
        filters = folded[line, column].movedim(-1, 1)
        phase = out[:, line::2, column::2]
        conv2d.convolve(x, filters, epilogue_of(x, filters, phase, bias), phase, 1, (1 - line, 1 - column))
    return out


@jit
def fold_taps(weight: Value, out: Value, N: Value, C: Value, BLOCK: tl.constexpr) -> None:
    """Sums the [N, 3, 3, C] weight into four [N, 2, 2, C] ones, for BLOCK pairs of an output and an input.

    Along an axis, phase 0 has taps {0} and {1, 2}, and phase 1 has {0, 1} and {2}.
    """
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    output = pair // C
    channel = pair % C
    for phase in tl.static_range(4):
        for folded in tl.static_range(4):
            total = tl.zeros((BLOCK,), tl.float32)
            for tap in tl.static_range(9):
                if (tap // 3 + 1 - phase // 2) // 2 * 2 + (tap % 3 + 1 - phase % 2) // 2 == folded:
                    total += tl.load(weight + (output * 9 + tap) * C + channel, pair < N * C)
            tl.store(out + ((phase * N + output) * 4 + folded) * C + channel, total, pair < N * C)
