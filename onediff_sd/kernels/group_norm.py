"""GroupNorm, with the skip concatenation before it and the SiLU and rounding after it.

Each program takes a block of channels and a chunk of one sample's pixels. The first kernel leaves a count, a mean and
a sum of squared deviations for each piece of a group that it sees; the last combines them, so a large mean costs no
precision and no atomics are needed.
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from onediff_sd.kernels.int8 import TINY, Int8Weight, Quantized, rounded_for
from onediff_sd.kernels.jit.launch import Value, dense, empty, gpu_of, launch, op
from onediff_sd.kernels.quantize import load_joined, written_for

BLOCK_CHANNELS, BLOCK_ROWS = 64, 32
FEW_CHUNKS, MANY_CHUNKS = 32, 256
PROGRAMS_PER_PROCESSOR = 3
MAX_GROUP_WIDTH = 512
MAX_WHOLE_GROUP = 32768  # elements that one program holds in registers


def reference(
    x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float,
    silu: bool = False, to: Int8Weight | None = None, skip: Tensor | None = None,
) -> Any:  # fmt: skip
    """Given `skip`, normalizes `x` and `skip` joined along the channels, and returns the result and the join."""
    x = x if skip is None else torch.cat([x, skip], -1)
    y = F.group_norm(x.movedim(-1, 1).float().contiguous(), groups, weight.float(), bias.float(), eps).movedim(1, -1)
    result = written_for(F.silu(y) if silu else y, to, x.dtype, per_sample=True)
    return result if skip is None else (result, x)


@functools.cache
def _overlaps(channels: int, width: int) -> tuple[int, int]:
    """The most groups that one block of channels touches, and the most blocks that one group touches."""

    def touched(span: int, unit: int) -> int:
        most = max((start + span - 1) // unit - start // unit + 1 for start in range(0, channels, span))
        return triton.next_power_of_2(most)

    return touched(BLOCK_CHANNELS, width), touched(width, BLOCK_CHANNELS)


@op(reference)
def group_norm(
    x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float,
    silu: bool = False, to: Int8Weight | None = None, skip: Tensor | None = None,
) -> Any:  # fmt: skip
    x, device = dense(x), x.device
    batch, pixels, channels = len(x), math.prod(x.shape[1:-1]), len(weight)
    shape, blocks = (*x.shape[:-1], channels), triton.cdiv(channels, BLOCK_CHANNELS)
    measured = to is not None and not to.static
    joined = x if skip is None else empty(shape, x.dtype, device)
    out = empty(shape, to.values.dtype if to else x.dtype, device)
    whole_rows = 64 if pixels <= 64 else 256 if pixels <= 256 else max(1024, triton.next_power_of_2(pixels))
    whole_width = triton.next_power_of_2(channels // groups)
    if whole_rows * whole_width <= MAX_WHOLE_GROUP and not measured:
        launch(
            group_norm_whole, (batch * groups,), warps=min(16, max(4, whole_rows * whole_width // 1024)),
            x=x, skip=dense(skip), joined=None if skip is None else joined, weight=dense(weight), bias=dense(bias),
            gain=to and to.gain, out=out, eps=float(eps), pixels=pixels, first=x.shape[-1], C=channels,
            silu=int(silu), WIDTH=channels // groups, BR=whole_rows, BC=whole_width,
        )  # fmt: skip
        result = Quantized(out, None, x.dtype) if to else out
        return result if skip is None else (result, joined)
    most_chunks = MANY_CHUNKS if pixels > 128 * 128 else FEW_CHUNKS
    wanted = min(most_chunks, triton.cdiv(PROGRAMS_PER_PROCESSOR * gpu_of(device).processors, batch * blocks))
    chunk_rows = triton.cdiv(pixels, wanted * BLOCK_ROWS) * BLOCK_ROWS
    chunks = triton.cdiv(pixels, chunk_rows)
    block_groups, pieces = _overlaps(channels, channels // groups)
    pieces = max(2, pieces) if most_chunks == FEW_CHUNKS else pieces  # fewer variants, where registers allow
    geometry = {
        "pixels": pixels, "chunks": chunks, "C": channels, "width": channels // groups,
        "BC": BLOCK_CHANNELS, "BG": max(8, block_groups), "PIECES": pieces, "CHUNKS": most_chunks,
    }  # fmt: skip
    rows = {"chunk_rows": chunk_rows, "BR": BLOCK_ROWS}

    moments = empty((batch, groups, 3, pieces * most_chunks), torch.float32, device)
    extremes = empty((batch, chunks, 2, channels), torch.float32, device) if measured else None
    launch(
        group_norm_moments, (batch * blocks, chunks), stages=3, x=x, skip=dense(skip), first=x.shape[-1],
        joined=None if skip is None else joined, out=moments, extremes=extremes, **geometry, **rows,
    )  # fmt: skip

    affine = {"moments": moments, "weight": dense(weight), "bias": dense(bias), "gain": to and to.gain}
    affine |= {"eps": float(eps), "SILU": silu, **geometry}
    peaks = scale = None
    if measured:
        peaks, scale = empty((batch, blocks), torch.float32, device), empty((batch,), torch.float32, device)
        launch(group_norm_peaks, (batch * blocks,), extremes=extremes, out=peaks, **affine)
    launch(
        group_norm_apply, (batch * blocks, chunks), stages=3, x=joined, peaks=peaks, scale=scale, out=out,
        BLOCKS=max(64, triton.next_power_of_2(blocks)), **affine, **rows,
    )  # fmt: skip
    result = Quantized(out, scale, x.dtype) if to else out
    return result if skip is None else (result, joined)


@triton.jit
def _locate(C: Value, width: Value, BC: tl.constexpr, BG: tl.constexpr) -> Value:
    """This program's sample, block and channels, the groups they may be in, and which channel is in which."""
    sample, block = tl.program_id(0) // tl.cdiv(C, BC), tl.program_id(0) % tl.cdiv(C, BC)
    c, group = block * BC + tl.arange(0, BC), block * BC // width + tl.arange(0, BG)
    offset = c[None, :] - (group * width)[:, None]
    return sample.to(tl.int64), block, c, group, (offset >= 0) & (offset < width) & (c < C)[None, :]


@triton.jit(do_not_specialize=["pixels", "chunks", "width"])
def group_norm_moments(
    x: Value, skip: Value, joined: Value, out: Value, extremes: Value,
    pixels: Value, chunks: Value, chunk_rows: Value, first: Value, C: Value, width: Value,
    BR: tl.constexpr, BC: tl.constexpr, BG: tl.constexpr, PIECES: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    sample, block, c, group, member = _locate(C, width, BC, BG)
    chunk = tl.program_id(1)
    top = sample * pixels + chunk * chunk_rows
    count = tl.minimum(chunk_rows, pixels - chunk * chunk_rows)
    pivot = load_joined(x, skip, top, count > 0, c, first, C).to(tl.float32)
    total, squares = tl.zeros((BR, BC), tl.float32), tl.zeros((BR, BC), tl.float32)
    low, high = tl.zeros((BR, BC), tl.float32), tl.zeros((BR, BC), tl.float32)
    for start in tl.range(0, count, BR, num_stages=4):
        r = (start + tl.arange(0, BR))[:, None]
        y = load_joined(x, skip, top + r, r < count, c[None, :], first, C)
        if joined is not None:
            tl.store(joined + (top + r) * C + c[None, :], y, (r < count) & (c < C)[None, :])
        d = tl.where(r < count, y.to(tl.float32) - pivot[None, :], 0.0)
        total, squares = total + d, squares + d * d
        if extremes is not None:
            low, high = tl.minimum(low, d), tl.maximum(high, d)
    if extremes is not None:
        ends = extremes + (sample * chunks + chunk) * 2 * C + c
        tl.store(ends, pivot + tl.min(low, 0), c < C)
        tl.store(ends + C, pivot + tl.max(high, 0), c < C)

    drift = tl.sum(total, 0) / count
    means, spreads = (pivot + drift)[None, :], (tl.sum(squares, 0) - drift * drift * count)[None, :]
    members = tl.sum(member.to(tl.float32), 1)
    mean = tl.sum(tl.where(member, means, 0.0), 1) / tl.maximum(members, 1.0)
    apart = means - mean[:, None]
    spread = tl.sum(tl.where(member, spreads + apart * apart * count, 0.0), 1)
    at = out + (sample * (C // width) + group) * 3 * PIECES * CHUNKS + (block - group * width // BC) * CHUNKS + chunk
    tl.store(at, members * count, members > 0)
    tl.store(at + PIECES * CHUNKS, mean, members > 0)
    tl.store(at + 2 * PIECES * CHUNKS, spread, members > 0)


@triton.jit
def _coefficients(
    moments: Value, weight: Value, bias: Value, eps: Value, pixels: Value, chunks: Value, C: Value, width: Value,
    BC: tl.constexpr, BG: tl.constexpr, PIECES: tl.constexpr, CHUNKS: tl.constexpr,
) -> Value:  # fmt: skip
    """The mean, slope and offset that normalize each of this program's channels."""
    sample, block, c, group, _ = _locate(C, width, BC, BG)
    slot = tl.arange(0, PIECES * CHUNKS)[None, :]
    pieces = ((group + 1) * width - 1) // BC - group * width // BC + 1
    written = (group * width < C)[:, None] & (slot // CHUNKS < pieces[:, None]) & (slot % CHUNKS < chunks)
    at = moments + ((sample * (C // width) + group) * 3 * PIECES * CHUNKS)[:, None] + slot
    counts, means = tl.load(at, written, 0.0), tl.load(at + PIECES * CHUNKS, written, 0.0)
    spreads = tl.load(at + 2 * PIECES * CHUNKS, written, 0.0)
    slope, offset = tl.load(weight + c, c < C, 0.0).to(tl.float32), tl.load(bias + c, c < C, 0.0).to(tl.float32)
    size = 1.0 * pixels * width
    mean = tl.sum(counts * means, 1) / size
    apart = means - mean[:, None]
    inverse = tl.rsqrt(tl.maximum(tl.sum(spreads + counts * apart * apart, 1), 0.0) / size + eps)
    # A gather, because after a masked sum Triton would keep these loads' layout for the pixels, and repeat their work.
    own = tl.minimum(c // width - block * BC // width, BG - 1)
    return tl.gather(mean, own, 0), slope * tl.gather(inverse, own, 0), offset


@triton.jit
def _silu(x: Value) -> Value:
    return tl.fdiv(x, 1 + tl.exp(-x))


@triton.jit(do_not_specialize=["pixels", "chunks", "width"])
def group_norm_peaks(
    moments: Value, extremes: Value, weight: Value, bias: Value, gain: Value, out: Value,
    eps: Value, pixels: Value, chunks: Value, C: Value, width: Value, SILU: tl.constexpr,
    BC: tl.constexpr, BG: tl.constexpr, PIECES: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    """Bounds the output from the input's extremes, without another pass over it."""
    sample, _, c, _, _ = _locate(C, width, BC, BG)
    chunk = tl.arange(0, CHUNKS)[:, None]
    mean, slope, offset = _coefficients(moments, weight, bias, eps, pixels, chunks, C, width, BC, BG, PIECES, CHUNKS)
    ends = extremes + (sample * chunks + tl.minimum(chunk, chunks - 1)) * 2 * C + c[None, :]
    a = (tl.min(tl.load(ends, (c < C)[None, :], 0.0), 0) - mean) * slope + offset
    b = (tl.max(tl.load(ends + C, (c < C)[None, :], 0.0), 0) - mean) * slope + offset
    if SILU:
        dip = tl.minimum(tl.maximum(tl.minimum(a, b), -1.2784645), tl.maximum(a, b))  # nearest to SiLU's minimum
        a, b = _silu(dip), _silu(tl.maximum(a, b))
    tl.store(out + tl.program_id(0), tl.max(tl.maximum(tl.abs(a), tl.abs(b)) * tl.load(gain + c, c < C, 0.0)))


@triton.jit(do_not_specialize=["pixels", "chunks", "width"])
def group_norm_apply(
    x: Value, moments: Value, weight: Value, bias: Value, gain: Value, peaks: Value, scale: Value, out: Value,
    eps: Value, pixels: Value, chunks: Value, chunk_rows: Value, C: Value, width: Value, SILU: tl.constexpr,
    BR: tl.constexpr, BC: tl.constexpr, BG: tl.constexpr, PIECES: tl.constexpr, CHUNKS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    sample, block, c, _, _ = _locate(C, width, BC, BG)
    chunk = tl.program_id(1)
    top = sample * pixels + chunk * chunk_rows
    count = tl.minimum(chunk_rows, pixels - chunk * chunk_rows)
    if gain is not None:
        gains = tl.load(gain + c, c < C, 0.0)
    mean, slope, offset = _coefficients(moments, weight, bias, eps, pixels, chunks, C, width, BC, BG, PIECES, CHUNKS)
    if peaks is not None:
        each, blocks = tl.arange(0, BLOCKS), tl.cdiv(C, BC)
        step = tl.maximum(tl.max(tl.load(peaks + sample * blocks + each, each < blocks, 0.0)) / 127, TINY)
        tl.store(scale + sample, step, (block == 0) & (chunk == 0))
        gains /= step
    for start in tl.range(0, count, BR, num_stages=4):
        r = (start + tl.arange(0, BR))[:, None]
        at, live = (top + r) * C + c[None, :], (r < count) & (c < C)[None, :]
        y = (tl.load(x + at, live, 0.0).to(tl.float32) - mean[None, :]) * slope[None, :] + offset[None, :]
        if SILU:
            y = _silu(y)
        if gain is not None:
            y *= gains[None, :]
        tl.store(out + at, rounded_for(out, y), live)


@triton.jit(do_not_specialize=["pixels", "silu"])
def group_norm_whole(
    x: Value, skip: Value, joined: Value, weight: Value, bias: Value, gain: Value, out: Value, eps: Value,
    pixels: Value, first: Value, C: Value, silu: Value, WIDTH: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    """For a small image, one program holds a whole group, and no other kernel is needed."""
    sample, group = tl.program_id(0) // (C // WIDTH), tl.program_id(0) % (C // WIDTH)
    r, within = tl.arange(0, BR)[:, None], tl.arange(0, BC)[None, :]
    row, c, live = sample.to(tl.int64) * pixels + r, group * WIDTH + within, (r < pixels) & (within < WIDTH)
    y = load_joined(x, skip, row, live, c, first, C)
    slope, offset = tl.load(weight + c, within < WIDTH), tl.load(bias + c, within < WIDTH)
    if gain is not None:
        gains = tl.load(gain + c, within < WIDTH)
    if joined is not None:
        tl.store(joined + row * C + c, y, live)
    y = y.to(tl.float32)
    y = tl.where(live, y - tl.sum(y) / (pixels * WIDTH), 0.0)
    y = y * (slope * (1 / tl.sqrt_rn(tl.sum(y * y) / (pixels * WIDTH) + eps))) + offset
    if silu:
        y = _silu(y)
    if gain is not None:
        y *= gains
    tl.store(out + row * C + c, rounded_for(out, y), live)
