"""What the matrix product and the convolution share: turning accumulators into output, split along K or not."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from onediff_sd.kernels import tiles
from onediff_sd.kernels.int8 import Int8Weight, Quantized, along, scale_of, values_of
from onediff_sd.kernels.jit.launch import Value, dense, empty, in_blocks, launch


def rescaled(product: Tensor, x: Tensor | Quantized, weight: Tensor | Int8Weight, bias: Tensor | None) -> Tensor:
    """The reference: a float32 product of the operands' values, times their scales, plus the bias."""
    if isinstance(weight, Int8Weight):
        product = product * weight.scale
    if (scale := scale_of(x)) is not None:
        runs = product.reshape(len(scale), -1)
        product = (runs * along(scale, 0, runs)).reshape(product.shape)
    return product if bias is None else product + bias


def as_rows(addend: Tensor | None, columns: int) -> Tensor | None:
    """As a matrix that the bulk copy engine can read. A slice of merged projections is left where it is."""
    if addend is None:
        return None
    matrix = addend.reshape(-1, columns)
    aligned = matrix.stride(1) == 1 and (matrix.data_ptr() | matrix.stride(0) * matrix.element_size()) % 16 == 0
    return matrix if aligned else dense(matrix)


def launch_product(
    kernel: Any, product: tiles.Product, tile: tiles.Tile, x: Tensor | Quantized, weight: Tensor | Int8Weight, *,
    out: Tensor, bulk_out: bool, bias: Tensor | None, addend: Tensor | None = None, **arguments: Any,
) -> None:  # fmt: skip
    """Launch `kernel`. If the tile splits K, each split writes its sums, and `sum_splits` adds them in order.

    `addend` is a matrix with a row for each of the output's, or for each of a convolution's samples.
    """
    rows, columns, x_scale, dtype = math.prod(product.shape), out.shape[-1], scale_of(x), values_of(x).dtype
    terms: dict[str, Any] = {
        "w_scale": scale_of(weight),
        "x_scale": x_scale,
        "bias": out.new_empty(0, dtype=x.dtype) if bias is None else dense(bias),  # None would take kernels of its own
        "addend": addend,
    }
    sizes: dict[str, Any] = {
        "M": rows,
        "N": columns,
        "biases": 0 if bias is None else len(bias),
        "run": 1 if x_scale is None else rows // len(x_scale),
        "addend_rows": 1 if addend is None else rows // len(addend),
        "addend_stride": columns if addend is None else addend.stride(0),
    }

    def blocks(tensor: Tensor | None, count: int) -> Any:
        if tensor is None or not count or not bulk_out or tile.splits > 1 or columns * out.element_size() % 16:
            return None
        return in_blocks(tensor.view(*product.shape, columns), [*tiles.block(tile.m, product.shape), count])

    # A sample's row is read through strides of zero, so that one kernel serves both kinds of addend.
    late = None if addend is None or tile.early else addend[:, None].expand(-1, sizes["addend_rows"], -1)
    arguments |= {
        "out_map": blocks(out, tile.n // 2 if product.geglu else tile.n), "out_extra": blocks(out, tile.extra),
        "addend_map": blocks(late, tile.n), "addend_extra": blocks(late, tile.extra),
        "BM": tile.m, "BN": tile.n, "EXTRA": tile.extra, "BK": tile.k // dtype.itemsize, "EARLY": tile.early,
        "INT8": dtype == torch.int8, "warps": tile.warps, "stages": tile.stages, "registers": tile.registers,
    }  # fmt: skip
    grid = (tiles.programs(tile, product), tile.splits)
    if tile.splits == 1:
        launch(kernel, grid, out=out, SPLIT=False, **terms, **sizes, **arguments)
        return
    sums = empty((tile.splits, rows, columns), torch.int32 if dtype == torch.int8 else torch.float32, out.device)
    arguments |= dict.fromkeys(terms)
    launch(kernel, grid, out=sums, SPLIT=True, **sizes, **arguments)
    grid = (triton.cdiv(rows, 8), triton.cdiv(columns, 128))
    launch(sum_splits, grid, sums=sums, splits=tile.splits, out=out, **terms, **sizes, BM=8, BN=128)


@triton.jit
def k_range(steps: Value) -> Value:
    """This split's share of the steps along K."""
    return steps * tl.program_id(1) // tl.num_programs(1), steps * (tl.program_id(1) + 1) // tl.num_programs(1)


@triton.jit
def load_scales(
    row: Value, live: Value, n: Value, N: Value, w_scale: Value, x_scale: Value, run: Value, bias: Value, biases: Value
) -> Value:
    """The factors and the bias for rows `row`, where `live`, and columns `n`."""
    one = tl.full((), 1.0, tl.float32)
    by_row, by_column, offset = one, one, 0 * one
    if x_scale is not None:
        by_row = tl.load(x_scale + row // run, live)[:, None]
    if w_scale is not None:
        by_column = tl.load(w_scale + n, n < N)[None, :]
    if bias is not None:
        offset = tl.load(bias + n, n < biases, 0.0)[None, :]
    return by_row, by_column, offset


@triton.jit
def rescale(acc: Value, scales: Value) -> Value:
    by_row, by_column, offset = scales
    return acc.to(tl.float32) * by_row * by_column + offset


@triton.jit
def _load_addend(row: Value, live: Value, n: Value, N: Value, addend: Value, rows: Value, stride: Value) -> Value:
    block = tl.full((), 0.0, tl.float32)
    if addend is not None:
        at = (row // rows).to(tl.int64)[:, None] * stride + n[None, :]
        block = tl.load(addend + at, live[:, None] & (n < N)[None, :])
    return block


@triton.jit
def _add(y: Value, loaded: Value, where: Value, adding: Value, addend_map: Value, corner: Value) -> Value:
    if addend_map is not None:
        y += addend_map.load(corner).reshape(y.shape)
    elif adding[0] is not None:
        y += _load_addend(*where, *adding) if loaded is None else loaded
    return y


@triton.jit
def store(y: Value, row: Value, live: Value, n: Value, N: Value, out: Value, out_map: Value, corner: Value) -> None:
    y = y.to(out.dtype.element_ty)
    if out_map is not None:
        out_map.store(corner, y.reshape(out_map.block_shape))
    else:
        tl.store(out + row.to(tl.int64)[:, None] * N + n[None, :], y, live[:, None] & (n < N)[None, :])


@triton.jit
def load_terms(where: Value, beside: Value, scaling: Value, adding: Value) -> Value:
    """All that `finish` reads. Loading it before the loop hides the wait."""
    scales, scales_extra = load_scales(*where, *scaling), load_scales(*beside, *scaling)
    return scales, scales_extra, _load_addend(*where, *adding), _load_addend(*beside, *adding)


@triton.jit
def finish(
    acc: Value, extra: Value, where: Value, beside: Value, terms: Value, scaling: Value, adding: Value,
    out: Value, M: Value, maps: Value, top: Value, left: Value, EXTRA: tl.constexpr, SPLIT: tl.constexpr,
    GATED: tl.constexpr = False,
) -> None:  # fmt: skip
    """Write a tile's two accumulators, which lie at `where` and `beside`: each is `row, live, n, N`.

    `terms` are from `load_terms`, or None to load each when it is due. `maps` are the bulk copy engine's for the
    output's and the addend's two parts, and `top` and `left` are the tile's corner in them.
    """
    if SPLIT:
        out += tl.program_id(1).to(tl.int64) * M * where[3]
        y, y_extra = acc, extra
    else:
        TERM: tl.constexpr = tl.float32 if GATED else out.dtype.element_ty  # PyTorch rounds a layer's result, then adds
        y = rescale(acc, load_scales(*where, *scaling) if terms is None else terms[0]).to(TERM)
        y_extra = rescale(extra, load_scales(*beside, *scaling) if terms is None else terms[1]).to(TERM)
    corner, corner_extra = top + (left,), top + (left + acc.shape[1],)  # noqa: RUF005
    y = _add(y, None if terms is None else terms[2], where, adding, maps[2], corner)
    if EXTRA:
        y_extra = _add(y_extra, None if terms is None else terms[3], beside, adding, maps[3], corner_extra)
    store(y, *where, out, maps[0], corner)
    if EXTRA:
        store(y_extra, *beside, out, maps[1], corner_extra)


@triton.jit(do_not_specialize=["splits", "M", "run", "addend_rows"])
def sum_splits(
    sums: Value, splits: Value, out: Value, M: Value, N: Value, w_scale: Value, x_scale: Value, run: Value,
    bias: Value, biases: Value, addend: Value, addend_rows: Value, addend_stride: Value,
    BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    row, n = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    scales = load_scales(row, row < M, n, N, w_scale, x_scale, run, bias, biases)
    added = _load_addend(row, row < M, n, N, addend, addend_rows, addend_stride)
    acc = tl.zeros((BM, BN), sums.dtype.element_ty)
    for first in range(0, splits, 4):
        for i in tl.static_range(4):
            at = ((first + i) * M + row)[:, None] * N + n[None, :]
            acc += tl.load(sums + at, (row < M)[:, None] & (n < N)[None, :] & (first + i < splits), 0)
    y = rescale(acc, scales).to(out.dtype.element_ty)
    store(y + added.to(y.dtype), row, row < M, n, N, out, None, None)
