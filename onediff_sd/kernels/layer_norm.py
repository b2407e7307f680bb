"""LayerNorm or RMSNorm, with a gated residual addition before it and the quantizing for an 8-bit layer after it."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from onediff_sd.kernels.int8 import Activation, Int8Weight, Quantized
from onediff_sd.kernels.jit.language import Value, cdiv, jit, loads_started, tl
from onediff_sd.kernels.jit.launch import dense, dense_slices, empty, launch
from onediff_sd.kernels.jit.op import op
from onediff_sd.kernels.jit.prologue import make_way
from onediff_sd.kernels.quantize import KERNEL_WARP_CHANNELS, RowBlocks, block_channels, store_rows, written_for

aten = torch.ops.aten

MAX_CHANNELS = 16384  # a row stays in registers


class SampleRows(NamedTuple):
    """A kernel's argument: a row of channels for each sample. `pointer` may be None."""

    pointer: Value
    sample_stride: Value

    @classmethod
    def of(cls, term: Tensor | None, samples: int) -> SampleRows:
        if term is None:
            return cls(None, None)
        rows = dense_slices(term.expand(samples, 1, -1))
        return cls(rows, rows.stride(0) if samples > 1 else 0)


def normalized(x: Tensor, weight: Tensor | None, eps: float, centered: bool) -> Tensor:
    """In float32. Not centered, it is an RMSNorm."""
    y = (aten.layer_norm if centered else aten.rms_norm)(x.float(), x.shape[-1:], eps=eps)
    return y if weight is None else y * weight


def reference(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    to: Int8Weight | None = None,
    skip: Tensor | None = None,
    gate: Tensor | None = None,
    centered: bool = True,
    plus_one: bool = False,
) -> Activation | tuple[Activation, Tensor]:
    """`weight`, `bias` and `gate` are [channels], or [batch, 1, channels] to modulate each sample.

    With `plus_one`, the slope is `1 + weight`.
    Given `skip`, normalizes `x * gate + skip`, and returns the result and that sum.
    """
    if skip is not None:
        x = x + skip if gate is None else (x.float() * gate + skip).to(x.dtype)
    y = normalized(x, 1 + weight.float() if plus_one and weight is not None else weight, eps, centered)
    result = written_for(y if bias is None else y + bias, to, x.dtype)
    return result if skip is None else (result, x)


@op(reference)
def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    to: Int8Weight | None = None,
    skip: Tensor | None = None,
    gate: Tensor | None = None,
    centered: bool = True,
    plus_one: bool = False,
) -> Activation | tuple[Activation, Tensor]:
    rows = math.prod(x.shape[:-1])
    channels = x.shape[-1]
    layout = RowBlocks.of(channels)
    block_rows = 2 * layout.rows  # which share the loads of the weights
    out = empty(x.shape, to.values.dtype if to else x.dtype, x.device)
    scale = empty((rows,), torch.float32, x.device) if to and not to.static else None
    total = None if skip is None else empty(x.shape, x.dtype, x.device)
    samples = max((term.numel() // channels for term in (weight, bias, gate) if term is not None), default=1)
    launch(
        layer_norm_rows,
        (samples * cdiv(rows // samples, block_rows),),
        warps=layout.warps,
        registers=min(255, 2048 // layout.warps),
        x=dense(x),
        gate=SampleRows.of(gate, samples),
        skip=dense(skip),
        total=total,
        weight=SampleRows.of(weight, samples),
        bias=SampleRows.of(bias, samples),
        eps=float(eps),
        gain=to and to.gain,
        out=out,
        scale=scale,
        sample_rows=rows // samples,
        CENTERED=centered,
        PLUS_ONE=plus_one,
        C=channels,
        BLOCK_ROWS=block_rows,
        BLOCK_C=layout.width,
        BLOCKS=layout.blocks,
    )
    result = Quantized(out, scale, x.dtype) if to else out
    return result if total is None else (result, total)


@jit
def _load_term(term: SampleRows, otherwise: tl.constexpr, sample: Value, channels: Value, C: tl.constexpr) -> Value:
    y = tl.full((), otherwise, tl.float32)
    if term.pointer is not None:
        y = tl.load(term.pointer + sample * term.sample_stride + channels, channels < C, 0.0).to(tl.float32)
    return y


@jit
def _affine(
    weight: SampleRows,
    bias: SampleRows,
    gain: Value,
    sample: Value,
    channels: Value,
    C: tl.constexpr,
    PLUS_ONE: tl.constexpr,
) -> Value:
    slope = _load_term(weight, 1.0, sample, channels, C)
    if PLUS_ONE:
        slope += 1
    offset = _load_term(bias, 0.0, sample, channels, C)
    if gain is not None:
        gains = tl.load(gain + channels, channels < C, 0.0)
        slope *= gains
        offset *= gains
    return slope, offset


@jit
def _twice(term: Value) -> Value:
    """A thread has two rows, which share its terms."""
    if len(term.shape) == 2 and term.shape[0] > 1:
        term = tl.join(term, term).permute(2, 0, 1).reshape(2 * term.shape[0], term.shape[1])
    return term


@jit(do_not_specialize=["sample_rows"])
def layer_norm_rows(
    x: Value,
    gate: SampleRows,
    skip: Value,
    total: Value,
    weight: SampleRows,
    bias: SampleRows,
    eps: Value,
    gain: Value,
    out: Value,
    scale: Value,
    sample_rows: Value,
    CENTERED: tl.constexpr,
    PLUS_ONE: tl.constexpr,
    C: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """A program holds BLOCK_ROWS whole rows of one sample, as BLOCKS blocks of channels.

    All loads come before the first store, which Triton would not move them past.
    """
    if BLOCK_C <= KERNEL_WARP_CHANNELS:  # wider rows feed long GEMMs, which lose by starting early
        make_way(BESIDE=True)
    programs = tl.cdiv(sample_rows, BLOCK_ROWS)
    sample = (tl.program_id(0) // programs).to(tl.int64)
    within = (tl.program_id(0) % programs * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    rows = sample * sample_rows + within
    live = within < sample_rows

    terms: Value = ()
    for block in tl.static_range(BLOCKS):
        # Loaded in the shape of the rows that lie across a warp, the terms need no shuffle.
        across = tl.broadcast_to(block_channels(block, BLOCK_C), (BLOCK_ROWS // 2, BLOCK_C))
        slope, offset = _affine(weight, bias, gain, sample, across, C, PLUS_ONE)
        terms += ((_twice(slope), _twice(offset)),)
    loads_started()

    inputs: Value = ()
    sums = tl.zeros((BLOCK_ROWS, BLOCK_C), tl.float32)
    for block in tl.static_range(BLOCKS):
        channels = block_channels(block, BLOCK_C)
        y = tl.load(x + rows * C + channels, live & (channels < C), 0.0)
        if gate.pointer is not None:
            y *= _load_term(gate, 1.0, sample, channels, C)
        if skip is not None:
            y = (y + tl.load(skip + rows * C + channels, live & (channels < C), 0.0)).to(x.dtype.element_ty)
        inputs += (y.to(tl.float32),)
        sums += y

    mean = tl.sum(sums, 1)[:, None] / C if CENTERED else 0.0
    deviations: Value = ()
    squares = tl.zeros_like(sums)
    for block in tl.static_range(BLOCKS):
        channels = block_channels(block, BLOCK_C)
        if skip is not None:
            tl.store(total + rows * C + channels, inputs[block], live & (channels < C))
        deviations += (tl.where(channels < C, inputs[block] - mean, 0.0),)
        squares += deviations[block] * deviations[block]

    inverse = tl.rsqrt(tl.sum(squares, 1)[:, None] / C + eps)
    results: Value = ()
    for block in tl.static_range(BLOCKS):
        slope, offset = terms[block]
        results += (deviations[block] * inverse * slope + offset,)
    store_rows(results, out, scale, rows, live, C)
