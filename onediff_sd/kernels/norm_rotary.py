"""What a transformer does to its queries and keys: a norm without a bias, and the rotary embedding."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onediff_sd.kernels.jit.language import Value, cdiv, jit, next_power_of_2, tl
from onediff_sd.kernels.jit.launch import dense, empty, launch
from onediff_sd.kernels.jit.op import op
from onediff_sd.kernels.layer_norm import normalized

BLOCK = 4096  # elements


def reference(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    centered: bool = False,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
) -> Tensor:
    """`x` is [batch, tokens, heads, width] or [batch, tokens, channels]. Given `eps`, its last axis is normalized.

    `cos` and `sin` are [batch or 1, tokens, 1, period], and repeat along each token's channels.
    """
    y = x.float() if eps is None else normalized(x, weight, eps, centered)
    if cos is not None and sin is not None:
        y = y.flatten(2).unflatten(2, (-1, cos.shape[3]))
        y = y * cos + torch.stack([-y[..., 1::2], y[..., ::2]], -1).flatten(3) * sin
    return y.reshape(x.shape).to(x.dtype)


@op(reference)
def norm_rotary(x: Tensor, **steps: Any) -> Tensor:
    out = empty(x.shape, x.dtype, x.device)
    write(x if x.ndim == 4 else x.unsqueeze(2), out, **steps)
    return out


def write(
    x: Tensor,
    out: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    centered: bool = False,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
) -> None:
    """Each sample of `out` is contiguous."""
    batch, tokens, heads, width = x.shape
    x = x if x.stride()[2:] == (width, 1) else dense(x)
    samples, _, _, period = x.shape if cos is None else cos.shape
    cos, sin = (None if table is None else dense(table.expand(samples, tokens, 1, period)) for table in (cos, sin))
    block_width = next_power_of_2(width)
    block_heads = min(next_power_of_2(heads), max(1, BLOCK // block_width))
    launch(
        norm_rotary_heads,
        (batch * tokens, cdiv(heads, block_heads)),
        warps=max(4, block_width // 512),
        x=x,
        sample_stride=x.stride(0),
        token_stride=x.stride(1),
        weight=dense(weight),
        eps=None if eps is None else float(eps),
        cos=cos,
        sin=sin,
        table_rows=samples * tokens,
        out=out,
        out_stride=out.stride(0),
        tokens=tokens,
        heads=heads,
        CENTERED=centered,
        PERIOD=period,
        D=width,
        BLOCK_D=block_width,
        BLOCK_HEADS=block_heads,
    )


@jit(do_not_specialize=["tokens", "heads", "table_rows"])
def norm_rotary_heads(
    x: Value,
    sample_stride: Value,
    token_stride: Value,
    weight: Value,
    eps: Value,
    cos: Value,
    sin: Value,
    table_rows: Value,
    out: Value,
    out_stride: Value,
    tokens: Value,
    heads: Value,
    CENTERED: tl.constexpr,
    PERIOD: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """A program takes BLOCK_HEADS heads of one token. Each pair of neighbouring channels is a complex number."""
    row = tl.program_id(0)
    sample = (row // tokens).to(tl.int64)
    token = (row % tokens).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    d = tl.arange(0, BLOCK_D)[None, :]
    offsets = head[:, None] * D + d
    live = (head < heads)[:, None] & (d < D)
    y = tl.load(x + sample * sample_stride + token * token_stride + offsets, live, 0.0).to(tl.float32)
    d = tl.broadcast_to(d, offsets.shape)  # loads of one shape get one layout, and need no shuffles
    if CENTERED:
        y = tl.where(d < D, y - tl.sum(y, 1)[:, None] / D, 0.0)
    if eps is not None:
        y *= tl.rsqrt(tl.sum(y * y, 1) / D + eps)[:, None]
    if weight is not None:
        y *= tl.load(weight + d, d < D, 0.0)
    if cos is not None:
        real, imaginary = y.reshape(BLOCK_HEADS, BLOCK_D // 2, 2).split()
        turned = tl.join(-imaginary, real).reshape(BLOCK_HEADS, BLOCK_D)
        angle = (row % table_rows).to(tl.int64) * PERIOD + d % PERIOD
        y = y * tl.load(cos + angle) + turned * tl.load(sin + angle)
    tl.store(out + sample * out_stride + token * heads * D + offsets, y, live)
