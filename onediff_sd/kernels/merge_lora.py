"""Writes weights plus low-rank changes into other weights' memory, without forming the changes.

An adapter has hundreds of layers, and a launch for each would take longer than the work. So one
launch does many, from a table that has a row of addresses and sizes for each:

    weight, out, scale, out's scale, gain, N, K, C, and for each LoRA: up, down, rank, strength
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from onediff_sd.kernels.int8 import NOISE_SEED, Int8Weight, Weight, larger, peak_of, scale_of, values_of
from onediff_sd.kernels.jit import gpu
from onediff_sd.kernels.jit.language import Value, cdiv, constexpr, jit, tl
from onediff_sd.kernels.jit.launch import dense, launch
from onediff_sd.kernels.jit.op import op

BLOCK_OUTPUTS = 32
WEIGHT_DTYPES = (torch.int8, torch.float16, torch.bfloat16)
SEED = constexpr(NOISE_SEED)
WEIGHT_FIELDS = constexpr(8)
LORA_FIELDS = constexpr(4)


class Factors(NamedTuple):
    """The change `strength * up @ down`."""

    up: Tensor  # [outputs, rank]
    down: Tensor  # [rank, inputs], or [rank, inputs, height, width]
    strength: float = 1.0


class Merge(NamedTuple):
    """Both weights are floats, or both are 8-bit. Those are rounded stochastically, with a fixed seed."""

    out: Weight
    weight: Weight
    loras: Sequence[Factors]


def merge_loras(merges: Iterable[Merge]) -> None:
    """A weight's result does not depend on which others are merged with it."""
    groups: dict[Hashable, list[Merge]] = defaultdict(list)
    for merge in merges:
        _check_shapes(merge)
        if _suits_the_kernel(merge):
            ready = Merge(merge.out, merge.weight, _as_the_kernel_reads(merge.loras))
            groups[_variant(ready)].append(ready)
        else:
            reference(merge.loras[0].down, [merge])
    for group in groups.values():
        down = group[0].loras[0].down
        # The check of a new kernel copies all its results, so it is given one weight.
        for batch in [group] if gpu.is_verified(down.device) else filter(None, [group[:1], group[1:]]):
            add_low_rank(down, batch)


def reference(down: Tensor, merges: Sequence[Merge]) -> tuple[Weight, ...]:
    for out, weight, loras in merges:
        ups = torch.cat([lora.up.float() * lora.strength for lora in loras], dim=1)
        downs = torch.cat([lora.down.flatten(1).float() for lora in loras])
        delta = (ups @ downs).view(values_of(weight).shape)
        if isinstance(out, Int8Weight) and isinstance(weight, Int8Weight):
            out.copy_(weight.plus(delta))
        elif isinstance(out, Tensor) and isinstance(weight, Tensor):
            torch.add(delta, weight, out=out)
        else:
            raise TypeError("a merge takes two float weights or two 8-bit ones")
    return tuple(merge.out for merge in merges)


@op(reference)
def add_low_rank(down: Tensor, merges: Sequence[Merge]) -> tuple[Weight, ...]:
    """For merges of one `_variant`. `down` is the first one's."""
    first = merges[0]
    table = torch.tensor([_row(merge) for merge in merges], dtype=torch.int64, device="cpu")
    launch(
        merge_rows,
        (cdiv(max(len(values_of(merge.weight)) for merge in merges), BLOCK_OUTPUTS), len(merges)),
        table=table.to(down.device, non_blocking=True),
        loras=len(first.loras),
        like_weight=values_of(first.weight),
        like_up=first.loras[0].up,
        like_down=down,
        ALIGNMENT=_alignment(first),
        BLOCK_N=BLOCK_OUTPUTS,
        BLOCK_K=128,
    )
    for merge in merges:
        if isinstance(merge.out, Int8Weight):
            merge.out.update_sums()
    return tuple(merge.out for merge in merges)


def _check_shapes(merge: Merge) -> None:
    """The kernel would go out of bounds."""
    shape = values_of(merge.weight).shape
    for up, down, _ in merge.loras:
        rank, *inputs = down.shape
        if up.shape != (shape[0], rank) or values_of(merge.out).shape != shape or (shape[0], *inputs) != shape:
            raise ValueError(f"Factors {list(up.shape)} and {list(down.shape)} do not make a {list(shape)} weight.")


def _suits_the_kernel(merge: Merge) -> bool:
    source = values_of(merge.weight)
    target = values_of(merge.out)
    device = target.device
    if source.dtype != target.dtype or source.dtype not in WEIGHT_DTYPES or source.device != device:
        return False
    for up, down, _ in merge.loras:
        if up.device != device or down.device != device:
            return False
    return gpu.has_kernels(device) and _channels_last(source).is_contiguous() and _channels_last(target).is_contiguous()


def _as_the_kernel_reads(loras: Sequence[Factors]) -> list[Factors]:
    """Dense, with the channels last, and all of one type."""
    dtype = loras[0].down.dtype
    if dtype not in gpu.KERNEL_DTYPES or any(up.dtype != dtype or down.dtype != dtype for up, down, _ in loras):
        loras = [Factors(up.float(), down.float(), strength) for up, down, strength in loras]
    return [Factors(dense(up), _dense_channels_last(down), strength) for up, down, strength in loras]


def _dense_channels_last(down: Tensor) -> Tensor:
    return dense(down) if down.ndim == 2 else dense(_channels_last(down)).movedim(-1, 1)


def _channels_last(weight: Tensor) -> Tensor:
    return weight.movedim(1, -1) if weight.ndim > 2 else weight


def _variant(merge: Merge) -> Hashable:
    source = values_of(merge.weight)
    return source.device, source.dtype, merge.loras[0].down.dtype, len(merge.loras), _alignment(merge)


def _alignment(merge: Merge) -> int:
    """Of the weights' addresses and their rows' lengths. At 16, loads are wide."""
    source = values_of(merge.weight)
    return 1 if (source.data_ptr() | values_of(merge.out).data_ptr() | source.shape[1:].numel()) % 16 else 16


def _row(merge: Merge) -> list[int]:
    out, weight, loras = merge
    source = values_of(weight)
    shape = source.shape
    gain = weight.gain if isinstance(weight, Int8Weight) else None
    tensors = (source, values_of(out), scale_of(weight), scale_of(out), gain)
    row = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    row += (shape[0], shape[1:].numel(), shape[1] if len(shape) > 1 else 1)
    for up, down, strength in loras:
        row += (up.data_ptr(), down.data_ptr(), up.shape[1], *struct.unpack("q", struct.pack("d", strength)))
    return row


@jit
def _address(field: Value, like: Value, ALIGNMENT: tl.constexpr) -> Value:
    return tl.multiple_of(tl.load(field).to(like.dtype), ALIGNMENT)


@jit
def _floats(field: Value) -> Value:
    return tl.load(field).to(tl.pointer_type(tl.float32))


@jit
def _change(
    own: Value, loras: Value, like_up: Value, like_down: Value, rows: Value, columns: Value, N: Value, K: Value
) -> Value:
    """A block of the sum of the LoRAs in one row of the table."""
    delta = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for index in range(loras):
        fields = own + WEIGHT_FIELDS + index * LORA_FIELDS
        up_start = _address(fields, like_up, 16)
        down_start = _address(fields + 1, like_down, 16)
        rank = tl.load(fields + 2).to(tl.int32)
        strength = tl.load(fields + 3).to(tl.float64, bitcast=True).to(tl.float32)
        for start in range(0, rank, 32):
            r = start + tl.arange(0, 32)
            up = tl.load(up_start + rows[:, None] * rank + r[None, :], (rows < N)[:, None] & (r < rank)[None, :], 0.0)
            down_pointers = down_start + r[:, None] * K + columns[None, :]
            down = tl.load(down_pointers, (r < rank)[:, None] & (columns < K)[None, :], 0.0)
            delta = tl.dot(up.to(tl.float32) * strength, down.to(tl.float32), delta)
    return delta


@jit(do_not_specialize=["loras"])
def merge_rows(
    table: Value,
    loras: Value,
    like_weight: Value,
    like_up: Value,
    like_down: Value,
    ALIGNMENT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program writes BLOCK_N output channels of one weight. The `like` arguments only give their types.

    At 8 bits the sum is in steps of the old scale, and a first pass finds how far that must widen.
    """
    own = table + tl.program_id(1) * (WEIGHT_FIELDS + loras * LORA_FIELDS)
    N = tl.load(own + 5).to(tl.int32)
    if tl.program_id(0) * BLOCK_N >= N:
        return
    K = tl.multiple_of(tl.load(own + 6).to(tl.int32), ALIGNMENT)
    weight = _address(own, like_weight, ALIGNMENT)
    out = _address(own + 1, like_weight, ALIGNMENT)
    rows = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    IS_INT8: tl.constexpr = like_weight.dtype.element_ty == tl.int8
    if IS_INT8:
        gain = _floats(own + 4)
        C = tl.load(own + 7).to(tl.int32)
        scale = tl.load(_floats(own + 2) + rows, rows < N, 1.0)
        peak = tl.full((BLOCK_N, BLOCK_K), 127.0, tl.float32)
        for k in range(0, K, BLOCK_K):
            columns = k + tl.arange(0, BLOCK_K)
            exists = (rows < N)[:, None] & (columns < K)[None, :]
            steps = _in_steps(_change(own, loras, like_up, like_down, rows, columns, N, K), scale, gain + columns % C)
            steps += tl.load(weight + rows[:, None] * K + columns[None, :], exists, 0)
            peak = larger(peak, tl.abs(steps))
        widening = tl.div_rn(peak_of(peak, 1), 127.0)
        tl.store(_floats(own + 3) + rows, scale * widening, rows < N)
    for k in range(0, K, BLOCK_K):
        columns = k + tl.arange(0, BLOCK_K)
        exists = (rows < N)[:, None] & (columns < K)[None, :]
        offsets = rows[:, None] * K + columns[None, :]
        y = _change(own, loras, like_up, like_down, rows, columns, N, K)
        if IS_INT8:
            y = _in_steps(y, scale, gain + columns % C)
        y += tl.load(weight + offsets, exists, 0)
        if IS_INT8:
            noise = tl.rand(SEED, offsets.to(tl.int32), n_rounds=7)
            y = tl.minimum(tl.maximum(tl.floor(y * (1 / widening)[:, None] + noise), -128.0), 127.0)
        tl.store(out + offsets, y.to(out.dtype.element_ty), exists)


@jit
def _in_steps(delta: Value, scale: Value, gains: Value) -> Value:
    return delta * (1 / scale)[:, None] * (1 / tl.load(gains))[None, :]
