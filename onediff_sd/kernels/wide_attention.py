"""Attention with one very wide head, as in a VAE: two GEMMs and a softmax, a chunk of queries at a time.

FlashAttention's tiles do not fit such a head, and SDPA's other kernels take twice as long.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from onediff_sd.kernels.jit.language import Value, jit, next_power_of_2, tl
from onediff_sd.kernels.jit.launch import empty, launch

MAX_SCORES = 1 << 26  # at a time, at six bytes each


def wide_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """All are [batch, heads, tokens, head size], in 16 bits. Scores and sums are kept in float32."""
    out = torch.empty_like(query, memory_format=torch.contiguous_format)
    keys = key.shape[2]
    chunk = max(1, MAX_SCORES // keys)
    for q, k, v, head in zip(*(x.flatten(0, 1) for x in (query, key, value, out))):
        for rows, result in zip(q.split(chunk), head.split(chunk)):
            scores = float32_product(rows, k.T)
            weights = empty(scores.shape, v.dtype, v.device)
            totals = empty((len(rows), 1), torch.float32, v.device)
            launch(
                exponentiate_rows,
                (len(rows),),
                warps=8,
                scores=scores,
                weights=weights,
                totals=totals,
                keys=keys,
                scale=scale * math.log2(math.e),
                BLOCK=min(8192, max(1024, next_power_of_2(keys))),
            )
            torch.div(float32_product(weights, v), totals, out=result)
    return out


def float32_product(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda else a.float() @ b.float()


@jit
def exponentiate_rows(
    scores: Value, weights: Value, totals: Value, keys: Value, scale: Value, BLOCK: tl.constexpr
) -> None:
    """One row's softmax, but for the division by its total: that would leave float16 few bits of each weight."""
    start = tl.program_id(0).to(tl.int64) * keys
    peak = tl.full((BLOCK,), float("-inf"), tl.float32)
    for first in range(0, keys, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        block = tl.load(scores + start + columns, columns < keys) * scale
        peak = tl.where(columns < keys, tl.maximum(peak, block), peak)
    highest = tl.max(peak)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, keys, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        block = tl.exp2(tl.load(scores + start + columns, columns < keys) * scale - highest)
        total += tl.where(columns < keys, block, 0.0)
        tl.store(weights + start + columns, block, columns < keys)
    tl.store(totals + tl.program_id(0), tl.sum(total))
