"""Quantizes an attention's keys to int8, with a scale for each block of them.

Two changes that leave the softmax as it is first even out their range. The keys' mean is subtracted, as in
SageAttention. And each channel is divided by a factor that the queries' is multiplied by, as in SmoothQuant, so that
an outlier on one side is shared with the other. A sample of the tokens gives both, so the keys are read once.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from onediff_sd.kernels.attention import Heads, load_head, packed
from onediff_sd.kernels.int8 import KERNEL_MIN_SCALE, MIN_SCALE, larger, peak_of, rounded, rounded_for
from onediff_sd.kernels.jit.language import Value, cdiv, constexpr, jit, tl
from onediff_sd.kernels.jit.launch import empty, launch
from onediff_sd.kernels.jit.op import op

aten = torch.ops.aten

BLOCK_KEYS = 64
SAMPLED_TOKENS = 64
# A channel's size counts from this share of the average one's, since the sample may have missed where it is large.
FLOOR = 1 / 16
TINY = 1e-12  # so that zeros divide by something
KERNEL_FLOOR = constexpr(FLOOR)
KERNEL_TINY = constexpr(TINY)


class Int8Keys(NamedTuple):
    values: Tensor  # [batch, heads, tokens, head size], padded with zeros to whole blocks
    scale: Tensor  # [batch, heads, blocks]
    query_gain: Tensor  # [batch, heads, 1, head size]


def reference(key: Tensor, query: Tensor) -> Int8Keys:
    """Both are [batch, heads, tokens, head size]."""
    centered = key - _sampled(key).mean(2, keepdim=True)
    gain = (_sizes(_sampled(centered)) / _sizes(_sampled(query))).sqrt()
    blocks = aten.pad(centered / gain, (0, 0, 0, -key.shape[2] % BLOCK_KEYS)).unflatten(2, (-1, BLOCK_KEYS))
    scale = (blocks.abs().amax((3, 4)) / 127).clamp_min(MIN_SCALE)
    return Int8Keys(rounded(blocks / scale[..., None, None], torch.int8).flatten(2, 3), scale, gain)


def _sampled(x: Tensor) -> Tensor:
    return x[:, :, :: cdiv(x.shape[2], SAMPLED_TOKENS)].float()


def _sizes(sampled: Tensor) -> Tensor:
    sums = sampled.abs().sum(2, keepdim=True)
    return sums + FLOOR * sums.mean(3, keepdim=True) + TINY


@op(reference)
def quantize_keys(key: Tensor, query: Tensor) -> Int8Keys:
    batch, heads, tokens, head_size = key.shape
    blocks = cdiv(tokens, BLOCK_KEYS)
    out = empty((batch, heads, blocks * BLOCK_KEYS, head_size), torch.int8, key.device)
    scale = empty((batch, heads, blocks), torch.float32, key.device)
    gain = empty((batch, heads, 1, head_size), torch.float32, key.device)
    mean = empty(gain.shape, torch.float32, key.device)
    keys = Heads.of(packed(key))
    launch(
        measure_heads,
        (heads, batch),
        warps=8,
        key=keys,
        query=Heads.of(packed(query)),
        mean=mean,
        gain=gain,
        D=head_size,
        SAMPLED=SAMPLED_TOKENS,
    )
    launch(
        quantize_key_blocks,
        (heads, batch, blocks),
        key=keys,
        mean=mean,
        gain=gain,
        out=out,
        scale=scale,
        D=head_size,
        BLOCK=BLOCK_KEYS,
    )
    return Int8Keys(out, scale, gain)


@jit
def _load_tokens(x: Heads, tokens: Value, D: tl.constexpr) -> Value:
    """Of this program's head. Axes 0 and 1 of a grid count the heads and the samples."""
    return load_head(x, tl.program_id(1).to(tl.int64), tl.program_id(0), tokens, D, D).to(tl.float32)


@jit
def _own_head() -> Value:
    return tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)


@jit
def _channel_sizes(sampled: Value) -> Value:
    sums = tl.sum(tl.abs(sampled), 0)
    return sums + KERNEL_FLOOR * tl.sum(sums) / sums.numel + KERNEL_TINY


@jit(do_not_specialize=["key.tokens", "query.tokens"])
def measure_heads(key: Heads, query: Heads, mean: Value, gain: Value, D: tl.constexpr, SAMPLED: tl.constexpr) -> None:
    spacing = tl.cdiv(key.tokens, SAMPLED)
    chosen = tl.arange(0, SAMPLED) * spacing
    keys = _load_tokens(key, chosen, D)
    queries = _load_tokens(query, tl.arange(0, SAMPLED) * tl.cdiv(query.tokens, SAMPLED), D)
    center = tl.sum(keys, 0) / tl.cdiv(key.tokens, spacing)
    centered = tl.where((chosen < key.tokens)[:, None], keys - center[None, :], 0.0)
    channels = _own_head() * D + tl.arange(0, D)
    tl.store(mean + channels, center)
    tl.store(gain + channels, tl.sqrt(_channel_sizes(centered) / _channel_sizes(queries)))


@jit(do_not_specialize=["key.tokens"])
def quantize_key_blocks(
    key: Heads, mean: Value, gain: Value, out: Value, scale: Value, D: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A program takes one block of one head."""
    rows = tl.arange(0, BLOCK)
    tokens = tl.program_id(2) * BLOCK + rows
    y = _load_tokens(key, tokens, D)
    d = tl.arange(0, D)[None, :]
    channels = tl.broadcast_to(_own_head() * D + d, y.shape)  # loads of one shape get one layout
    y = tl.where((tokens < key.tokens)[:, None], (y - tl.load(mean + channels)) * (1 / tl.load(gain + channels)), 0.0)
    step = larger(peak_of(tl.abs(y)) / 127, KERNEL_MIN_SCALE)
    block = _own_head() * tl.num_programs(2) + tl.program_id(2)
    pointers = out + block * BLOCK * D + (rows[:, None] * D + d)
    tl.store(tl.max_contiguous(pointers, (1, 8)), rounded_for(out, y * (1 / step), CLAMP=False))
    tl.store(scale + block, step)
