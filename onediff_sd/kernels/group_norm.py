"""GroupNorm, with the skip concatenation before it and the SiLU and quantizing after it.

One program holds a small image's whole group. A larger one takes three kernels. The first leaves each
channel's mean and sum of squared deviations over each chunk of pixels. The second combines a group's, so a
large mean costs no precision and no atomics are needed. The third normalizes.

Dynamic quantization needs the result's range first. That follows from the input's extremes, which the
first kernel also finds, so it takes no further pass over the image.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from onediff_sd.kernels.int8 import Activation, Int8Weight, Quantized, peak_of, rounded_for
from onediff_sd.kernels.jit.language import Value, cdiv, jit, loads_started, next_power_of_2, tl
from onediff_sd.kernels.jit.launch import dense, empty, launch
from onediff_sd.kernels.jit.op import op
from onediff_sd.kernels.jit.prologue import make_way
from onediff_sd.kernels.quantize import (
    BLOCK_CHANNELS,
    BLOCK_PIXELS,
    Joined,
    apply_silu,
    chunked,
    load_affine,
    load_joined,
    quantize_in_bounds,
    rough_silu,
    sample_and_channels,
    written_for,
)

aten = torch.ops.aten

MOMENTS_PIXELS = 32  # that a program loads at once
MAX_MOMENTS = 2048  # of a group: its channels times the chunks
PER_SM = 6
MOMENTS_PER_SM = 16
MAX_GROUP_WIDTH = 512
MAX_WHOLE_GROUP = 16384  # elements that one program holds in registers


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
    y = aten.group_norm(planes, groups, weight.float(), bias.float(), eps).movedim(1, -1)
    result = written_for(aten.silu(y) if silu else y, to, x.dtype, per_sample=True, padding=padding)
    return result if skip is None else (result, x)


class Norm(NamedTuple):
    """A kernel's argument: the layer's parameters, and the gain of the 8-bit layer after it or None."""

    weight: Value
    bias: Value
    eps: Value
    gain: Value


class Moments(NamedTuple):
    """A kernel's argument: how an image is cut into chunks, and what is known of each."""

    pointer: Value  # [batch, chunks, C, 4]: a mean, a sum of squared deviations, a low and a high
    pixels: Value
    chunks: Value
    chunk_pixels: Value


VARYING = ["moments.pixels", "moments.chunks"]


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
    result = (_by_groups if fits else _by_chunks)(inputs, joined, groups, norm, silu, to, padding)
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


def _by_chunks(
    x: Joined, joined: Tensor | None, groups: int, norm: Norm, silu: bool, to: Int8Weight | None, padding: int
) -> Activation:
    batch = len(x.first)
    device = x.first.device
    pixels = math.prod(x.first.shape[1:-1])
    programs = batch * cdiv(x.C, BLOCK_CHANNELS)
    dynamic = to is not None and not to.static
    block_width = next_power_of_2(x.C // groups)
    most_chunks = MAX_MOMENTS // block_width
    chunk_pixels, chunks = chunked(pixels, MOMENTS_PIXELS, programs, most_chunks, device, MOMENTS_PER_SM)
    moments = Moments(empty((batch, chunks, x.C, 4), torch.float32, device), pixels, chunks, chunk_pixels)
    launch(
        group_norm_moments,
        (programs, chunks),
        warps=1,
        registers=128,  # told that it has them, the assembler starts all the loads at once
        x=x,
        joined=joined,
        moments=moments,
        EXTREMES=dynamic,
        BLOCK_PIXELS=MOMENTS_PIXELS,
        BLOCK_C=BLOCK_CHANNELS,
    )
    affine = empty((batch, 3, x.C), torch.float32, device)
    bounds = empty((batch, groups, 2), torch.float32, device) if dynamic else None
    launch(
        group_norm_affine,
        (batch * groups,),
        warps=8,
        moments=moments,
        norm=norm,
        affine=affine,
        bounds=bounds,
        groups=groups,
        width=x.C // groups,
        silu=int(silu),
        BLOCK_CHUNKS=most_chunks,
        BLOCK_C=block_width,
    )

    whole = x.first if joined is None else joined
    if to and bounds is not None:
        return quantize_in_bounds(Joined.of(whole), bounds, to, padding, affine, silu)
    out = empty(whole.shape, to.values.dtype if to else whole.dtype, device)
    chunk_pixels, chunks = chunked(pixels, BLOCK_PIXELS, programs, pixels, device, PER_SM)
    launch(
        group_norm_apply,
        (programs, chunks),
        stages=3,
        x=whole,
        affine=affine,
        gain=norm.gain,
        out=out,
        pixels=pixels,
        chunk_pixels=chunk_pixels,
        C=x.C,
        SILU=silu,
        BLOCK_PIXELS=BLOCK_PIXELS,
        BLOCK_C=BLOCK_CHANNELS,
    )
    return Quantized(out, None, whole.dtype) if to else out


@jit(do_not_specialize=VARYING)
def group_norm_moments(
    x: Joined,
    joined: Value,
    moments: Moments,
    EXTREMES: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Writes the moments of one block of channels over one chunk of a sample, and the joined input on the way.

    A program is one warp, and each thread has two channels to itself, so nothing is summed across threads.
    It loads one block of pixels ahead.
    """
    make_way()
    sample, block, _ = sample_and_channels(x.C, BLOCK_C)
    channels = tl.max_contiguous(tl.multiple_of(block * BLOCK_C + tl.arange(0, BLOCK_C), 2), 2)
    exists = channels < x.C
    first = tl.program_id(1) * moments.chunk_pixels
    top = sample * moments.pixels + first
    count = tl.minimum(moments.chunk_pixels, moments.pixels - first)

    mean = tl.zeros((BLOCK_C,), tl.float32)
    spread = tl.zeros_like(mean)
    low = mean + float("inf")
    high = -low
    block_pixels = tl.arange(0, BLOCK_PIXELS)[:, None]
    ahead = load_joined(x, top, block_pixels, block_pixels < count, channels[None, :])
    for start in range(0, count, BLOCK_PIXELS):
        pixel = start + block_pixels
        y = ahead
        ahead = load_joined(x, top, pixel + BLOCK_PIXELS, pixel + BLOCK_PIXELS < count, channels[None, :])
        if joined is not None:
            tl.store(joined + top * x.C + channels[None, :] + pixel * x.C, y, (pixel < count) & exists[None, :])
        size = tl.minimum(count - start, BLOCK_PIXELS)
        block_mean = tl.sum(y.to(tl.float32), 0) / size
        deviation = tl.where(pixel < count, y - block_mean[None, :], 0.0)
        low = tl.minimum(low, block_mean + tl.min(deviation, 0))
        high = tl.maximum(high, block_mean + tl.max(deviation, 0))
        share = size / (start + size)  # Chan's update
        apart = block_mean - mean
        spread += tl.sum(deviation * deviation, 0) + apart * apart * start * share
        mean += apart * share

    if not EXTREMES:
        low = mean
        high = mean
    own = moments.pointer + (sample * moments.chunks + tl.program_id(1)) * x.C * 4
    four = tl.join(tl.join(mean, low), tl.join(spread, high)).reshape(BLOCK_C, 4)
    tl.store(own + channels[:, None] * 4 + tl.arange(0, 4)[None, :], four, exists[:, None])


@jit
def _pairs(first: Value, second: Value) -> Value:
    """As [any, 2], so that one pass through shared memory reduces both."""
    return tl.join(first, second).reshape(first.numel, 2)


@jit
def _store_bounds(lows: Value, highs: Value, bounds: Value) -> None:
    """This program's lowest and highest, with zero between them."""
    end = tl.arange(0, 2)
    tl.store(bounds + 2 * tl.program_id(0) + end, peak_of(_pairs(-lows, highs), 0) * (2 * end - 1))


@jit(do_not_specialize=[*VARYING, "groups", "width", "silu"])
def group_norm_affine(
    moments: Moments,
    norm: Norm,
    affine: Value,
    bounds: Value,
    groups: Value,
    width: Value,
    silu: Value,
    BLOCK_CHUNKS: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Writes what normalizes one group of one sample, and given `bounds`, the range of its result once gained."""
    make_way()
    C = groups * width
    sample = tl.program_id(0) // groups
    chunk = tl.arange(0, BLOCK_CHUNKS * BLOCK_C) // BLOCK_C
    within = tl.arange(0, BLOCK_CHUNKS * BLOCK_C) % BLOCK_C
    channels = tl.program_id(0) % groups * width + within
    exists = within < width
    written = (chunk < moments.chunks) & exists
    weight = tl.load(norm.weight + channels, exists, 0.0).to(tl.float32)
    offset = tl.load(norm.bias + channels, exists, 0.0).to(tl.float32)
    if bounds is not None:
        gains = tl.load(norm.gain + channels, exists, 0.0)
    first = moments.pointer + (sample * moments.chunks * C + tl.program_id(0) % groups * width) * 4
    offsets = (chunk * C + within)[:, None] * 4 + tl.arange(0, 4)[None, :]
    four = tl.load(first + offsets, written[:, None], 0.0)
    loads_started()
    pivot = tl.load(first)  # one of the means, from which the others' deviations are small
    means_and_lows, spreads_and_highs = four.reshape(BLOCK_CHUNKS * BLOCK_C, 2, 2).split()
    means, lows = means_and_lows.split()
    spreads, highs = spreads_and_highs.split()

    counts = tl.where(written, tl.minimum(moments.chunk_pixels, moments.pixels - chunk * moments.chunk_pixels), 0)
    apart = means - pivot
    sums = tl.sum(_pairs(counts * apart, spreads + counts * apart * apart), 0)
    drift, square = (sums / moments.pixels / width).split()
    mean = pivot + drift
    variance = square - drift * drift
    slope = weight * tl.rsqrt(tl.maximum(variance, 0.0) + norm.eps)
    terms = affine + sample * 3 * C + channels
    tl.store(terms, mean, exists & (chunk == 0))
    tl.store(terms + C, slope, exists & (chunk == 0))
    tl.store(terms + 2 * C, offset, exists & (chunk == 0))
    if bounds is not None:
        one_end = (lows - mean) * slope + offset
        other_end = (highs - mean) * slope + offset
        low = tl.minimum(one_end, other_end)
        high = tl.maximum(one_end, other_end)
        if silu:  # it falls until -1.278, and rises from there
            low = rough_silu(tl.minimum(tl.maximum(low, -1.2784645), high) / 2)
            high = rough_silu(high / 2)
        _store_bounds(tl.where(written, low * gains, 0.0), tl.where(written, high * gains, 0.0), bounds)


@jit(do_not_specialize=["pixels"])
def group_norm_apply(
    x: Value,
    affine: Value,
    gain: Value,
    out: Value,
    pixels: Value,
    chunk_pixels: Value,
    C: Value,
    SILU: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Normalizes one block and chunk, into floats or a static layer's 8 bits."""
    sample, _, channels = sample_and_channels(C, BLOCK_C)
    first = tl.program_id(1) * chunk_pixels
    top = sample * pixels + first
    count = tl.minimum(chunk_pixels, pixels - first)
    mean, slope, offset = load_affine(affine, sample, channels[None, :], C)
    if gain is not None:
        gains = tl.load(gain + channels, channels < C, 0.0)
    for start in tl.range(0, count, BLOCK_PIXELS, num_stages=4):
        pixel = (start + tl.arange(0, BLOCK_PIXELS))[:, None]
        offsets = (top + pixel) * C + channels[None, :]
        live = (pixel < count) & (channels < C)[None, :]
        y = (tl.load(x + offsets, live, 0.0).to(tl.float32) - mean) * slope + offset
        if SILU:
            y = apply_silu(y)
        if gain is not None:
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
    make_way()
    groups = x.C // GROUP_WIDTH
    sample = (tl.program_id(0) // groups).to(tl.int64)
    pixel = tl.arange(0, BLOCK_PIXELS)[:, None]
    within = tl.arange(0, BLOCK_C)[None, :]
    rows = sample * pixels + pixel
    channels = tl.program_id(0) % groups * GROUP_WIDTH + within
    exists = within < GROUP_WIDTH
    live = (pixel < pixels) & exists

    slope = tl.load(norm.weight + channels, exists)
    offset = tl.load(norm.bias + channels, exists)
    if norm.gain is not None:
        gains = tl.load(norm.gain + channels, exists)
    loads_started()
    y = load_joined(x, sample * pixels, pixel, live, channels)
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
        _store_bounds(gained, gained, bounds)
