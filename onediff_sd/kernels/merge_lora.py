"""Writes weights plus low-rank changes into other weights' memory, without forming the changes.

An adapter has hundreds of layers, and a launch for each would take longer than the work. So one
launch does many, from a table that has a row of addresses and sizes for each:

    weight, out, scale, out's scale, gain, N, K, C, and for each LoRA: up, down, rank, strength
"""

from __future__ import annotations

import math
import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from onediff_sd.kernels.int8 import NOISE_SEED, Int8Weight, Weight, larger, peak_of, values_of
from onediff_sd.kernels.jit import gpu
from onediff_sd.kernels.jit.language import Value, cdiv, constexpr, jit, tl
from onediff_sd.kernels.jit.launch import dense, launch
from onediff_sd.kernels.jit.op import op

BLOCK_OUTPUTS = 32
OUTPUTS_FIELD = 5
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


class Variant(NamedTuple):
    """What the merges of one launch share."""

    device: torch.device
    weight_dtype: torch.dtype
    factor_dtype: torch.dtype
    loras: int
    alignment: int  # of the weights' addresses and their rows' lengths. At 16, loads are wide.


Row = list[int]  # of the table


def merge_loras(merges: Iterable[Merge]) -> None:
    """A weight's result does not depend on which others are merged with it."""
    groups: dict[Variant, list[tuple[Merge, Row]]] = defaultdict(list)
    for merge in merges:
        entry = _entry(merge)
        if entry is None:  # perhaps only for its factors' layout or type
            merge = merge._replace(loras=_as_the_kernel_reads(merge.loras))
            entry = _entry(merge)
        if entry is None:
            reference(merge.loras[0].down, [merge])
        else:
            variant, row = entry
            groups[variant].append((merge, row))
    for variant, group in groups.items():
        # The check of a new kernel copies all its results, so it is given one weight.
        for batch in [group] if gpu.is_verified(variant.device) else filter(None, [group[:1], group[1:]]):
            alike, rows = zip(*batch)
            add_low_rank(alike[0].loras[0].down, alike, rows, variant.alignment)


def reference(down: Tensor, merges: Sequence[Merge], *_: object) -> tuple[Weight, ...]:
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
def add_low_rank(down: Tensor, merges: Sequence[Merge], rows: Sequence[Row], alignment: int) -> tuple[Weight, ...]:
    """For merges of one `Variant`. `down` is the first one's."""
    first = merges[0]
    table = torch.from_numpy(np.array(rows, dtype=np.int64))
    launch(
        merge_rows,
        (cdiv(max(row[OUTPUTS_FIELD] for row in rows), BLOCK_OUTPUTS), len(merges)),
        table=table.to(down.device, non_blocking=True),
        loras=len(first.loras),
        like_weight=values_of(first.weight),
        like_up=first.loras[0].up,
        like_down=down,
        ALIGNMENT=alignment,
        BLOCK_N=BLOCK_OUTPUTS,
        BLOCK_K=128,
    )
    for merge in merges:
        if isinstance(merge.out, Int8Weight):
            merge.out.update_sums()
    return tuple(merge.out for merge in merges)


def _entry(merge: Merge) -> tuple[Variant, Row] | None:
    """None if the kernel cannot take the merge as it stands. Most of a switch's time is spent here."""
    out, weight, loras = merge
    if isinstance(weight, Int8Weight) and isinstance(out, Int8Weight):
        source = weight.values
        target = out.values
        scales = (weight.scale.data_ptr(), out.scale.data_ptr(), weight.gain.data_ptr())
    else:
        source = values_of(weight)
        target = values_of(out)
        scales = (0, 0, 0)
    outputs, *inputs = shape = source.shape
    columns = math.prod(inputs)
    row = [source.data_ptr(), target.data_ptr(), *scales, outputs, columns, inputs[0] if inputs else 1]
    device = target.device
    weight_dtype = target.dtype
    factor_dtype = loras[0].down.dtype
    suits = weight_dtype in WEIGHT_DTYPES and _is_dense(target) and _is_dense(source)
    suits = suits and source.dtype is weight_dtype and source.device == device and factor_dtype in gpu.KERNEL_DTYPES
    for up, down, strength in loras:
        rank, *down_inputs = down.shape
        if up.shape != (outputs, rank) or down_inputs != inputs or target.shape != shape:  # it would go out of bounds
            raise ValueError(f"Factors {list(up.shape)} and {list(down.shape)} do not make a {list(shape)} weight.")
        row += (up.data_ptr(), down.data_ptr(), rank, *struct.unpack("q", struct.pack("d", strength)))
        suits = suits and _is_ready(up, device, factor_dtype) and _is_ready(down, device, factor_dtype)
    if not suits:
        return None
    alignment = 1 if (row[0] | row[1] | columns) % 16 else 16
    return Variant(device, weight_dtype, factor_dtype, len(loras), alignment), row


def _is_ready(factor: Tensor, device: torch.device, dtype: torch.dtype) -> bool:
    return factor.dtype is dtype and factor.device == device and factor.data_ptr() % 16 == 0 and _is_dense(factor)


def _is_dense(tensor: Tensor) -> bool:
    """With the channels last."""
    return (tensor if tensor.ndim <= 2 else tensor.movedim(1, -1)).is_contiguous()


def _as_the_kernel_reads(loras: Sequence[Factors]) -> list[Factors]:
    """Dense, with the channels last, and all of one type."""
    dtype = loras[0].down.dtype
    if dtype not in gpu.KERNEL_DTYPES or any(up.dtype != dtype or down.dtype != dtype for up, down, _ in loras):
        loras = [Factors(up.float(), down.float(), strength) for up, down, strength in loras]
    return [Factors(dense(up), _dense_channels_last(down), strength) for up, down, strength in loras]


def _dense_channels_last(down: Tensor) -> Tensor:
    return dense(down) if down.ndim == 2 else dense(down.movedim(1, -1)).movedim(-1, 1)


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
