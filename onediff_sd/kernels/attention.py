"""Attention to a few keys, such as a prompt's 77 tokens, where SDPA's kernels are mostly overhead.

A very wide head goes to `wide_attention`, many keys in bfloat16 to `flash_attention`, and all else to SDPA.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from onediff_sd.kernels.jit.gpu import gpu_of, has_gluon
from onediff_sd.kernels.jit.language import Value, cdiv, from_here, jit, next_power_of_2, tl
from onediff_sd.kernels.jit.launch import empty, launch, tma_strides
from onediff_sd.kernels.jit.op import op
from onediff_sd.kernels.wide_attention import wide_attention

aten = torch.ops.aten

if TYPE_CHECKING:
    from onediff_sd.kernels.quantize_keys import Int8Keys

MAX_KEYS = 256
MAX_HEAD_SIZE = 128
FLASH_HEAD_SIZES = range(40, 129, 8)
FLASH_WIDE_HEAD = 160
FLASH_QUERIES = 60  # for each SM; with fewer, most would idle
BLOCK_QUERIES = 64
STEP_KEYS = 80
WIDE_HEAD = 384
MIN_WIDE_SCORES = 1 << 22  # for one head; fewer do not repay its launches


def reference(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    """All are [batch, heads, tokens, head size]."""
    return aten.scaled_dot_product_attention(query, key, value, scale=scale)


class Heads(NamedTuple):
    """A kernel's argument: a tensor in which each token's heads lie side by side."""

    pointer: Value
    sample_stride: Value
    token_stride: Value
    tokens: Value

    @classmethod
    def of(cls, x: Tensor) -> Heads:
        return cls(x, x.stride(0), x.stride(2), x.shape[2])


def is_packed(x: Tensor) -> bool:
    """Whether it can be given as `Heads`."""
    return x.stride(3) == 1 and x.stride(1) == x.shape[3]


def packed(x: Tensor) -> Tensor:
    """`x`, or a copy that every kernel can read."""
    if is_packed(x) and _is_aligned(x):
        return x
    return x.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)


@op(reference)
def attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    batch, heads, queries, head_size = query.shape
    keys = key.shape[2]
    factor = head_size**-0.5 if scale is None else scale
    alike = query.element_size() == 2 and keys > 0 and key.shape == value.shape == (batch, heads, keys, head_size)
    if alike and head_size >= WIDE_HEAD and queries * keys >= MIN_WIDE_SCORES:
        return wide_attention(query, key, value, factor)
    flash = alike and query.dtype == torch.bfloat16 and suits_flash(query.device, query.shape, keys)
    if flash and all(map(_is_aligned, (query, key, value))):
        return by_flash(query, key, value, scale, query.dtype)
    wide = head_size > MAX_HEAD_SIZE
    block = BLOCK_QUERIES // 2 if wide else BLOCK_QUERIES
    programs = batch * cdiv(queries, block) * heads
    if wide:  # it wastes registers, and so beats SDPA only in one step and one wave
        fits = keys <= STEP_KEYS and head_size <= 2 * MAX_HEAD_SIZE and programs <= gpu_of(query.device).sms
    else:
        fits = keys <= MAX_KEYS
    if not (alike and fits and all(map(is_packed, (query, key, value)))):
        return reference(query, key, value, scale)
    out = empty((batch, queries, heads, head_size), query.dtype, query.device).transpose(1, 2)
    launch(
        attention_few_keys,
        (programs,),
        warps=8 if wide else 4,
        query=Heads.of(query),
        key=Heads.of(key),
        value=Heads.of(value),
        out=Heads.of(out),
        heads=heads,
        scale=factor * math.log2(math.e),
        D=head_size,
        BLOCK_D=max(16, next_power_of_2(head_size)),
        BLOCK_M=block,
        ONE_STEP=keys <= STEP_KEYS,
    )
    return out


def suits_flash(device: torch.device, shape: Sequence[int], keys: int) -> bool:
    """`shape` is that of the queries."""
    gpu = gpu_of(device)
    batch, heads, queries, head_size = shape
    if head_size == FLASH_WIDE_HEAD:  # an SM has room for one block of its queries, so it wins only in one wave
        fits = keys > STEP_KEYS and batch * heads * cdiv(queries, BLOCK_QUERIES) <= gpu.sms
    else:
        enough = keys > MAX_KEYS and batch * heads * queries > FLASH_QUERIES * gpu.sms
        fits = enough and head_size in FLASH_HEAD_SIZES
    return fits and has_gluon(gpu)


def by_flash(
    query: Tensor,
    key: Tensor | Int8Keys,
    value: Tensor,
    scale: float | None,
    dtype: torch.dtype,
    prescale: bool = False,
) -> Tensor:
    """The tensors are bfloat16, and the result is `dtype`. `prescale` is faster, but rounds the queries once more."""
    from onediff_sd.kernels.flash_attention import launch_flash  # only this needs Gluon

    batch, heads, queries, head_size = query.shape
    out = empty((batch, queries, heads, head_size), dtype, query.device).transpose(1, 2)
    launch_flash(query, key, value, out, head_size**-0.5 if scale is None else scale, prescale)
    return out


def _is_aligned(x: Tensor) -> bool:
    """For TMA."""
    return (
        x.stride(3) == 1 and x.data_ptr() % 16 == 0 and all(stride % 8 == 0 < stride for stride in tma_strides(x)[:3])
    )


@jit
def load_head(x: Heads, sample: Value, head: Value, tokens: Value, D: tl.constexpr, BLOCK_D: tl.constexpr) -> Value:
    d = tl.arange(0, BLOCK_D)[None, :]
    start = x.pointer + sample * x.sample_stride + head * D
    return tl.load(
        start + tokens.to(tl.int64)[:, None] * x.token_stride + d, (tokens < x.tokens)[:, None] & (d < D), 0.0
    )


@jit
def locate(heads: Value, queries: Value, BLOCK_M: tl.constexpr) -> Value:
    """This program's sample, head and first query. Neighbours share their queries' rows."""
    tile = tl.program_id(0) // heads
    tiles = tl.cdiv(queries, BLOCK_M)
    return (tile // tiles).to(tl.int64), tl.program_id(0) % heads, tile % tiles * BLOCK_M


class Step(NamedTuple):
    """Inside a kernel: 64 keys and 16 extra ones, so that one step covers a prompt, and their values."""

    k: Value
    extra_k: Value
    v: Value
    extra_v: Value
    length: Value  # of the keys from the first of these on


@jit
def load_step(
    key: Heads, value: Heads, sample: Value, head: Value, start: Value, D: tl.constexpr, BLOCK_D: tl.constexpr
) -> Step:
    tokens = start + tl.arange(0, 64)
    extra_tokens = start + 64 + tl.arange(0, 16)
    return Step(
        load_head(key, sample, head, tokens, D, BLOCK_D),
        load_head(key, sample, head, extra_tokens, D, BLOCK_D),
        load_head(value, sample, head, tokens, D, BLOCK_D),
        load_head(value, sample, head, extra_tokens, D, BLOCK_D),
        key.tokens - start,
    )


@jit
def attend(q: Value, step: Step, scale: Value, peak: Value) -> Value:
    """One step of FlashAttention. `scale` is for powers of two, and `peak` is the highest score so far.

    Returns the weighted values, the weights' sum, and the new peak, which both are relative to.
    """
    scores = tl.dot(q, from_here(step.k).T) * scale
    extra_scores = tl.dot(q, from_here(step.extra_k).T) * scale
    scores = tl.where((tl.arange(0, 64) < step.length)[None, :], scores, float("-inf"))
    extra_scores = tl.where((tl.arange(64, 80) < step.length)[None, :], extra_scores, float("-inf"))
    peak = tl.maximum(peak, tl.maximum(tl.max(scores, 1), tl.max(extra_scores, 1)))
    p = tl.exp2(scores - peak[:, None])
    extra_p = tl.exp2(extra_scores - peak[:, None])
    weighted = tl.dot(p.to(q.dtype), from_here(step.v))
    weighted = tl.dot(extra_p.to(q.dtype), from_here(step.extra_v), weighted)
    return weighted, tl.sum(p, 1) + tl.sum(extra_p, 1), peak


@jit
def store_head(y: Value, out: Heads, sample: Value, head: Value, tokens: Value, D: tl.constexpr) -> None:
    d = tl.arange(0, y.shape[1])[None, :]
    start = out.pointer + sample * out.sample_stride + head * D
    tl.store(start + tokens.to(tl.int64)[:, None] * out.token_stride + d, y, (tokens < out.tokens)[:, None] & (d < D))


@jit(do_not_specialize=["heads", "query.tokens", "key.tokens", "value.tokens", "out.tokens"])
def attention_few_keys(
    query: Heads,
    key: Heads,
    value: Heads,
    out: Heads,
    heads: Value,
    scale: Value,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    ONE_STEP: tl.constexpr,
) -> None:
    """A program takes BLOCK_M queries of one head."""
    sample, head, first = locate(heads, query.tokens, BLOCK_M)
    tokens = first + tl.arange(0, BLOCK_M)
    step = load_step(key, value, sample, head, 0, D, BLOCK_D)
    q = load_head(query, sample, head, tokens, D, BLOCK_D)
    acc, total, peak = attend(q, step, scale, -1e38)
    if not ONE_STEP:
        for start in range(80, key.tokens, 80):
            weighted, more, higher = attend(q, load_step(key, value, sample, head, start, D, BLOCK_D), scale, peak)
            fade = tl.exp2(peak - higher)
            acc = acc * fade[:, None] + weighted
            total = total * fade + more
            peak = higher
    store_head(acc * (1 / total)[:, None], out, sample, head, tokens, D)
