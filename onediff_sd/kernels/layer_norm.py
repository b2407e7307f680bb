"""LayerNorm or RMSNorm, with a gated residual addition before it and the rounding for an 8-bit layer after it."""

import math
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from onediff_sd.kernels.int8 import TINY, Int8Weight, Quantized, rounded_for
from onediff_sd.kernels.jit.launch import Value, dense, empty, launch, op
from onediff_sd.kernels.quantize import written_for

MAX_CHANNELS = 16384  # a row stays in registers


def normalized(x: Tensor, weight: Tensor | None, eps: float, centered: bool) -> Tensor:
    """In float32. Not centered, it is an RMSNorm."""
    y = (F.layer_norm if centered else F.rms_norm)(x.float(), x.shape[-1:], eps=eps)
    return y if weight is None else y * weight


def reference(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, to: Int8Weight | None = None,
    skip: Tensor | None = None, gate: Tensor | None = None, centered: bool = True,
) -> Any:  # fmt: skip
    """`weight`, `bias` and `gate` are [channels], or [batch, 1, channels] to modulate each sample.

    Given `skip`, normalizes `x * gate + skip`, and returns the result and that sum.
    """
    if skip is not None:
        x = x + skip if gate is None else (x.float() * gate + skip).to(x.dtype)
    y = normalized(x, weight, eps, centered)
    result = written_for(y if bias is None else y + bias, to, x.dtype)
    return result if skip is None else (result, x)


@op(reference)
def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, to: Int8Weight | None = None,
    skip: Tensor | None = None, gate: Tensor | None = None, centered: bool = True,
) -> Any:  # fmt: skip
    rows, channels = math.prod(x.shape[:-1]), x.shape[-1]
    # Two blocks cover a row, since SD's widths are a power of two and a quarter of it: 1280 = 1024 + 256.
    head = triton.next_power_of_2(channels + 1) // 2 if channels & (channels - 1) else max(1, channels // 2)
    tail = triton.next_power_of_2(max(1, channels - head))
    block_rows = max(1, 2048 // head)
    out = empty(x.shape, to.values.dtype if to else x.dtype, x.device)
    scale = empty((rows,), torch.float32, x.device) if to and not to.static else None
    total = None if skip is None else empty(x.shape, x.dtype, x.device)
    samples = max((row.numel() // channels for row in (weight, bias, gate) if row is not None), default=1)
    weight, bias, gate = (None if row is None else dense(row.expand(samples, 1, -1)) for row in (weight, bias, gate))
    launch(
        layer_norm_rows, (samples * triton.cdiv(rows // samples, block_rows),), warps=min(8, max(2, head // 512)),
        x=dense(x), skip=dense(skip), gate=gate, total=total, weight=weight, bias=bias, gain=to and to.gain,
        scale=scale, out=out, rows=rows // samples, eps=float(eps), CENTERED=centered, C=channels, BR=block_rows,
        HEAD=head, TAIL=tail,
    )  # fmt: skip
    result = Quantized(out, scale, x.dtype) if to else out
    return result if skip is None else (result, total)


@triton.jit
def _term(term: Value, otherwise: tl.constexpr, sample: Value, c: Value, C: tl.constexpr) -> Value:
    y = tl.full((), otherwise, tl.float32)
    if term is not None:
        y = tl.load(term + sample * C + c, c < C, 0.0).to(tl.float32)
    return y


@triton.jit
def _affine(weight: Value, bias: Value, gain: Value, sample: Value, c: Value, C: tl.constexpr) -> Value:
    slope, offset = _term(weight, 1.0, sample, c, C), _term(bias, 0.0, sample, c, C)
    if gain is not None:
        gains = tl.load(gain + c, c < C, 0.0)
        slope, offset = slope * gains, offset * gains
    return slope, offset


@triton.jit(do_not_specialize=["rows"])
def layer_norm_rows(
    x: Value, skip: Value, gate: Value, total: Value, weight: Value, bias: Value, gain: Value, scale: Value, out: Value,
    rows: Value, eps: Value,
    CENTERED: tl.constexpr, C: tl.constexpr, BR: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr,
) -> None:  # fmt: skip
    """Each sample has `rows`, and its own weight, bias and gate."""
    sample, block = tl.program_id(0) // tl.cdiv(rows, BR), tl.program_id(0) % tl.cdiv(rows, BR)
    within = (block * BR + tl.arange(0, BR))[:, None]
    row, live = sample.to(tl.int64) * rows + within, within < rows
    head, tail = tl.arange(0, HEAD)[None, :], HEAD + tl.arange(0, TAIL)[None, :]
    a, b = tl.load(x + row * C + head, live, 0.0), tl.load(x + row * C + tail, live & (tail < C), 0.0)
    if gate is not None:
        a, b = a * _term(gate, 1.0, sample, head, C), b * _term(gate, 1.0, sample, tail, C)
    if skip is not None:
        a = (a + tl.load(skip + row * C + head, live, 0.0)).to(x.dtype.element_ty)
        b = (b + tl.load(skip + row * C + tail, live & (tail < C), 0.0)).to(x.dtype.element_ty)
    slope_a, offset_a = _affine(weight, bias, gain, sample, head, C)
    slope_b, offset_b = _affine(weight, bias, gain, sample, tail, C)
    if skip is not None:
        tl.store(total + row * C + head, a, live)
        tl.store(total + row * C + tail, b, live & (tail < C))
    a, b = a.to(tl.float32), b.to(tl.float32)
    if CENTERED:
        mean = (tl.sum(a, 1) + tl.sum(b, 1))[:, None] / C
        a, b = a - mean, tl.where(tail < C, b - mean, 0.0)
    inverse = tl.rsqrt((tl.sum(a * a, 1) + tl.sum(b * b, 1))[:, None] / C + eps)
    a, b = a * inverse * slope_a + offset_a, b * inverse * slope_b + offset_b
    if scale is not None:
        step = tl.maximum(tl.maximum(tl.max(tl.abs(a), 1), tl.max(tl.abs(b), 1)) / 127, TINY)[:, None]
        tl.store(scale + row, step, live)
        a, b = a * (1 / step), b * (1 / step)
    a, b = rounded_for(out, a), rounded_for(out, b)
    # Eight to a thread, as they were loaded: sixteen bytes of int8 would take a shuffle.
    tl.store(tl.max_contiguous(out + row * C + head, (1, 8)), a, live)
    tl.store(tl.max_contiguous(out + row * C + tail, (1, 8)), b, live & (tail < C))
