"""Writes a weight plus a low-rank change into another weight's memory, without forming the change."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from onediff_sd.kernels.int8 import NOISE_SEED, Int8Weight, Weight, scale_of, values_of
from onediff_sd.kernels.jit.gpu import KERNEL_DTYPES
from onediff_sd.kernels.jit.language import Value, cdiv, constexpr, jit, tl
from onediff_sd.kernels.jit.launch import dense, launch
from onediff_sd.kernels.jit.op import op

BLOCK_OUTPUTS = 16
SEED = constexpr(NOISE_SEED)


def merge_lora(out: Weight, weight: Weight, up: Tensor, down: Tensor) -> None:
    """`up` is [outputs, rank], and `down` is [rank, inputs] or [rank, inputs, height, width].

    Both weights are floats, or both are 8-bit. Those are rounded stochastically, with a fixed seed.
    """
    add_low_rank(up, down, weight, out)


def reference(up: Tensor, down: Tensor, weight: Weight, out: Weight) -> Weight:
    delta = (up.float() @ down.flatten(1).float()).view(values_of(weight).shape)
    if isinstance(out, Int8Weight) and isinstance(weight, Int8Weight):
        out.copy_(weight.plus(delta))
    elif isinstance(out, Tensor) and isinstance(weight, Tensor):
        torch.add(delta, weight, out=out)
    else:
        raise TypeError("a merge takes two float weights or two 8-bit ones")
    return out


class Factors(NamedTuple):
    """A kernel's argument: the change `up[N, rank] @ down[rank, K]`."""

    up: Value
    down: Value
    rank: Value
    N: Value
    K: Value


@op(reference)
def add_low_rank(up: Tensor, down: Tensor, weight: Weight, out: Weight) -> Weight:
    source = _channels_last(values_of(weight))
    target = _channels_last(values_of(out))
    suits = source.dtype == target.dtype and source.dtype in (torch.int8, torch.float16, torch.bfloat16)
    if not (suits and source.is_contiguous() and target.is_contiguous() and down.dtype in KERNEL_DTYPES):
        return reference(up, down, weight, out)
    launch(
        merge_rows,
        (cdiv(len(source), BLOCK_OUTPUTS),),
        weight=source,
        scale=scale_of(weight),
        gain=weight.gain if isinstance(weight, Int8Weight) else None,
        C=source.shape[-1],
        factors=Factors(dense(up), dense(_channels_last(down)), len(down), len(source), source.numel() // len(source)),
        out=target,
        out_scale=scale_of(out),
        BLOCK_N=BLOCK_OUTPUTS,
        BLOCK_K=256,
    )
    if isinstance(out, Int8Weight):
        out.update_sums()
    return out


def _channels_last(weight: Tensor) -> Tensor:
    return weight.movedim(1, -1) if weight.ndim > 2 else weight


@jit
def _merged(weight: Value, scale: Value, gain: Value, C: Value, factors: Factors, rows: Value, columns: Value) -> Value:
    """A block of the sum. For an 8-bit weight it is in steps of the old scale."""
    row_exists = (rows < factors.N)[:, None]
    column_exists = (columns < factors.K)[None, :]
    delta = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, factors.rank, 32):
        r = start + tl.arange(0, 32)
        up_pointers = factors.up + rows[:, None] * factors.rank + r[None, :]
        down_pointers = factors.down + r[:, None] * factors.K + columns[None, :]
        up = tl.load(up_pointers, row_exists & (r < factors.rank)[None, :], 0.0)
        down = tl.load(down_pointers, (r < factors.rank)[:, None] & column_exists, 0.0)
        delta = tl.dot(up.to(tl.float32), down.to(tl.float32), delta)
    if scale is not None:
        delta *= (1 / tl.load(scale + rows, rows < factors.N, 1.0))[:, None]
        delta *= (1 / tl.load(gain + columns % C))[None, :]
    return delta + tl.load(weight + rows[:, None] * factors.K + columns[None, :], row_exists & column_exists, 0)


@jit(do_not_specialize=["factors.rank", "factors.N"])
def merge_rows(
    weight: Value,
    scale: Value,
    gain: Value,
    C: Value,
    factors: Factors,
    out: Value,
    out_scale: Value,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program writes BLOCK_N output channels. At 8 bits a first pass finds how far their scales must widen."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    if scale is not None:
        peak = tl.full((BLOCK_N, BLOCK_K), 127.0, tl.float32)
        for k in range(0, factors.K, BLOCK_K):
            steps = _merged(weight, scale, gain, C, factors, rows, k + tl.arange(0, BLOCK_K))
            peak = tl.maximum(peak, tl.abs(steps))
        widening = tl.div_rn(tl.max(peak, 1), 127.0)
        tl.store(out_scale + rows, tl.load(scale + rows, rows < factors.N) * widening, rows < factors.N)
    for k in range(0, factors.K, BLOCK_K):
        columns = k + tl.arange(0, BLOCK_K)
        offsets = rows[:, None] * factors.K + columns[None, :]
        y = _merged(weight, scale, gain, C, factors, rows, columns)
        if scale is not None:
            noise = tl.rand(SEED, offsets.to(tl.int32), n_rounds=7)
            y = tl.minimum(tl.maximum(tl.floor(y * (1 / widening)[:, None] + noise), -128.0), 127.0)
        tl.store(
            out + offsets, y.to(out.dtype.element_ty), (rows < factors.N)[:, None] & (columns < factors.K)[None, :]
        )
