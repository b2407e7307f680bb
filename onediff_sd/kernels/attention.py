"""Attention to a few keys, such as a prompt's 77 tokens, where SDPA's kernels are mostly overhead."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from onediff_sd.kernels.jit.launch import Value, empty, launch, op

MAX_KEYS, MAX_WIDTH = 256, 128
BM = 64


def reference(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    """All are [batch, heads, tokens, width]."""
    return F.scaled_dot_product_attention(query, key, value, scale=scale)


@op(reference)
def attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    batch, heads, queries, width = query.shape
    fits = 0 < key.shape[2] <= MAX_KEYS and width <= MAX_WIDTH and query.element_size() == 2
    packed = all(x.stride(3) == 1 and x.stride(1) == width for x in (query, key, value))
    if not (fits and packed and key.shape == value.shape == (batch, heads, key.shape[2], width)):
        return reference(query, key, value, scale)
    out = empty((batch, queries, heads, width), query.dtype, query.device)
    launch(
        attention_few_keys, (batch * triton.cdiv(queries, BM) * heads,), q=query, k=key, v=value, out=out,
        q_sample=query.stride(0), q_token=query.stride(2), k_sample=key.stride(0), k_token=key.stride(2),
        v_sample=value.stride(0), v_token=value.stride(2), heads=heads, queries=queries, keys=key.shape[2],
        scale=(width**-0.5 if scale is None else scale) * 1.4426950408889634,
        D=width, BD=max(16, triton.next_power_of_2(width)), BM=BM, ONCE=key.shape[2] <= 80,
    )  # fmt: skip
    return out.transpose(1, 2)


@triton.jit
def _load(x: Value, stride: Value, token: Value, tokens: Value, D: tl.constexpr, BD: tl.constexpr) -> Value:
    d = tl.arange(0, BD)[None, :]
    return tl.load(x + token.to(tl.int64)[:, None] * stride + d, (token < tokens)[:, None] & (d < D), 0.0)


@triton.jit(do_not_specialize=["heads", "queries", "keys"])
def attention_few_keys(
    q: Value, k: Value, v: Value, out: Value, q_sample: Value, q_token: Value,
    k_sample: Value, k_token: Value, v_sample: Value, v_token: Value,
    heads: Value, queries: Value, keys: Value, scale: Value,
    D: tl.constexpr, BD: tl.constexpr, BM: tl.constexpr, ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """Takes 64 + 16 keys a step, so one step covers a prompt. `scale` is for powers of two."""
    head, tile, tiles = tl.program_id(0) % heads, tl.program_id(0) // heads, tl.cdiv(queries, BM)
    sample, row = (tile // tiles).to(tl.int64), tile % tiles * BM + tl.arange(0, BM)
    k, v = k + sample * k_sample + head * D, v + sample * v_sample + head * D
    x = _load(q + sample * q_sample + head * D, q_token, row, queries, D, BD)
    d = tl.arange(0, BD)[None, :]
    top, total, acc = tl.full((BM,), -1e38, tl.float32), tl.zeros((BM,), tl.float32), tl.zeros((BM, BD), tl.float32)
    for start in range(0, 1 if ONCE else keys, 80):
        a, b = start + tl.arange(0, 64), start + 64 + tl.arange(0, 16)
        keys_a, keys_b = _load(k, k_token, a, keys, D, BD), _load(k, k_token, b, keys, D, BD)
        values_a, values_b = _load(v, v_token, a, keys, D, BD), _load(v, v_token, b, keys, D, BD)
        score_a = tl.where((a < keys)[None, :], tl.dot(x, keys_a.T) * scale, float("-inf"))
        score_b = tl.where((b < keys)[None, :], tl.dot(x, keys_b.T) * scale, float("-inf"))
        higher = tl.maximum(top, tl.maximum(tl.max(score_a, 1), tl.max(score_b, 1)))
        weight_a, weight_b = tl.exp2(score_a - higher[:, None]), tl.exp2(score_b - higher[:, None])
        if not ONCE:
            fade = tl.exp2(top - higher)
            top, total, acc = higher, total * fade, acc * fade[:, None]
        total += tl.sum(weight_a, 1) + tl.sum(weight_b, 1)
        acc = tl.dot(weight_b.to(x.dtype), values_b, tl.dot(weight_a.to(x.dtype), values_a, acc))
    acc *= (1 / total)[:, None]
    at = ((sample * queries + row) * heads + head)[:, None] * D + d
    tl.store(out + at, acc, (row < queries)[:, None] & (d < D))
