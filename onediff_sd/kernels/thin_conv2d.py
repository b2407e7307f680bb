"""A 16-bit convolution with very few outputs, such as a model's last.

An implicit GEMM would read the image once for each tap, to fill a sliver of each tile. Here one plain GEMM
multiplies each pixel by all the taps, and a second kernel adds up each output's, from its neighbours.
"""

from __future__ import annotations

import torch
from torch import Tensor

from onediff_sd.kernels.jit.language import Value, cdiv, jit, tl
from onediff_sd.kernels.jit.launch import dense, launch
from onediff_sd.kernels.wide_attention import float32_product

aten = torch.ops.aten

MAX_PRODUCTS = 40  # for each pixel: the outputs times the taps
MIN_CHANNELS = 128
BLOCK = 256


def suits(weight: Tensor) -> bool:
    outputs, channels, tall, wide = weight.shape
    return outputs * tall * wide <= MAX_PRODUCTS and channels >= MIN_CHANNELS


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, out: Tensor) -> Tensor:
    """With a stride of one."""
    taps = weight.permute(2, 3, 0, 1).flatten(0, 2)
    taps = aten.pad(taps, (0, 0, 0, -len(taps) % 8))  # cuBLAS is slow on other widths
    products = float32_product(x.flatten(0, 2), taps.T)
    launch(
        conv2d_sum_taps,
        (cdiv(out.numel(), BLOCK),),
        products=products,
        bias=dense(bias),
        out=out,
        count=out.numel(),
        height=x.shape[1],
        width=x.shape[2],
        padding=padding,
        STRIDE=len(taps),
        N=len(weight),
        TALL=weight.shape[2],
        WIDE=weight.shape[3],
        BLOCK=BLOCK,
    )
    return out


@jit(do_not_specialize=["count", "height", "width", "padding"])
def conv2d_sum_taps(
    products: Value,
    bias: Value,
    out: Value,
    count: Value,
    height: Value,
    width: Value,
    padding: Value,
    STRIDE: tl.constexpr,
    N: tl.constexpr,
    TALL: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program writes BLOCK elements. Each input pixel has STRIDE `products`, which start with [TALL, WIDE, N]."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    out_height = height + 2 * padding - TALL + 1
    out_width = width + 2 * padding - WIDE + 1
    sample = index // N // (out_height * out_width)
    total = tl.zeros((BLOCK,), tl.float32)
    if bias is not None:
        total += tl.load(bias + index % N)
    for tap in tl.static_range(TALL * WIDE):
        line = index // N // out_width % out_height + tap // WIDE - padding
        column = index // N % out_width + tap % WIDE - padding
        inside = (index < count) & (line >= 0) & (line < height) & (column >= 0) & (column < width)
        pixel = ((sample * height + line) * width + column).to(tl.int64)
        total += tl.load(products + pixel * STRIDE + tap * N + index % N, inside, 0.0)
    tl.store(out + index, total, index < count)
