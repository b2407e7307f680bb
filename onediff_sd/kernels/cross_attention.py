"""Attention to a prompt together with its queries' 8-bit projection, so that the queries never reach memory."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from onediff_sd.kernels import attention, linear
from onediff_sd.kernels.attention import Heads, attend, is_packed, load_step, locate, store_head
from onediff_sd.kernels.epilogue import VARYING, Epilogue, Region, activated, arrived, load_terms
from onediff_sd.kernels.gemm import epilogue_of
from onediff_sd.kernels.int8 import Int8Weight, Quantized, values_of
from onediff_sd.kernels.jit.gpu import gpu_of
from onediff_sd.kernels.jit.language import Value, cdiv, jit, tl
from onediff_sd.kernels.jit.launch import dense, empty, launch, tma_descriptor
from onediff_sd.kernels.jit.op import op
from onediff_sd.kernels.jit.prologue import make_way

BLOCK_QUERIES = 128
BLOCK_HEAD = 64
BLOCK_DEPTH = 128
STAGES = 3
WARPS = 4


def reference(
    x: Quantized, weight: Int8Weight, bias: Tensor | None, key: Tensor, value: Tensor, scale: float | None
) -> Tensor:
    """`x` is [batch, tokens, channels]. The keys, the values and the result are [batch, heads, tokens, head size]."""
    return attention.reference(_as_heads(values_of(linear.reference(x, weight, bias)), key), key, value, scale)


@op(reference)
def cross_attention(
    x: Quantized, weight: Int8Weight, bias: Tensor | None, key: Tensor, value: Tensor, scale: float | None
) -> Tensor:
    batch, queries, channels = x.shape
    _, heads, keys, head_size = key.shape
    by_tma = gpu_of(x.device).hopper and channels % 16 == 0 and x.values.dtype == torch.int8
    fits = 0 < keys <= attention.STEP_KEYS and BLOCK_HEAD // 2 < head_size <= BLOCK_HEAD and x.dtype.itemsize == 2
    alike = len(key) == batch and key.shape == value.shape and is_packed(key) and is_packed(value)
    if not (by_tma and fits and alike):
        return attention.attention(_as_heads(values_of(linear.linear(x, weight, bias)), key), key, value, scale)
    out = empty((batch, queries, heads * head_size), x.dtype, x.device)
    launch(
        project_and_attend,
        (batch * cdiv(queries, BLOCK_QUERIES) * heads,),
        warps=WARPS,
        stages=STAGES,
        registers=168,  # three programs to an SM
        x=tma_descriptor(dense(x.values).view(-1, channels), [BLOCK_QUERIES, BLOCK_DEPTH]),
        weight=tma_descriptor(dense(weight.values.flatten(1)), [BLOCK_HEAD, BLOCK_DEPTH]),
        K=channels,
        epilogue=epilogue_of(x, weight, out, bias),
        key=Heads.of(key),
        value=Heads.of(value),
        out=Heads.of(_as_heads(out, key)),
        heads=heads,
        scale=(head_size**-0.5 if scale is None else scale) * math.log2(math.e),
        D=head_size,
        BLOCK_M=BLOCK_QUERIES,
        BLOCK_N=BLOCK_HEAD,
        BLOCK_K=BLOCK_DEPTH,
    )
    return _as_heads(out, key)


def _as_heads(tokens: Tensor, key: Tensor) -> Tensor:
    return tokens.unflatten(2, (key.shape[1], -1)).transpose(1, 2)


@jit(do_not_specialize=["heads", "key.tokens", "value.tokens", "out.tokens", *VARYING])
def project_and_attend(
    x: Value,
    weight: Value,
    K: Value,
    epilogue: Epilogue,
    key: Heads,
    value: Heads,
    out: Heads,
    heads: Value,
    scale: Value,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program's GEMM tile is BLOCK_M queries of one head. Columns past the head's size are zeroed."""
    sample, head, first = locate(heads, out.tokens, BLOCK_M)
    top = (sample * out.tokens + first).to(tl.int32)
    tokens = first + tl.arange(0, BLOCK_M)
    d = tl.arange(0, BLOCK_N)
    region = Region(top + tl.arange(0, BLOCK_M), tokens < out.tokens, head * D + d, heads * D, None)
    terms = load_terms(region, epilogue)
    step = load_step(key, value, sample, head, 0, D, BLOCK_N)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for k in range(0, K, BLOCK_K):
        acc = tl.dot(x.load([top, k]), weight.load([head * D, k]).T, acc, out_dtype=tl.int32)
    make_way()
    q = activated(acc, region, arrived(terms), epilogue, out.pointer, False)
    if D < BLOCK_N:
        q = tl.where((d < D)[None, :], q, 0.0)
    weighted, total, _ = attend(q, step, scale, -1e38)
    store_head(weighted * (1 / total)[:, None], out, sample, head, tokens, D)
