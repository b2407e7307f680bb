"""GroupNorm, with the skip concatenation before it and the SiLU and quantizing after it.

One program holds a small image's whole group. For a larger one, each program takes a block of channels
and a chunk of one sample's pixels. The first kernel leaves a count, a mean and a sum of squared
deviations for each piece of a group that it sees; the next combines them, so a large mean costs no
precision and no atomics are needed.

Dynamic quantization needs the result's range first. That follows from the input's extremes, which the
first kernel also finds, so it takes no further pass over the image.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from onediff_sd.kernels.int8 import Activation, Int8Weight, Quantized, rounded_for
from onediff_sd.kernels.jit.language import Value, cdiv, jit, next_power_of_2, tl
from onediff_sd.kernels.jit.launch import dense, empty, launch
from onediff_sd.kernels.jit.op import op
from onediff_sd.kernels.quantize import (
    BLOCK_CHANNELS,
    BLOCK_PIXELS,
    Joined,
    apply_silu,
    chunked,
    load_joined,
    quantize_in_bounds,
    sample_and_channels,
    written_for,
)
from onediff_sd.utils.types import Kwargs

FEW_CHUNKS = 32
MANY_CHUNKS = 256
MAX_GROUP_WIDTH = 512
MAX_WHOLE_GROUP = 32768  # elements that one program holds in registers


def reference(
    x: Tensor,
    groups: int,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    silu: bool = False,
    to: Int8Weight | None = None,
    skip: Tensor | None = None,
    padding: int = 0,
) -> Activation | tuple[Activation, Tensor]:
    """`to` is the layer that the result is quantized for, and `padding` is that layer's.

    Given `skip`, normalizes `x` and `skip` joined along the channels, and returns the result and the join.
    """
    x = x if skip is None else torch.cat([x, skip], -1)
    planes = x.movedim(-1, 1).float().contiguous()
    y = F.group_norm(planes, groups, weight.float(), bias.float(), eps).movedim(1, -1)
    result = written_for(F.silu(y) if silu else y, to, x.dtype, per_sample=True, padding=padding)
    return result if skip is None else (result, x)


class Norm(NamedTuple):
    """A kernel's argument: the layer's parameters, and the gain of the 8-bit layer after it or None."""

    weight: Value
    bias: Value
    eps: Value
    gain: Value


class Pieces(NamedTuple):
    """A kernel's argument: how an image is cut up, and the moments of the pieces."""

    moments: Value  # [batch, groups, 3, PIECES * CHUNKS]: counts, means and sums of squared deviations
    extremes: Value  # [batch, chunks, 2, C]: each channel's low and high, or None
    pixels: Value
    chunks: Value
    chunk_pixels: Value
    C: Value
    group_width: Value


VARYING = ["pieces.pixels", "pieces.chunks", "pieces.group_width"]


@op(reference)
def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    silu: bool = False,
    to: Int8Weight | None = None,
    skip: Tensor | None = None,
    padding: int = 0,
) -> Activation | tuple[Activation, Tensor]:
    inputs = Joined.of(x, skip)
    joined = None if skip is None else empty((*x.shape[:-1], inputs.C), x.dtype, x.device)
    norm = Norm(dense(weight), dense(bias), float(eps), to and to.gain)
    fits = math.prod(_whole_block(inputs, groups)) <= MAX_WHOLE_GROUP
    result = (_by_groups if fits else _by_pieces)(inputs, joined, groups, norm, silu, to, padding)
    return result if joined is None else (result, joined)


def _whole_block(x: Joined, groups: int) -> tuple[int, int]:
    """The pixels and channels of a block that holds a group. There are few sizes, to keep variants few."""
    pixels = math.prod(x.first.shape[1:-1])
    rows = 64 if pixels <= 64 else 256 if pixels <= 256 else max(1024, next_power_of_2(pixels))
    return rows, next_power_of_2(x.C // groups)


def _by_groups(
    x: Joined, joined: Tensor | None, groups: int, norm: Norm, silu: bool, to: Int8Weight | None, padding: int
) -> Activation:
    first = x.first
    dynamic = to is not None and not to.static
    out = empty((*first.shape[:-1], x.C), to.values.dtype if to and to.static else first.dtype, first.device)
    bounds = empty((len(first), groups, 2), torch.float32, first.device) if dynamic else None
    block_pixels, block_channels = _whole_block(x, groups)
    launch(
        group_norm_whole,
        (len(first) * groups,),
        warps=min(16, max(4, block_pixels * block_channels // 1024)),
        x=x,
        joined=joined,
        norm=norm,
        out=out,
        bounds=bounds,
        pixels=math.prod(first.shape[1:-1]),
        silu=int(silu),
        GROUP_WIDTH=x.C // groups,
        BLOCK_PIXELS=block_pixels,
        BLOCK_C=block_channels,
    )
    if to and bounds is not None:
        return quantize_in_bounds(Joined.of(out), bounds, to, padding)
    return Quantized(out, None, first.dtype) if to else out


def _by_pieces(
    x: Joined, joined: Tensor | None, groups: int, norm: Norm, silu: bool, to: Int8Weight | None, padding: int
) -> Activation:
    batch = len(x.first)
    device = x.first.device
    pixels = math.prod(x.first.shape[1:-1])
    blocks = cdiv(x.C, BLOCK_CHANNELS)
    most_chunks = MANY_CHUNKS if pixels > 128 * 128 else FEW_CHUNKS
    chunk_pixels, chunks = chunked(pixels, batch * blocks, most_chunks, device)
    block_groups, group_pieces = _overlaps(x.C, x.C // groups)
    if most_chunks == FEW_CHUNKS:  # fewer variants, where registers allow
        group_pieces = max(2, group_pieces)
    dynamic = to is not None and not to.static
    moments = empty((batch, groups, 3, group_pieces * most_chunks), torch.float32, device)
    extremes = empty((batch, chunks, 2, x.C), torch.float32, device) if dynamic else None
    shared: Kwargs = {
        "pieces": Pieces(moments, extremes, pixels, chunks, chunk_pixels, x.C, x.C // groups),
        "BLOCK_C": BLOCK_CHANNELS,
        "BLOCK_GROUPS": max(8, block_groups),
        "PIECES": group_pieces,
        "CHUNKS": most_chunks,
    }
    grid = (batch * blocks, chunks)
    launch(group_norm_moments, grid, stages=3, x=x, joined=joined, BLOCK_PIXELS=BLOCK_PIXELS, **shared)

    whole = x.first if joined is None else joined
    if to and dynamic:
        affine = empty((batch, 3, x.C), torch.float32, device)
        bounds = empty((batch, blocks, 2), torch.float32, device)
        launch(group_norm_bounds, grid[:1], norm=norm, affine=affine, bounds=bounds, SILU=silu, **shared)
        return quantize_in_bounds(Joined.of(whole), bounds, to, padding, affine, silu)
    out = empty(whole.shape, to.values.dtype if to else whole.dtype, device)
    launch(
        group_norm_apply, grid, stages=3, x=whole, norm=norm, out=out, SILU=silu, BLOCK_PIXELS=BLOCK_PIXELS, **shared
    )
    return Quantized(out, None, whole.dtype) if to else out


@functools.cache
def _overlaps(channels: int, group_width: int) -> tuple[int, int]:
    """The most groups that one block of channels touches, and the most blocks that one group touches."""

    def touched(span: int, unit: int) -> int:
        starts = range(0, channels, span)
        return next_power_of_2(max((start + span - 1) // unit - start // unit + 1 for start in starts))

    return touched(BLOCK_CHANNELS, group_width), touched(group_width, BLOCK_CHANNELS)


@jit(do_not_specialize=VARYING)
def group_norm_moments(
    x: Joined,
    joined: Value,
    pieces: Pieces,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    PIECES: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Writes the moments of each group's piece in this block and chunk, and the joined input on the way."""
    C = pieces.C
    width = pieces.group_width
    sample, block, channels = sample_and_channels(C, BLOCK_C)
    chunk = tl.program_id(1)
    top = sample * pieces.pixels + chunk * pieces.chunk_pixels
    count = tl.minimum(pieces.chunk_pixels, pieces.pixels - chunk * pieces.chunk_pixels)

    # Sums are taken of the deviations from the first pixel, which are small even if the mean is large.
    pivot = load_joined(x, top, channels < x.C, channels).to(tl.float32)
    total = tl.zeros((BLOCK_PIXELS, BLOCK_C), tl.float32)
    squares = tl.zeros_like(total)
    low = tl.zeros_like(total)
    high = tl.zeros_like(total)
    for start in tl.range(0, count, BLOCK_PIXELS, num_stages=4):
        pixel = (start + tl.arange(0, BLOCK_PIXELS))[:, None]
        y = load_joined(x, top + pixel, pixel < count, channels[None, :])
        if joined is not None:
            tl.store(joined + (top + pixel) * C + channels[None, :], y, (pixel < count) & (channels < C)[None, :])
        deviation = tl.where(pixel < count, y.to(tl.float32) - pivot[None, :], 0.0)
        total += deviation
        squares += deviation * deviation
        if pieces.extremes is not None:
            low = tl.minimum(low, deviation)
            high = tl.maximum(high, deviation)
    if pieces.extremes is not None:
        lows = pieces.extremes + (sample * pieces.chunks + chunk) * 2 * C + channels
        tl.store(lows, pivot + tl.min(low, 0), channels < C)
        tl.store(lows + C, pivot + tl.max(high, 0), channels < C)

    drift = tl.sum(total, 0) / count
    channel_means = (pivot + drift)[None, :]
    channel_spreads = (tl.sum(squares, 0) - drift * drift * count)[None, :]

    groups = block * BLOCK_C // width + tl.arange(0, BLOCK_GROUPS)
    within = channels[None, :] - (groups * width)[:, None]
    member = (within >= 0) & (within < width) & (channels < C)[None, :]  # [BLOCK_GROUPS, BLOCK_C]
    members = tl.sum(member.to(tl.float32), 1)
    mean = tl.sum(tl.where(member, channel_means, 0.0), 1) / tl.maximum(members, 1.0)
    apart = channel_means - mean[:, None]
    spread = tl.sum(tl.where(member, channel_spreads + apart * apart * count, 0.0), 1)

    SLOTS: tl.constexpr = PIECES * CHUNKS
    piece = block - groups * width // BLOCK_C
    slot = pieces.moments + (sample * (C // width) + groups) * 3 * SLOTS + piece * CHUNKS + chunk
    tl.store(slot, members * count, members > 0)
    tl.store(slot + SLOTS, mean, members > 0)
    tl.store(slot + 2 * SLOTS, spread, members > 0)


@jit
def _affine(
    pieces: Pieces,
    norm: Norm,
    BLOCK_C: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    PIECES: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> Value:
    """The mean, slope and offset that normalize each of this program's channels."""
    SLOTS: tl.constexpr = PIECES * CHUNKS
    C = pieces.C
    width = pieces.group_width
    sample, block, channels = sample_and_channels(C, BLOCK_C)
    first_group = block * BLOCK_C // width
    groups = first_group + tl.arange(0, BLOCK_GROUPS)
    slot = tl.arange(0, SLOTS)[None, :]
    spanned = ((groups + 1) * width - 1) // BLOCK_C - groups * width // BLOCK_C + 1
    written = (groups * width < C)[:, None] & (slot // CHUNKS < spanned[:, None]) & (slot % CHUNKS < pieces.chunks)
    slots = pieces.moments + ((sample * (C // width) + groups) * 3 * SLOTS)[:, None] + slot
    counts = tl.load(slots, written, 0.0)
    means = tl.load(slots + SLOTS, written, 0.0)
    spreads = tl.load(slots + 2 * SLOTS, written, 0.0)
    slope = tl.load(norm.weight + channels, channels < C, 0.0).to(tl.float32)
    offset = tl.load(norm.bias + channels, channels < C, 0.0).to(tl.float32)

    size = 1.0 * pieces.pixels * width
    mean = tl.sum(counts * means, 1) / size
    apart = means - mean[:, None]
    variance = tl.maximum(tl.sum(spreads + counts * apart * apart, 1), 0.0) / size
    # A gather: after a masked sum Triton would keep these loads' layout for the pixels, and repeat their work.
    own = tl.minimum(channels // width - first_group, BLOCK_GROUPS - 1)
    return tl.gather(mean, own, 0), slope * tl.gather(tl.rsqrt(variance + norm.eps), own, 0), offset


@jit(do_not_specialize=VARYING)
def group_norm_bounds(
    pieces: Pieces,
    norm: Norm,
    affine: Value,
    bounds: Value,
    SILU: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    PIECES: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Writes what `quantize_in_bounds` takes, for one block of a sample's channels."""
    C = pieces.C
    sample, _, channels = sample_and_channels(C, BLOCK_C)
    exists = channels < C
    chunk = tl.minimum(tl.arange(0, CHUNKS), pieces.chunks - 1)[:, None]
    lows = pieces.extremes + (sample * pieces.chunks + chunk) * 2 * C + channels[None, :]
    lowest = tl.load(lows, exists[None, :], 0.0)
    highest = tl.load(lows + C, exists[None, :], 0.0)
    gains = tl.load(norm.gain + channels, exists, 0.0)
    mean, slope, offset = _affine(pieces, norm, BLOCK_C, BLOCK_GROUPS, PIECES, CHUNKS)
    own = affine + sample * 3 * C + channels
    tl.store(own, mean, exists)
    tl.store(own + C, slope, exists)
    tl.store(own + 2 * C, offset, exists)

    one_end = (tl.min(lowest, 0) - mean) * slope + offset
    other_end = (tl.max(highest, 0) - mean) * slope + offset
    low = tl.minimum(one_end, other_end)
    high = tl.maximum(one_end, other_end)
    if SILU:  # it falls until -1.278, and rises from there
        low = apply_silu(tl.minimum(tl.maximum(low, -1.2784645), high))
        high = apply_silu(high)
    tl.store(bounds + 2 * tl.program_id(0), tl.min(low * gains))
    tl.store(bounds + 2 * tl.program_id(0) + 1, tl.max(high * gains))


@jit(do_not_specialize=VARYING)
def group_norm_apply(
    x: Value,
    pieces: Pieces,
    norm: Norm,
    out: Value,
    SILU: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    PIECES: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Normalizes one block and chunk, into floats or a static layer's 8 bits."""
    C = pieces.C
    sample, _, channels = sample_and_channels(C, BLOCK_C)
    first = tl.program_id(1) * pieces.chunk_pixels
    top = sample * pieces.pixels + first
    count = tl.minimum(pieces.chunk_pixels, pieces.pixels - first)
    if norm.gain is not None:
        gains = tl.load(norm.gain + channels, channels < C, 0.0)
    mean, slope, offset = _affine(pieces, norm, BLOCK_C, BLOCK_GROUPS, PIECES, CHUNKS)
    for start in tl.range(0, count, BLOCK_PIXELS, num_stages=4):
        pixel = (start + tl.arange(0, BLOCK_PIXELS))[:, None]
        offsets = (top + pixel) * C + channels[None, :]
        live = (pixel < count) & (channels < C)[None, :]
        y = (tl.load(x + offsets, live, 0.0).to(tl.float32) - mean[None, :]) * slope[None, :] + offset[None, :]
        if SILU:
            y = apply_silu(y)
        if norm.gain is not None:
            y *= gains[None, :]
        tl.store(out + offsets, rounded_for(out, y), live)


@jit(do_not_specialize=["pixels", "silu"])
def group_norm_whole(
    x: Joined,
    joined: Value,
    norm: Norm,
    out: Value,
    bounds: Value,
    pixels: Value,
    silu: Value,
    GROUP_WIDTH: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Normalizes one group of one sample. Given `bounds`, it writes floats, and their range once gained."""
    groups = x.C // GROUP_WIDTH
    sample = (tl.program_id(0) // groups).to(tl.int64)
    pixel = tl.arange(0, BLOCK_PIXELS)[:, None]
    within = tl.arange(0, BLOCK_C)[None, :]
    rows = sample * pixels + pixel
    channels = tl.program_id(0) % groups * GROUP_WIDTH + within
    exists = within < GROUP_WIDTH
    live = (pixel < pixels) & exists

    y = load_joined(x, rows, live, channels)
    slope = tl.load(norm.weight + channels, exists)
    offset = tl.load(norm.bias + channels, exists)
    if norm.gain is not None:
        gains = tl.load(norm.gain + channels, exists)
    if joined is not None:
        tl.store(joined + rows * x.C + channels, y, live)

    size = pixels * GROUP_WIDTH
    y = y.to(tl.float32)
    y = tl.where(live, y - tl.sum(y) / size, 0.0)
    y = y * (slope * (1 / tl.sqrt_rn(tl.sum(y * y) / size + norm.eps))) + offset
    if silu:
        y = apply_silu(y)
    if bounds is None and norm.gain is not None:
        y *= gains
    tl.store(out + rows * x.C + channels, rounded_for(out, y), live)
    if bounds is not None:
        gained = tl.where(live, y * gains, 0.0)
        tl.store(bounds + 2 * tl.program_id(0), tl.min(gained))
        tl.store(bounds + 2 * tl.program_id(0) + 1, tl.max(gained))
