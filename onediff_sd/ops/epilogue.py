"""What the matrix product and the convolution share: turning accumulators into output, split along K or not."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from onediff_sd.ops.int8 import Int8Weight, Quantized, along, scale_of, values_of
from onediff_sd.ops.launch import Value, admit_next, await_inputs, dense, empty, in_blocks, launch
from onediff_sd.ops.tiles import Tile


def rescaled(product: Tensor, x: Tensor | Quantized, weight: Tensor | Int8Weight, bias: Tensor | None) -> Tensor:
    """The reference: a float32 product of the operands' values, times their scales, plus the bias."""
    if isinstance(weight, Int8Weight):
        product = product * weight.scale
    if (scale := scale_of(x)) is not None:
        runs = product.reshape(len(scale), -1)
        product = (runs * along(scale, 0, runs)).reshape(product.shape)
    return product if bias is None else product + bias


def launch_product(
    kernel: Any, tile: Tile, row_tiles: int, x: Tensor | Quantized, weight: Tensor | Int8Weight, out: Tensor, *,
    bias: Tensor | None, residual: Tensor | None, shift: Tensor | None = None, patch: tuple[int, ...] | None,
    **arguments: Any,
) -> None:  # fmt: skip
    """Launch `kernel`. If the tile splits K, each split writes its sums, and `sum_splits` adds them in order."""
    rows, columns = math.prod(out.shape[:-1]), out.shape[-1]
    x_scale = scale_of(x)
    terms = {
        "w_scale": scale_of(weight), "x_scale": x_scale, "bias": dense(bias), "shift": shift,
        "residual": dense(residual),
    }  # fmt: skip
    sizes = {
        "M": rows, "N": columns, "run": 1 if x_scale is None else rows // len(x_scale),
        "sample_rows": 1 if shift is None else rows // len(shift),
        "shift_stride": 0 if shift is None else shift.stride(0),
    }  # fmt: skip
    width = tile.n // 2 if arguments.get("GEGLU") else tile.n + tile.extra
    grid = (row_tiles * triton.cdiv(columns, width), tile.splits)
    arguments |= {"warps": tile.warps, "stages": tile.stages, "registers": tile.registers, "BN": tile.n, "EXTRA": tile.extra, "BK": tile.k}
    arguments |= {"EARLY": tile.early, "INT8": values_of(x).dtype == torch.int8}
    bulk = patch is not None and tile.splits == 1 and tile.bulk and columns * out.element_size() % 16 == 0

    def blocks(tensor: Tensor | None, count: int) -> TensorDescriptor | None:
        if not bulk or tensor is None or not count:
            return None
        shape = out.shape if len(patch) > 1 else (rows, columns)
        return in_blocks(tensor.view(shape), [*patch, count])

    late = None if tile.early else terms["residual"]
    arguments |= {"out_map": blocks(out, width - tile.extra), "out_extra": blocks(out, tile.extra)}
    arguments |= {"residual_map": blocks(late, tile.n), "residual_extra": blocks(late, tile.extra)}
    if tile.splits == 1:
        launch(kernel, grid, out=out, **terms, **sizes, **arguments)
        return
    sums = empty((tile.splits, rows, columns), torch.int32 if arguments["INT8"] else torch.float32, out.device)
    launch(kernel, grid, out=sums, **dict.fromkeys(terms), **sizes, **arguments)
    grid = (triton.cdiv(rows, 8), triton.cdiv(columns, 128))
    launch(sum_splits, grid, sums=sums, splits=tile.splits, out=out, **terms, **sizes, BM=8, BN=128)


@triton.jit
def k_range(steps: Value) -> Value:
    """This split's share of the steps along K."""
    return steps * tl.program_id(1) // tl.num_programs(1), steps * (tl.program_id(1) + 1) // tl.num_programs(1)


@triton.jit
def load_scales(
    row: Value, live: Value, n: Value, N: Value, w_scale: Value, x_scale: Value, run: Value, bias: Value
) -> Value:
    """The factors and the bias for rows `row`, where `live`, and columns `n`."""
    one = tl.full((), 1.0, tl.float32)
    by_row, by_column, offset = one, one, 0 * one
    if x_scale is not None:
        by_row = tl.load(x_scale + row // run, live)[:, None]
    if w_scale is not None:
        by_column = tl.load(w_scale + n, n < N)[None, :]
    if bias is not None:
        offset = tl.load(bias + n, n < N)[None, :]
    return by_row, by_column, offset


@triton.jit
def rescale(acc: Value, scales: Value) -> Value:
    by_row, by_column, offset = scales
    return acc.to(tl.float32) * by_row * by_column + offset


@triton.jit
def _load_addend(
    row: Value, live: Value, n: Value, N: Value, shift: Value, sample_rows: Value, shift_stride: Value, residual: Value
) -> Value:
    addend, inside = tl.full((), 0.0, tl.float32), live[:, None] & (n < N)[None, :]
    if shift is not None:
        addend = tl.load(shift + (row // sample_rows * shift_stride)[:, None] + n[None, :], inside)
    if residual is not None:
        addend = tl.load(residual + row.to(tl.int64)[:, None] * N + n[None, :], inside)
    return addend


@triton.jit
def store(y: Value, row: Value, live: Value, n: Value, out: Value, N: Value, out_map: Value, corner: Value) -> None:
    if out_map is not None:
        out_map.store(corner, y.reshape(out_map.block_shape))
    else:
        tl.store(out + row.to(tl.int64)[:, None] * N + n[None, :], y, live[:, None] & (n < N)[None, :])


@triton.jit
def _add(y: Value, addend: Value, row: Value, live: Value, n: Value, N: Value, adding: Value, residual_map: Value, corner: Value) -> Value:
    """Adds the shift or the residual after rounding, as PyTorch does."""
    if residual_map is not None:
        y += residual_map.load(corner).reshape(y.shape)
    elif adding[0] is not None or adding[3] is not None:
        y += _load_addend(row, live, n, N, *adding) if addend is None else addend
    return y


@triton.jit
def load_terms(row: Value, live: Value, n: Value, n_extra: Value, N: Value, scaling: Value, adding: Value) -> Value:
    """All that `finish` reads. A tile with registers to spare loads it before its loop, which hides the wait."""
    return (
        load_scales(row, live, n, N, *scaling), load_scales(row, live, n_extra, N, *scaling),
        _load_addend(row, live, n, N, *adding), _load_addend(row, live, n_extra, N, *adding),
    )  # fmt: skip


@triton.jit
def finish(
    acc: Value, extra: Value, terms: Value, row: Value, live: Value, n: Value, n_extra: Value,
    out: Value, M: Value, N: Value, scaling: Value, adding: Value, maps: Value, top: Value, left: Value, EXTRA: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile's accumulators to the output. `terms` are from `load_terms`, or None to load each when due."""
    if out.dtype.element_ty == acc.dtype:  # one split's sums
        out += tl.program_id(1).to(tl.int64) * M * N
        y, y_extra = acc, extra
    else:
        scales = load_scales(row, live, n, N, *scaling) if terms is None else terms[0]
        scales_extra = load_scales(row, live, n_extra, N, *scaling) if terms is None else terms[1]
        y = rescale(acc, scales).to(out.dtype.element_ty)
        y_extra = rescale(extra, scales_extra).to(out.dtype.element_ty)
    corner, corner_extra = top + (left,), top + (left + acc.shape[1],)
    y = _add(y, None if terms is None else terms[2], row, live, n, N, adding, maps[2], corner)
    if EXTRA:
        y_extra = _add(y_extra, None if terms is None else terms[3], row, live, n_extra, N, adding, maps[3], corner_extra)
    store(y, row, live, n, out, N, maps[0], corner)
    if EXTRA:
        store(y_extra, row, live, n_extra, out, N, maps[1], corner_extra)


@triton.jit(do_not_specialize=["splits", "M", "run", "sample_rows"])
def sum_splits(
    sums: Value, splits: Value, out: Value, M: Value, N: Value, w_scale: Value, x_scale: Value, run: Value,
    bias: Value, shift: Value, sample_rows: Value, shift_stride: Value, residual: Value,
    BM: tl.constexpr, BN: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row, n = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    acc = tl.zeros((BM, BN), sums.dtype.element_ty)
    await_inputs(OVERLAP)
    admit_next(OVERLAP)
    scales = load_scales(row, row < M, n, N, w_scale, x_scale, run, bias)
    addend = _load_addend(row, row < M, n, N, shift, sample_rows, shift_stride, residual)
    for first in range(0, splits, 4):
        for i in tl.static_range(4):
            at = ((first + i) * M + row)[:, None] * N + n[None, :]
            acc += tl.load(sums + at, (row < M)[:, None] & (n < N)[None, :] & (first + i < splits), 0)
    store(rescale(acc, scales).to(out.dtype.element_ty) + addend.to(out.dtype.element_ty), row, row < M, n, out, N, None, None)
