"""LayerNorm over the channels, with a residual addition before it and the rounding for an 8-bit layer after it."""

import math
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from onediff_sd.ops.int8 import TINY, Int8Weight, Quantized, rounded_for
from onediff_sd.ops.launch import Value, dense, empty, launch, op
from onediff_sd.ops.quantize import written_for

MAX_CHANNELS = 16384  # a row stays in registers


def reference(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, to: Int8Weight | None = None, skip: Tensor | None = None
) -> Any:
    """`weight` and `bias` are [channels], or [batch, 1, channels] to modulate each sample.

    Given `skip`, normalizes `x + skip`, and returns the result and that sum.
    """
    x = x if skip is None else x + skip
    result = written_for(F.layer_norm(x.float(), x.shape[-1:], eps=eps) * weight + bias, to, x.dtype)
    return result if skip is None else (result, x)


@op(reference)
def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, to: Int8Weight | None = None, skip: Tensor | None = None
) -> Any:
    rows, channels = math.prod(x.shape[:-1]), x.shape[-1]
    # Two blocks cover a row, since SD's widths are a power of two and a quarter of it: 1280 = 1024 + 256.
    head = triton.next_power_of_2(channels + 1) // 2 if channels & (channels - 1) else max(1, channels // 2)
    tail = triton.next_power_of_2(max(1, channels - head))
    block_rows = max(1, 2048 // head)
    out = empty(x.shape, to.values.dtype if to else x.dtype, x.device)
    scale = empty((rows,), torch.float32, x.device) if to and not to.static else None
    total = None if skip is None else empty(x.shape, x.dtype, x.device)
    samples = weight.numel() // channels
    launch(
        layer_norm_rows, (samples * triton.cdiv(rows // samples, block_rows),), warps=min(8, max(2, head // 512)),
        x=dense(x), skip=dense(skip), total=total, weight=dense(weight), bias=dense(bias), gain=to and to.gain,
        scale=scale, out=out, rows=rows // samples, eps=float(eps), C=channels, BR=block_rows, HEAD=head, TAIL=tail,
    )  # fmt: skip
    result = Quantized(out, scale, x.dtype) if to else out
    return result if skip is None else (result, total)


@triton.jit
def _affine(weight: Value, bias: Value, gain: Value, c: Value, C: tl.constexpr) -> Value:
    slope, offset = tl.load(weight + c, c < C, 0.0).to(tl.float32), tl.load(bias + c, c < C, 0.0).to(tl.float32)
    if gain is not None:
        gains = tl.load(gain + c, c < C, 0.0)
        slope, offset = slope * gains, offset * gains
    return slope, offset


@triton.jit(do_not_specialize=["rows"])
def layer_norm_rows(
    x: Value, skip: Value, total: Value, weight: Value, bias: Value, gain: Value, scale: Value, out: Value,
    rows: Value, eps: Value, C: tl.constexpr, BR: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr,
) -> None:  # fmt: skip
    """Each sample has `rows`, and a weight and a bias."""
    sample, block = tl.program_id(0) // tl.cdiv(rows, BR), tl.program_id(0) % tl.cdiv(rows, BR)
    within = (block * BR + tl.arange(0, BR))[:, None]
    row, live, weight, bias = sample.to(tl.int64) * rows + within, within < rows, weight + sample * C, bias + sample * C
    head, tail = tl.arange(0, HEAD)[None, :], HEAD + tl.arange(0, TAIL)[None, :]
    a, b = tl.load(x + row * C + head, live, 0.0), tl.load(x + row * C + tail, live & (tail < C), 0.0)
    if skip is not None:
        a += tl.load(skip + row * C + head, live, 0.0)
        b += tl.load(skip + row * C + tail, live & (tail < C), 0.0)
    slope_a, offset_a = _affine(weight, bias, gain, head, C)
    slope_b, offset_b = _affine(weight, bias, gain, tail, C)
    if skip is not None:
        tl.store(total + row * C + head, a, live)
        tl.store(total + row * C + tail, b, live & (tail < C))
    a, b = a.to(tl.float32), b.to(tl.float32)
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
