"""Nearest-neighbour upsampling and the 3x3 convolution after it.

Doubling an image repeats its pixels, and so their products with each tap. So each tap multiplies the small image, in a
plain GEMM with a quarter of the arithmetic, and a second kernel adds up each output's nine products.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from onediff_sd.kernels import conv2d, upsample
from onediff_sd.kernels.jit.language import Value, cdiv, constexpr, jit, tl
from onediff_sd.kernels.jit.launch import dense, empty, launch
from onediff_sd.kernels.jit.op import op

MAX_PRODUCTS = 1 << 27  # elements at a time; a larger image goes in bands
SHRINK = 8  # products are stored divided by this, lest one overflow float16 where their sum does not
KERNEL_SHRINK = constexpr(SHRINK)
BLOCK_CORNERS = 16
BLOCK_CHANNELS = 64


def reference(x: Tensor, size: list[int] | None, weight: Tensor, bias: Tensor | None) -> Tensor:
    return conv2d.reference(upsample.reference(x, size), weight, bias, stride=1, padding=1)


@op(reference)
def upsampled_conv2d(x: Tensor, size: list[int] | None, weight: Tensor, bias: Tensor | None) -> Tensor:
    batch, height, width, _ = x.shape
    outputs = len(weight)
    doubled = size is None or list(size) == [2 * height, 2 * width]
    if not (doubled and x.element_size() == 2):
        return conv2d.conv2d(upsample.upsample(x, size), weight, bias, stride=1, padding=1)
    lines = dense(x).flatten(0, 1)  # of all samples
    taps = dense(weight.movedim(1, -1)).flatten(1, 2).permute(1, 2, 0)
    out = empty((batch, 2 * height, 2 * width, outputs), x.dtype, x.device)
    band = max(1, MAX_PRODUCTS // (9 * width * outputs))
    for first in range(0, len(lines), band):
        top = max(0, first - 1)
        pixels = lines[top : first + band].flatten(0, 1)
        products = empty((9, len(pixels), outputs), x.dtype, x.device)
        products.baddbmm_(pixels.expand(9, -1, -1), taps, beta=0, alpha=1 / SHRINK)
        end = first + band if first + band < len(lines) else len(lines) + 1
        corners = (end - first) * (width + 1)
        launch(
            conv2d_sum_doubled,
            (cdiv(corners, BLOCK_CORNERS) * cdiv(outputs, BLOCK_CHANNELS),),
            registers=128,  # told that it has them, the assembler starts all the loads at once
            products=products,
            bias=dense(bias),
            out=out,
            band=Band(first, corners, top, len(pixels), len(lines), height, width),
            N=outputs,
            BLOCK_CORNERS=BLOCK_CORNERS,
            BLOCK_C=BLOCK_CHANNELS,
        )
    return out


class Band(NamedTuple):
    """A kernel's argument: some of the small images' lines, which follow one another through the batch."""

    first: Value  # the line below its first corners
    corners: Value
    top: Value  # the first line that has products
    pixels: Value  # that have them
    lines: Value  # of all bands
    height: Value
    width: Value


@jit
def _line_sums(
    products: Value, band: Band, N: Value, TAP: tl.constexpr, line: Value, column: Value, live: Value
) -> Value:
    """Over one line of taps on one line of pixels, for the outputs left and right of the corners."""
    size = band.pixels.to(tl.int64) * N
    right = products + 3 * TAP * size + ((line - band.top) * band.width + column) * N
    live &= (line >= 0) & (line < band.lines)
    has_left = live & (column > 0)
    has_right = live & (column < band.width)
    outer = tl.load(right - N, has_left, 0.0).to(tl.float32) + tl.load(right + 2 * size, has_right, 0.0)
    return outer + tl.load(right - N + size, has_left, 0.0), outer + tl.load(right + size, has_right, 0.0)


@jit
def _store_line(
    left: Value, right: Value, bias: Value, out: Value, N: Value, has_left: Value, has_right: Value
) -> None:
    tl.store(out - N, left * KERNEL_SHRINK + bias, has_left)
    tl.store(out, right * KERNEL_SHRINK + bias, has_right)


@jit(do_not_specialize=[f"band.{size}" for size in Band._fields])
def conv2d_sum_doubled(
    products: Value, bias: Value, out: Value, band: Band, N: Value, BLOCK_CORNERS: tl.constexpr, BLOCK_C: tl.constexpr
) -> None:
    """The four outputs that touch a corner of the small image's pixels read only the four pixels that touch it.

    `products` is [9, pixels, N]. The upper taps of all four fall above the corner, and the lower ones below it.
    """
    blocks = tl.cdiv(N, BLOCK_C)
    corner = (tl.program_id(0) // blocks * BLOCK_CORNERS + tl.arange(0, BLOCK_CORNERS))[:, None]
    channels = (tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    line = band.first + corner // (band.width + 1)
    column = corner % (band.width + 1)
    live = (corner < band.corners) & (channels < N)
    products += channels
    upper_left, upper_right = _line_sums(products, band, N, 0, line - 1, column, live)
    above_left, above_right = _line_sums(products, band, N, 1, line - 1, column, live)
    below_left, below_right = _line_sums(products, band, N, 1, line, column, live)
    lower_left, lower_right = _line_sums(products, band, N, 2, line, column, live)
    offset = 0.0 if bias is None else tl.load(bias + channels, channels < N, 0.0)

    within = line % band.height != 0  # or the corner lies between two samples
    has_left = live & (column > 0)
    has_right = live & (column < band.width)
    below = out + (2 * line.to(tl.int64) * 2 * band.width + 2 * column) * N + channels
    left = upper_left + above_left + tl.where(within, lower_left, 0.0)
    right = upper_right + above_right + tl.where(within, lower_right, 0.0)
    _store_line(left, right, offset, below - 2 * band.width * N, N, has_left & (line > 0), has_right & (line > 0))
    left = tl.where(within, upper_left, 0.0) + below_left + lower_left
    right = tl.where(within, upper_right, 0.0) + below_right + lower_right
    _store_line(left, right, offset, below, N, has_left & (line < band.lines), has_right & (line < band.lines))
