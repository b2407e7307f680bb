"""Nearest-neighbour upsampling of a channels-last image."""

from __future__ import annotations

import torch
from torch import Tensor

from onediff_sd.kernels.jit.language import Value, cdiv, jit, tl
from onediff_sd.kernels.jit.launch import dense, empty, launch
from onediff_sd.kernels.jit.op import op

aten = torch.ops.aten

BLOCK_PIXELS = 32
BLOCK_CHANNELS = 128


def reference(x: Tensor, size: list[int] | None) -> Tensor:
    """To `size`, or to twice the height and width."""
    return aten.upsample_nearest2d(x.movedim(-1, 1), size or [2 * side for side in x.shape[1:3]]).movedim(1, -1)


@op(reference)
def upsample(x: Tensor, size: list[int] | None) -> Tensor:
    batch, height, width, channels = x.shape
    out_height, out_width = size or (2 * height, 2 * width)
    out = empty((batch, out_height, out_width, channels), x.dtype, x.device)
    pixels = batch * out_height * out_width
    launch(
        upsample_nearest,
        (cdiv(pixels, BLOCK_PIXELS), cdiv(channels, BLOCK_CHANNELS)),
        x=dense(x),
        out=out,
        pixels=pixels,
        height=height,
        width=width,
        out_height=out_height,
        out_width=out_width,
        C=channels,
        BLOCK_PIXELS=BLOCK_PIXELS,
        BLOCK_C=BLOCK_CHANNELS,
    )
    return out


@jit
def _nearest(index: Value, size: Value, out_size: Value) -> Value:
    # PyTorch's float32 arithmetic, which at some sizes picks another pixel than integers would.
    ratio = tl.div_rn(size.to(tl.float32), out_size.to(tl.float32))
    return tl.minimum((index.to(tl.float32) * ratio).to(tl.int32), size - 1)


@jit(do_not_specialize=["pixels", "height", "width", "out_height", "out_width"])
def upsample_nearest(
    x: Value,
    out: Value,
    pixels: Value,
    height: Value,
    width: Value,
    out_height: Value,
    out_width: Value,
    C: Value,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Each program fills a block of channels in a run of the output's pixels."""
    pixel = tl.program_id(0) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    channels = (tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    sample = pixel // (out_height * out_width)
    line = _nearest(pixel // out_width % out_height, height, out_height)
    column = _nearest(pixel % out_width, width, out_width)
    source = (sample * height + line) * width + column
    inside = (pixel < pixels)[:, None] & (channels < C)
    y = tl.load(x + source.to(tl.int64)[:, None] * C + channels, inside)
    tl.store(out + pixel.to(tl.int64)[:, None] * C + channels, y, inside)
