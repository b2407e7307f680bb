"""Quantizes an attention's keys to int8, as SageAttention does: centered, and with a scale for each block of them.

Softmax ignores a vector that is subtracted from all keys. Trained keys share a large one, which would take up the
range. The mean of a sample of them serves as well as that of all, and needs no pass of its own.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from onediff_sd.kernels.attention import Heads, load_head, packed
from onediff_sd.kernels.int8 import KERNEL_MIN_SCALE, MIN_SCALE, larger, peak_of, rounded, rounded_for
from onediff_sd.kernels.jit.language import Value, cdiv, jit, tl
from onediff_sd.kernels.jit.launch import empty, launch
from onediff_sd.kernels.jit.op import op

BLOCK_KEYS = 64
SAMPLED_KEYS = 32
PROGRAM_BLOCKS = 2


def reference(key: Tensor) -> tuple[Tensor, Tensor]:
    """`key` is [batch, heads, tokens, head size]. Returns it padded with zeros to whole blocks, and their scales."""
    tokens = key.shape[2]
    centered = key.float() - key[:, :, :: cdiv(tokens, SAMPLED_KEYS)].float().mean(2, keepdim=True)
    blocks = F.pad(centered, (0, 0, 0, -tokens % BLOCK_KEYS)).unflatten(2, (-1, BLOCK_KEYS))
    scale = (blocks.abs().amax((3, 4)) / 127).clamp_min(MIN_SCALE)
    return rounded(blocks / scale[..., None, None], torch.int8).flatten(2, 3), scale


@op(reference)
def quantize_keys(key: Tensor) -> tuple[Tensor, Tensor]:
    batch, heads, tokens, head_size = key.shape
    blocks = cdiv(tokens, BLOCK_KEYS)
    out = empty((batch, heads, blocks * BLOCK_KEYS, head_size), torch.int8, key.device)
    scale = empty((batch, heads, blocks), torch.float32, key.device)
    launch(
        quantize_key_blocks,
        (heads, cdiv(blocks, PROGRAM_BLOCKS), batch),
        key=Heads.of(packed(key)),
        out=out,
        scale=scale,
        D=head_size,
        BLOCK=BLOCK_KEYS,
        BLOCKS=PROGRAM_BLOCKS,
        SAMPLED=SAMPLED_KEYS,
    )
    return out, scale


@jit(do_not_specialize=["key.tokens"])
def quantize_key_blocks(
    key: Heads,
    out: Value,
    scale: Value,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    SAMPLED: tl.constexpr,
) -> None:
    """The grid is the heads, each one's runs of BLOCKS blocks, and the samples. All loads come first."""
    head = tl.program_id(0)
    first = tl.program_id(1) * BLOCKS
    sample = tl.program_id(2).to(tl.int64)
    rows = tl.arange(0, BLOCK)
    spacing = tl.cdiv(key.tokens, SAMPLED)
    sampled = load_head(key, sample, head, tl.arange(0, SAMPLED) * spacing, D, D)
    loaded: Value = ()
    for index in tl.static_range(BLOCKS):
        loaded += (load_head(key, sample, head, (first + index) * BLOCK + rows, D, D),)

    mean = tl.sum(sampled.to(tl.float32), 0) / tl.cdiv(key.tokens, spacing)
    blocks = tl.cdiv(key.tokens, BLOCK)
    for index in tl.static_range(BLOCKS):
        block = first + index
        y = tl.where((block * BLOCK + rows < key.tokens)[:, None], loaded[index] - mean[None, :], 0.0)
        step = larger(peak_of(tl.abs(y)) / 127, KERNEL_MIN_SCALE)
        own = (sample * tl.num_programs(0) + head) * blocks + block
        pointers = out + (own * BLOCK + rows)[:, None] * D + tl.arange(0, D)[None, :]
        if block < blocks:
            tl.store(tl.max_contiguous(pointers, (1, 8)), rounded_for(out, y * (1 / step), CLAMP=False))
            tl.store(scale + own, step)
