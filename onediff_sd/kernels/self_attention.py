"""Self-attention together with its 8-bit QKV projection, which can then write the type that attention is fastest in."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from onediff_sd.kernels import attention, linear
from onediff_sd.kernels.int8 import Int8Weight, Quantized, values_of
from onediff_sd.kernels.jit.op import op

PRESCALED_HEAD = 64  # a wider one spends less of its time on the softmax, and gains too little for a second loop


def reference(x: Quantized, weight: Int8Weight, bias: Tensor | None, heads: int, scale: float | None) -> Tensor:
    """`x` is [batch, tokens, channels], and `weight` stacks Q, K and V. Returns [batch, heads, tokens, head size]."""
    return attention.reference(*_split(values_of(linear.reference(x, weight, bias)), heads), scale)


@op(reference)
def self_attention(x: Quantized, weight: Int8Weight, bias: Tensor | None, heads: int, scale: float | None) -> Tensor:
    batch, tokens, _ = x.shape
    queries = (batch, heads, tokens, len(weight.values) // (3 * heads))
    if x.dtype.itemsize == 2 and attention.suits_flash(x.device, queries, tokens):
        # Each rounding to bfloat16 adds a tenth of the error that the 8-bit projection has in any case.
        projected = linear.linear(replace(x, dtype=torch.bfloat16), weight, bias)
        return attention.by_flash(
            *_split(values_of(projected), heads), scale, x.dtype, prescale=queries[3] <= PRESCALED_HEAD
        )
    return attention.attention(*_split(values_of(linear.linear(x, weight, bias)), heads), scale)


def _split(projected: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = projected.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return query, key, value
