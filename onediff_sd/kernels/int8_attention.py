"""Attention that multiplies its queries and keys in int8. Its softmax and its values stay as they are.

Each query is quantized as the kernel loads it, and the keys before, by `quantize_keys`. Hopper then takes
`flash_attention`, and other GPUs the plain FlashAttention here.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from onediff_sd.kernels import attention, quantize_keys
from onediff_sd.kernels.attention import Heads, load_head, packed, store_head
from onediff_sd.kernels.int8 import MIN_SCALE, rounded, rounded_rows
from onediff_sd.kernels.jit.gpu import gpu_of, has_gluon, has_kernels
from onediff_sd.kernels.jit.language import Value, cdiv, jit, tl
from onediff_sd.kernels.jit.launch import empty, launch
from onediff_sd.kernels.jit.op import op

HEAD_SIZE = 128  # with narrower heads the time goes to the exponentials, and int8 gains nothing
# Ampere, Ada and GeForce Blackwell. On the others, SDPA uses instructions that the plain kernel cannot keep up with.
PLAIN_CAPABILITIES = (80, 86, 87, 89, 120, 121)
FEW_KEYS = attention.MAX_KEYS  # up to here, 16 bits are faster
BLOCK_QUERIES = 128


def reference(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    """All are [batch, heads, tokens, HEAD_SIZE]."""
    if not _is_rounded(query, key, value):
        return attention.reference(query, key, value, scale)
    int8 = quantize_keys.reference(key, query)
    keys = int8.values * int8.scale.repeat_interleave(quantize_keys.BLOCK_KEYS, 2)[..., None]
    gained = query * int8.query_gain
    step = (gained.abs().amax(3, keepdim=True) / 127).clamp_min(MIN_SCALE)
    queries = rounded(gained / step, torch.int8) * step
    return attention.reference(queries, keys[:, :, : key.shape[2]], value.float(), scale).to(value.dtype)


def _is_rounded(query: Tensor, key: Tensor, value: Tensor) -> bool:
    alike = key.shape == value.shape and key.shape[:2] == query.shape[:2]
    return alike and query.numel() > 0 and key.shape[2] > FEW_KEYS


def can_round(dtype: torch.dtype, head_size: int) -> bool:
    """On some GPU. The quality gate goes by this, since a calibration serves them all."""
    return dtype == torch.bfloat16 and head_size == HEAD_SIZE


def suits(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """A CPU gains nothing, but rounds as a GPU does, as in any 8-bit layer."""
    if not can_round(dtype, head_size):
        return False
    if device.type != "cuda":
        return True
    return has_kernels(device) and (has_gluon(gpu_of(device)) or gpu_of(device).capability in PLAIN_CAPABILITIES)


@op(reference)
def int8_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    batch, heads, queries, head_size = query.shape
    if not _is_rounded(query, key, value):
        return attention.attention(query, key, value, scale)
    query = packed(query)
    value = packed(value)
    keys = quantize_keys.quantize_keys(key, query)
    if value.dtype == torch.bfloat16 and has_gluon(gpu_of(value.device)):
        return attention.by_flash(query, keys, value, scale, value.dtype)
    out = empty((batch, queries, heads, head_size), value.dtype, value.device).transpose(1, 2)
    launch(
        attention_int8,
        (cdiv(queries, BLOCK_QUERIES), heads, batch),
        warps=8,
        stages=3,
        query=Heads.of(query),
        keys=keys.values,
        key_scale=keys.scale,
        query_gain=keys.query_gain,
        value=Heads.of(value),
        out=Heads.of(out),
        scale=(head_size**-0.5 if scale is None else scale) * math.log2(math.e),
        D=head_size,
        BLOCK_M=BLOCK_QUERIES,
        BLOCK_N=quantize_keys.BLOCK_KEYS,
    )
    return out


class Softmax(NamedTuple):
    """Inside the kernel: what the keys so far have come to. The last two are relative to the first."""

    peak: Value
    total: Value
    acc: Value


@jit
def _scores(q: Value, scale: Value, keys: Value, key_scale: Value, block: Value, BLOCK_N: tl.constexpr) -> Value:
    D: tl.constexpr = q.shape[1]
    k = tl.load(keys + (block * BLOCK_N + tl.arange(0, BLOCK_N))[:, None] * D + tl.arange(0, D)[None, :])
    return tl.dot(q, k.T, out_dtype=tl.int32).to(tl.float32) * (scale * tl.load(key_scale + block))


@jit
def _added(so_far: Softmax, scores: Value, v: Value) -> Softmax:
    peak = tl.maximum(so_far.peak, tl.max(scores, 1))
    fade = tl.exp2(so_far.peak - peak)
    weights = tl.exp2(scores - peak[:, None])
    acc = tl.dot(weights.to(v.dtype), v, so_far.acc * fade[:, None])
    return Softmax(peak, so_far.total * fade + tl.sum(weights, 1), acc)


@jit(do_not_specialize=["query.tokens", "value.tokens", "out.tokens"])
def attention_int8(
    query: Heads,
    keys: Value,
    key_scale: Value,
    query_gain: Value,
    value: Heads,
    out: Heads,
    scale: Value,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The grid is the blocks of queries, the heads and the samples. `scale` is for powers of two."""
    head = tl.program_id(1)
    sample = tl.program_id(2).to(tl.int64)
    queries = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    own_head = sample * tl.num_programs(1) + head
    gain = tl.load(query_gain + own_head * D + tl.arange(0, D))
    q, step = rounded_rows(load_head(query, sample, head, queries, D, D) * gain[None, :])
    row_scale = step * scale
    last = tl.cdiv(value.tokens, BLOCK_N) - 1
    first_block = own_head * (last + 1)
    keys += first_block * BLOCK_N * D
    key_scale += first_block

    rows = tl.arange(0, BLOCK_N)
    values = value.pointer + sample * value.sample_stride + head * D
    offsets = rows[:, None] * value.token_stride + tl.arange(0, D)[None, :]
    zeros = tl.zeros((BLOCK_M,), tl.float32)
    softmax = Softmax(zeros - 1e38, zeros, tl.zeros((BLOCK_M, D), tl.float32))
    for block in range(last):  # only the last needs masks
        v = tl.load(values + tl.cast(block, tl.int64) * BLOCK_N * value.token_stride + offsets)
        softmax = _added(softmax, _scores(q, row_scale, keys, key_scale, block, BLOCK_N), v)
    ragged = last * BLOCK_N + rows
    scores = _scores(q, row_scale, keys, key_scale, last, BLOCK_N)
    scores = tl.where((ragged < value.tokens)[None, :], scores, float("-inf"))
    softmax = _added(softmax, scores, load_head(value, sample, head, ragged, D, D))
    store_head(softmax.acc * (1 / softmax.total)[:, None], out, sample, head, queries, D)
