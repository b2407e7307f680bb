"""What a transformer does to its queries and keys: a norm without a bias, and the rotary embedding."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onediff_sd.kernels.jit.language import Value, cdiv, jit, next_power_of_2, tl
from onediff_sd.kernels.jit.launch import dense, empty, launch
from onediff_sd.kernels.jit.op import op
from onediff_sd.kernels.layer_norm import normalized

BLOCK = 1024  # elements
MAX_BLOCKS = 3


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
    block_heads = max(1, BLOCK // block_width)
    blocks = min(MAX_BLOCKS, cdiv(heads, block_heads))
    launch(
        norm_rotary_heads,
        (batch * tokens, cdiv(heads, blocks * block_heads)),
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
        BLOCKS=blocks,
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
    BLOCKS: tl.constexpr,
) -> None:
    """A program takes BLOCKS blocks of one token's heads, which share the loads of the weight and the angles.

    Each pair of neighbouring channels is a complex number.
    """
    row = tl.program_id(0)
    sample = (row // tokens).to(tl.int64)
    token = (row % tokens).to(tl.int64)
    x += sample * sample_stride + token * token_stride
    out += sample * out_stride + token * heads * D
    head = tl.program_id(1) * BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    # Loads of one shape get one layout, and need no shuffles.
    d = tl.broadcast_to(tl.arange(0, BLOCK_D)[None, :], (BLOCK_HEADS, BLOCK_D))
    inputs: Value = ()
    for block in tl.static_range(BLOCKS):
        own = head + block * BLOCK_HEADS
        inputs += (tl.load(x + own * D + d, (own < heads) & (d < D), 0.0),)
    if weight is not None:
        slope = tl.load(weight + d, d < D, 0.0)
    if cos is not None:
        angle = (row % table_rows).to(tl.int64) * PERIOD + d % PERIOD
        cosines = tl.load(cos + angle)
        sines = tl.load(sin + angle)

    for block in tl.static_range(BLOCKS):
        y = inputs[block].to(tl.float32)
        if CENTERED:
            y = tl.where(d < D, y - tl.sum(y, 1)[:, None] / D, 0.0)
        if eps is not None:
            y *= tl.rsqrt(tl.sum(y * y, 1) / D + eps)[:, None]
        if weight is not None:
            y *= slope
        if cos is not None:
            real, imaginary = y.reshape(BLOCK_HEADS, BLOCK_D // 2, 2).split()
            y = y * cosines + tl.join(-imaginary, real).reshape(BLOCK_HEADS, BLOCK_D) * sines
        own = head + block * BLOCK_HEADS
        tl.store(out + own * D + d, y, (own < heads) & (d < D))
