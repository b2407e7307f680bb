"""Rounds an activation for an 8-bit layer, where no producer does so as it writes."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from onediff_sd.kernels.int8 import TINY, Int8Weight, Quantized, rounded, rounded_for
from onediff_sd.kernels.jit.launch import Value, dense, empty, launch, op

WIDEST_BLOCK = 2048


def reference(x: Tensor, to: Int8Weight, per_sample: bool = False, beside: Tensor | None = None) -> Quantized:
    """A range measured at run time is each row's own, or each sample's for a convolution, which mixes rows.

    `beside` are more channels, after those of `x`.
    """
    x = x if beside is None else torch.cat([x, beside], -1)
    y, scale = x.float() * to.gain, None
    if not to.static:
        runs = y.flatten(1) if per_sample else y.reshape(-1, x.shape[-1])
        scale = (runs.abs().amax(1) / 127).clamp_min(TINY.value)
        y = (runs / scale[:, None]).reshape(x.shape)
    return Quantized(rounded(y, to.values.dtype), scale, x.dtype)


def written_for(y: Tensor, to: Int8Weight | None, dtype: torch.dtype, per_sample: bool = False) -> Tensor | Quantized:
    """How a producer's reference ends: its float32 result as `dtype`, or rounded for the layer that reads it."""
    if to is None:
        return y.to(dtype)
    rounded = reference(y, to, per_sample)
    return Quantized(rounded.values, rounded.scale, dtype)


@op(reference)
def quantize(x: Tensor, to: Int8Weight, per_sample: bool = False, beside: Tensor | None = None) -> Quantized:
    rows, channels = math.prod(x.shape[:-1]), len(to.gain)
    block = min(channels & -channels if channels % 64 == 0 else triton.next_power_of_2(channels), WIDEST_BLOCK)
    block_rows = max(1, 1024 // block)
    out = empty((*x.shape[:-1], channels), to.values.dtype, x.device)
    scale = None if to.static else empty((rows,), torch.float32, x.device)
    common = {"x": dense(x), "beside": dense(beside), "first": x.shape[-1], "gain": to.gain, "rows": rows}
    common |= {"C": channels, "BR": block_rows, "BC": block}
    grid = (triton.cdiv(rows, block_rows),)
    if scale is not None and per_sample:
        launch(measure_rows, grid, out=scale, **common)
        scale = scale.view(len(x), -1).amax(1)
    run = 1 if scale is None else rows // len(scale)
    launch(quantize_rows, grid, out=out, scale=scale, run=run, MEASURE=not (to.static or per_sample), **common)
    return Quantized(out, scale, x.dtype)


@triton.jit
def load_joined(x: Value, skip: Value, row: Value, live: Value, c: Value, first: Value, C: Value) -> Value:
    """Channels `c` of `x`, which has the `first` of them, and then of `skip`."""
    y = tl.load(x + row * first + c, live & (c < first), 0.0)
    if skip is not None:
        y = tl.where(c < first, y, tl.load(skip + row * (C - first) + c - first, live & (c >= first) & (c < C), 0.0))
    return y


@triton.jit
def _gained(parts: Value, gain: Value, row: Value, rows: Value, c: Value, C: Value) -> Value:
    y = load_joined(parts[0], parts[1], row[:, None], (row < rows)[:, None], c[None, :], parts[2], C)
    return y.to(tl.float32) * tl.load(tl.broadcast_to(gain + c[None, :], y.shape), (c < C)[None, :], 0.0)


@triton.jit
def _row_scales(
    parts: Value, gain: Value, row: Value, rows: Value, C: Value, BR: tl.constexpr, BC: tl.constexpr
) -> Value:
    top = tl.zeros((BR, BC), tl.float32)
    for start in tl.range(0, C, BC, loop_unroll_factor=5):
        top = tl.maximum(top, tl.abs(_gained(parts, gain, row, rows, start + tl.arange(0, BC), C)))
    return tl.maximum(tl.max(top, 1) / 127, TINY)


@triton.jit(do_not_specialize=["rows"])
def measure_rows(
    x: Value, beside: Value, first: Value, gain: Value, out: Value, rows: Value, C: Value,
    BR: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)
    tl.store(out + row, _row_scales((x, beside, first), gain, row, rows, C, BR, BC), row < rows)


@triton.jit(do_not_specialize=["rows", "run"])
def quantize_rows(
    x: Value, beside: Value, first: Value, gain: Value, scale: Value, out: Value, rows: Value, run: Value, C: Value,
    MEASURE: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)
    step = tl.full((BR,), 1.0, tl.float32)
    if MEASURE:
        step = _row_scales((x, beside, first), gain, row, rows, C, BR, BC)
        tl.store(scale + row, step, row < rows)
    elif scale is not None:
        step = tl.load(scale + row // run, row < rows, 1.0)
    for start in tl.range(0, C, BC, loop_unroll_factor=5):
        c = start + tl.arange(0, BC)
        y = rounded_for(out, _gained((x, beside, first), gain, row, rows, c, C) * (1 / step)[:, None])
        tl.store(out + row[:, None] * C + c[None, :], y, (row < rows)[:, None] & (c < C)[None, :])
