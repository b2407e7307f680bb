"""Quantizes an activation for an 8-bit layer, where its producer does not do so as it writes.

A dynamic range is each row's own. A convolution mixes rows, so there it is each sample's.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from onediff_sd.kernels.int8 import (
    KERNEL_MIN_SCALE,
    MIN_SCALE,
    Activation,
    Int8Weight,
    Quantized,
    larger,
    nearest_integer,
    peak_of,
    rounded,
    rounded_for,
)
from onediff_sd.kernels.jit.gpu import gpu_of
from onediff_sd.kernels.jit.language import Value, cdiv, constexpr, fast_tanh, jit, next_power_of_2, tl
from onediff_sd.kernels.jit.launch import dense, dense_slices, empty, launch
from onediff_sd.kernels.jit.op import op
from onediff_sd.kernels.jit.prologue import make_way

aten = torch.ops.aten

PER_SM = 8
MAX_ROW = 32768  # channels; a row stays in registers
WARP_CHANNELS = 256  # that a warp takes in one load
KERNEL_WARP_CHANNELS = constexpr(WARP_CHANNELS)
MAX_PIECES = 65535  # along a grid's second axis
BLOCK_PIXELS = 32
BLOCK_CHANNELS = 64
MAX_BOUNDS = 512  # for one sample


def reference(
    x: Tensor, to: Int8Weight, per_sample: bool = False, beside: Tensor | None = None, padding: int = 0
) -> Quantized:
    """`beside` are more channels, after those of `x`. `padding` is that of the convolution `to`."""
    x = x if beside is None else torch.cat([x, beside], -1)
    y = x.float() * to.gain
    if to.static:
        return Quantized(rounded(y, to.values.dtype), None, x.dtype)
    if to.sums is not None:
        return _asymmetric(aten.pad(y, (0, 0, *[padding] * 4)), x.dtype, padding)
    runs = y.flatten(1) if per_sample else y.reshape(-1, x.shape[-1])
    scale = (runs.abs().amax(1) / 127).clamp_min(MIN_SCALE)
    return Quantized(rounded(runs / scale[:, None], to.values.dtype).reshape(x.shape), scale, x.dtype)


def _asymmetric(y: Tensor, dtype: torch.dtype, padding: int) -> Quantized:
    """All 256 levels span each sample's range, with zero exactly on one of them."""
    samples = y.flatten(1)
    low = samples.amin(1).clamp_max(0)
    scale = ((samples.amax(1).clamp_min(0) - low) / 255).clamp_min(MIN_SCALE)
    zero = (-128 - low / scale).round()
    values = (samples / scale[:, None]).round_().add_(zero[:, None]).clamp_(-128, 127)
    return Quantized(values.to(torch.int8).reshape(y.shape), scale, dtype, zero.int(), padding)


def written_for(
    y: Tensor, to: Int8Weight | None, dtype: torch.dtype, per_sample: bool = False, padding: int = 0
) -> Activation:
    """How a producer's reference ends: its float32 result as `dtype`, or quantized for the layer that reads it."""
    return y.to(dtype) if to is None else replace(reference(y, to, per_sample, padding=padding), dtype=dtype)


class Joined(NamedTuple):
    """A kernel's argument: two [rows, channels] tensors side by side. `second` may be None."""

    first: Value
    second: Value
    split: Value  # the first's channels
    C: Value  # both's

    @classmethod
    def of(cls, first: Tensor, second: Tensor | None = None) -> Joined:
        more = 0 if second is None else second.shape[-1]
        return cls(dense(first), dense(second), first.shape[-1], first.shape[-1] + more)


@op(reference)
def quantize(
    x: Tensor, to: Int8Weight, per_sample: bool = False, beside: Tensor | None = None, padding: int = 0
) -> Quantized:
    if per_sample and not to.static:
        joined = Joined.of(x, beside)
        return quantize_in_bounds(joined, _measured_bounds(joined, to), to, padding)
    joined, pieces = _in_pieces(x, beside)
    if joined.C > MAX_ROW:
        return reference(x, to, per_sample, beside)
    rows = math.prod(x.shape[:-1])
    out = empty((*x.shape[:-1], joined.C), to.values.dtype, x.device)
    scale = None if to.static else empty((rows,), torch.float32, x.device)
    layout = RowBlocks.of(joined.C)
    piece_rows = rows // pieces
    launch(
        quantize_rows,
        (cdiv(piece_rows, layout.rows), pieces),
        warps=layout.warps,
        registers=96,  # told that it has them, the assembler starts all the loads at once
        x=joined,
        piece_stride=joined.first.stride(0) if pieces > 1 else None,  # None keeps a UNet's kernels short
        gain=to.gain,
        out=out,
        scale=scale,
        rows=piece_rows,
        BLOCK_ROWS=layout.rows,
        BLOCK_C=layout.width,
        BLOCKS=layout.blocks,
    )
    return Quantized(out, scale, x.dtype)


def _in_pieces(x: Tensor, beside: Tensor | None) -> tuple[Joined, int]:
    """The input, and how many contiguous pieces it has: one, or for a stream of a joint attention, its samples."""
    if beside is not None or x.ndim < 3 or x.is_contiguous() or len(x) > MAX_PIECES:
        return Joined.of(x, beside), 1
    return Joined(dense_slices(x), None, x.shape[-1], x.shape[-1]), len(x)


class RowBlocks(NamedTuple):
    """How a program holds whole rows: as a few equal blocks, of which each thread has eight channels.

    SD's widths are five powers of two. Up to 1536 channels a row lies in one warp, which sums it with no barrier.
    """

    rows: int
    width: int
    blocks: int
    warps: int

    @classmethod
    def of(cls, channels: int) -> RowBlocks:
        width = max(8, next_power_of_2(cdiv(channels, 6)))
        rows = max(1, WARP_CHANNELS // width)
        return cls(rows, width, cdiv(channels, width), min(16, cdiv(width, WARP_CHANNELS)))


def _measured_bounds(x: Joined, to: Int8Weight) -> Tensor:
    batch = len(x.first)
    pixels = math.prod(x.first.shape[1:-1])
    blocks = cdiv(x.C, BLOCK_CHANNELS)
    most = max(1, MAX_BOUNDS // blocks)
    chunk_pixels, chunks = chunked(pixels, BLOCK_PIXELS, batch * blocks, most, x.first.device, per_sm=3)
    bounds = empty((batch, blocks * chunks, 2), torch.float32, x.first.device)
    launch(
        measure_samples,
        (batch * blocks, chunks),
        x=x,
        gain=to.gain,
        bounds=bounds,
        pixels=pixels,
        chunk_pixels=chunk_pixels,
        BLOCK_PIXELS=BLOCK_PIXELS,
        BLOCK_C=BLOCK_CHANNELS,
    )
    return bounds


def chunked(pixels: int, block: int, programs: int, most: int, device: torch.device, per_sm: int) -> tuple[int, int]:
    """The pixels in a chunk, which is whole blocks, and the chunks, so that `programs` for each fill the GPU."""
    wanted = min(most, cdiv(per_sm * gpu_of(device).sms, programs))
    chunk_pixels = cdiv(pixels, wanted * block) * block
    return chunk_pixels, cdiv(pixels, chunk_pixels)


def quantize_in_bounds(
    x: Joined, bounds: Tensor, to: Int8Weight, padding: int, affine: Tensor | None = None, silu: bool = False
) -> Quantized:
    """With a scale for each sample. `bounds` is [batch, any, 2]: lows and highs that its result stays within.

    `affine` is [batch, 3, channels]: a mean to subtract, a slope and an offset, before any SiLU.
    """
    batch, *sides, _ = x.first.shape
    device = x.first.device
    asymmetric = to.sums is not None
    padding = padding if asymmetric else 0
    out = empty((batch, *(side + 2 * padding for side in sides), x.C), to.values.dtype, device)
    scale = empty((batch,), torch.float32, device)
    zero = empty((batch,), torch.int32, device) if asymmetric else None
    programs = batch * cdiv(x.C, BLOCK_CHANNELS)
    chunk_pixels, chunks = chunked(math.prod(out.shape[1:-1]), BLOCK_PIXELS, programs, 1 << 15, device, PER_SM)
    launch(
        quantize_samples,
        (programs, chunks),
        x=x,
        affine=affine,
        gain=to.gain,
        bounds=bounds,
        bound_count=bounds.shape[1],
        out=out,
        scale=scale,
        zero=zero,
        height=math.prod(sides[:-1]),
        width=math.prod(sides[-1:]),
        padding=padding,
        chunk_pixels=chunk_pixels,
        SILU=silu,
        BLOCK_BOUNDS=max(32, next_power_of_2(bounds.shape[1])),
        BLOCK_PIXELS=BLOCK_PIXELS,
        BLOCK_C=BLOCK_CHANNELS,
    )
    return Quantized(out, scale, x.first.dtype, zero, padding)


@jit
def load_joined(
    x: Joined, top: Value, rows: Value, live: Value, channels: Value, LAST_USE: tl.constexpr = False
) -> Value:
    """Zero outside the tensors. `rows` count from `top`, so that only its offset takes 64 bits."""
    if x.second is None:
        starts = x.first + channels
        stride = x.C
    else:
        starts = tl.where(channels < x.split, x.first + channels, x.second + (channels - x.split))
        stride = tl.where(channels < x.split, x.split, x.C - x.split)
    pointers = starts + top.to(tl.int64) * stride + rows * stride
    return tl.load(pointers, live & (channels < x.C), 0.0, eviction_policy="evict_first" if LAST_USE else "")


@jit
def apply_silu(x: Value) -> Value:
    return tl.fdiv(x, 1 + tl.exp2(-1.4426950409 * x))


@jit
def rough_silu(half: Value) -> Value:
    """That of twice `half`, in two instructions. Its error is a small part of an 8-bit step."""
    return half + half * fast_tanh(half)


@jit
def load_affine(affine: Value, sample: Value, channels: Value, C: Value) -> Value:
    own = affine + sample * 3 * C + channels
    exists = channels < C
    return tl.load(own, exists, 0.0), tl.load(own + C, exists, 0.0), tl.load(own + 2 * C, exists, 0.0)


@jit
def _gained(
    x: Joined, gain: Value, top: Value, rows: Value, live: Value, channels: Value, LAST_USE: tl.constexpr = False
) -> Value:
    y = load_joined(x, top, rows, live, channels, LAST_USE).to(tl.float32)
    # Loaded in the shape of `y`, the gains get its layout and need no shuffle.
    return y * tl.load(tl.broadcast_to(gain + channels, y.shape), channels < x.C, 0.0)


@jit
def block_channels(block: tl.constexpr, BLOCK_C: tl.constexpr) -> Value:
    return block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]


@jit
def store_rows(blocks: Value, out: Value, scale: Value, rows: Value, live: Value, C: Value) -> None:
    """Writes whole rows that are held as a tuple of blocks. Given `scale`, each is quantized to its own range."""
    if scale is not None:
        peaks = tl.abs(blocks[0])
        for block in tl.static_range(1, len(blocks)):
            peaks = larger(peaks, tl.abs(blocks[block]))
        step = larger(peak_of(peaks, 1) / 127, KERNEL_MIN_SCALE)[:, None]
        tl.store(scale + rows, step, live)
    for block in tl.static_range(len(blocks)):
        if scale is None:
            values = rounded_for(out, blocks[block])
        else:
            values = rounded_for(out, blocks[block] * (1 / step), CLAMP=False)
        channels = block_channels(block, values.shape[1])
        # Eight to a thread, as they were loaded: sixteen bytes of int8 would take a shuffle.
        tl.store(tl.max_contiguous(out + rows * C + channels, (1, 8)), values, live & (channels < C))


@jit(do_not_specialize=["rows"])
def quantize_rows(
    x: Joined,
    piece_stride: Value,
    gain: Value,
    out: Value,
    scale: Value,
    rows: Value,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """A program holds BLOCK_ROWS whole rows, so it reads them once. Axis 1 counts the pieces, of `rows` each."""
    make_way(BESIDE=BLOCK_C <= KERNEL_WARP_CHANNELS)  # wider rows need the cache
    if piece_stride is not None:
        piece = tl.program_id(1).to(tl.int64)
        x = Joined(x.first + piece * piece_stride, x.second, x.split, x.C)
        out += piece * rows * x.C
        if scale is not None:
            scale += piece * rows
    top = tl.program_id(0).to(tl.int64) * BLOCK_ROWS
    row = tl.arange(0, BLOCK_ROWS)[:, None]
    live = top + row < rows
    blocks: Value = ()
    for block in tl.static_range(BLOCKS):
        blocks += (_gained(x, gain, top, row, live, block_channels(block, BLOCK_C), LAST_USE=True),)
    store_rows(blocks, out, scale, top + row, live, x.C)


@jit
def sample_and_channels(C: Value, BLOCK_C: tl.constexpr) -> Value:
    """Axis 0 of a grid counts the blocks of channels within each sample."""
    blocks = tl.cdiv(C, BLOCK_C)
    block = tl.program_id(0) % blocks
    return (tl.program_id(0) // blocks).to(tl.int64), block, block * BLOCK_C + tl.arange(0, BLOCK_C)


@jit(do_not_specialize=["pixels"])
def measure_samples(
    x: Joined,
    gain: Value,
    bounds: Value,
    pixels: Value,
    chunk_pixels: Value,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Each program writes the low and the high of one block of channels over one chunk of a sample."""
    sample, _, channels = sample_and_channels(x.C, BLOCK_C)
    first = tl.program_id(1) * chunk_pixels
    low = tl.zeros((BLOCK_PIXELS, BLOCK_C), tl.float32)
    high = tl.zeros((BLOCK_PIXELS, BLOCK_C), tl.float32)
    for start in range(first, tl.minimum(first + chunk_pixels, pixels), BLOCK_PIXELS):
        pixel = (start + tl.arange(0, BLOCK_PIXELS))[:, None]
        y = _gained(x, gain, sample * pixels + first, pixel - first, pixel < pixels, channels[None, :])
        low = tl.minimum(low, y)
        high = larger(high, y)
    own = bounds + 2 * (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1))
    tl.store(own, tl.min(low))
    tl.store(own + 1, peak_of(high))


@jit
def _load_inside(
    x: Joined, sample: Value, line: Value, column: Value, channels: Value, height: Value, width: Value
) -> Value:
    """The pixels at these places, and which of them are not padding."""
    inside = (line >= 0) & (line < height) & (column >= 0) & (column < width)
    return load_joined(x, (sample * height + line) * width, column, inside, channels), inside


@jit(do_not_specialize=["bound_count", "height", "width", "padding"])
def quantize_samples(
    x: Joined,
    affine: Value,
    gain: Value,
    bounds: Value,
    bound_count: Value,
    out: Value,
    scale: Value,
    zero: Value,
    height: Value,
    width: Value,
    padding: Value,
    chunk_pixels: Value,
    SILU: tl.constexpr,
    BLOCK_BOUNDS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Each program writes one block of channels over one chunk of a sample's padded pixels.

    It loads one block of pixels ahead, so the first load runs while the range is found.
    """
    make_way(BESIDE=True)
    sample, block, channels = sample_and_channels(x.C, BLOCK_C)
    channels = channels[None, :]
    padded_width = width + 2 * padding
    padded_pixels = (height + 2 * padding) * padded_width
    first = tl.program_id(1) * chunk_pixels
    block_pixels = tl.arange(0, BLOCK_PIXELS)[:, None]
    line = (first + block_pixels) // padded_width - padding
    column = (first + block_pixels) % padded_width - padding
    ahead, inside_ahead = _load_inside(x, sample, line, column, channels, height, width)

    exists = channels < x.C
    gains = tl.load(gain + channels, exists, 0.0)
    if affine is not None:
        mean, slope, offset = load_affine(affine, sample, channels, x.C)
        slope *= 0.5 if SILU else 1.0
        offset = offset * (0.5 if SILU else 1.0) - mean * slope

    each = tl.arange(0, BLOCK_BOUNDS)
    pairs = bounds + 2 * (sample * bound_count + each)
    low = -peak_of(-tl.load(pairs, each < bound_count, 0.0))
    high = peak_of(tl.load(pairs + 1, each < bound_count, 0.0))
    leads = (block == 0) & (tl.program_id(1) == 0)
    if zero is None:
        step = larger(larger(high, -low) / 127, KERNEL_MIN_SCALE)
    else:
        step = larger((high - low) / 255, KERNEL_MIN_SCALE)
        zero_point = tl.floor(-127.5 - low / step)
        tl.store(zero + sample, zero_point.to(tl.int32), leads)
    tl.store(scale + sample, step, leads)
    gains *= 1 / step

    end = tl.minimum(first + chunk_pixels, padded_pixels)
    for start in range(first, end, BLOCK_PIXELS):
        y = ahead.to(tl.float32)
        inside = inside_ahead
        column += BLOCK_PIXELS % padded_width  # a division for each pixel would cost more than all else
        wraps = column >= width + padding
        column -= tl.where(wraps, padded_width, 0)
        line += BLOCK_PIXELS // padded_width + wraps
        lines = tl.where(start + BLOCK_PIXELS < end, line, -1)
        ahead, inside_ahead = _load_inside(x, sample, lines, column, channels, height, width)
        if affine is not None:
            y = y * slope + offset
        if SILU:
            y = rough_silu(y)
        y = tl.where(inside, y, 0.0)
        if zero is None:
            values = rounded_for(out, y * gains)
        else:
            values = nearest_integer(tl.minimum(tl.maximum(y * gains + zero_point, -128.0), 127.0)).to(tl.int8)
        padded = start + block_pixels
        pointers = out + (sample * padded_pixels + padded) * x.C + channels
        tl.store(tl.max_contiguous(pointers, (1, 8)), values, (padded < padded_pixels) & exists)
