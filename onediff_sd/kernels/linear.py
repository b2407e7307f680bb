"""The matrix product of a Linear layer, at 8 or 16 bits, with its bias, and GELU, GEGLU, a gate or a residual."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from onediff_sd.kernels import tiles
from onediff_sd.kernels.epilogue import (
    as_rows,
    finish,
    k_range,
    launch_product,
    load_scales,
    load_terms,
    rescale,
    rescaled,
    store,
)
from onediff_sd.kernels.int8 import Int8Weight, Quantized, rounded_for, values_of
from onediff_sd.kernels.jit.launch import Value, dense, empty, gpu_of, in_blocks, op
from onediff_sd.kernels.quantize import quantize, written_for

CUBLAS_ELEMENTS = 3 << 19  # in the weight and in the output, from which cuBLAS is faster where there is nothing to fuse
# From so many multiplications, in sums so long, it is faster even with a second kernel for the epilogue.
CUBLAS_PRODUCTS, CUBLAS_DEPTH = 1 << 36, 2048


def reference(
    x: Tensor | Quantized, weight: Tensor | Int8Weight, bias: Tensor | None,
    residual: Tensor | None = None, geglu: bool = False, to: Int8Weight | None = None,
    gelu: bool = False, gate: Tensor | None = None,
) -> Tensor | Quantized:  # fmt: skip
    """`weight` may be a 1x1 convolution's, and `residual` any shape of the right size. `to` needs `geglu`.

    `gelu` is the form with tanh. `gate` is a factor of [batch, 1, outputs], and its product is added unrounded.
    """
    y = rescaled(F.linear(values_of(x).float(), values_of(weight).flatten(1).float()), x, weight, bias)
    if geglu:
        values, gates = y.chunk(2, -1)
        return written_for(values * F.gelu(gates), to, x.dtype)
    y = F.gelu(y, approximate="tanh") if gelu else y
    y = y.to(x.dtype) if gate is None else y * gate
    return (y if residual is None else y + residual.reshape(y.shape)).to(x.dtype)


@op(reference)
def linear(
    x: Tensor | Quantized, weight: Tensor | Int8Weight, bias: Tensor | None,
    residual: Tensor | None = None, geglu: bool = False, to: Int8Weight | None = None,
    gelu: bool = False, gate: Tensor | None = None,
) -> Any:  # fmt: skip
    if to and not to.static:  # no program sees a whole row, so none knows its range
        return quantize(linear(x, weight, bias, geglu=geglu), to)
    a, w = dense(values_of(x)).view(-1, x.shape[-1]), dense(values_of(weight).flatten(1))
    (rows, depth), size, gpu = a.shape, a.element_size(), gpu_of(a.device)
    if size == 4:
        return reference(x, weight, bias, residual, geglu, to, gelu, gate)
    plain = not (geglu or gelu) and gate is None
    bare_and_wide = plain and residual is None and min(w.numel(), rows * len(w)) >= CUBLAS_ELEMENTS
    huge = rows * w.numel() >= CUBLAS_PRODUCTS and depth >= CUBLAS_DEPTH
    if size == 2 and not geglu and (bare_and_wide or huge):
        return _gated(_by_cublas(a, w, bias, gelu).view(*x.shape[:-1], len(w)), gate, residual)
    out = empty((*x.shape[:-1], len(w) // 2 if geglu else len(w)), to.values.dtype if to else x.dtype, a.device)
    product = tiles.Product((rows,), len(w), depth * size, geglu=geglu, splittable=plain)
    tile, bulk = tiles.choose(gpu, product), gpu.hopper and depth * size % 16 == 0
    halves = in_blocks(w.unflatten(0, (2, -1)), [2, tile.n // 2, tile.k // size]) if geglu and bulk else None
    launch_product(
        linear_tiles, product, tile, x, weight, out=out, bulk_out=bulk, bias=bias, addend=as_rows(residual, len(w)),
        a=rows_source(a, tile.m, tile, bulk), w=halves or rows_source(w, tile.n, tile, bulk),
        w_extra=rows_source(w, tile.extra, tile, bulk), gain=to and to.gain, K=depth, GEGLU=geglu, BULK=bulk,
        GELU=gelu, gate=dense(gate), gate_rows=1 if gate is None else rows // len(gate),
    )  # fmt: skip
    return Quantized(out, None, x.dtype) if to else out


def _by_cublas(a: Tensor, w: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    if not gelu:
        return F.linear(a, w, bias)
    return torch._addmm_activation(w.new_zeros(len(w)) if bias is None else bias, a, w.T, use_gelu=True)


def _gated(y: Tensor, gate: Tensor | None, residual: Tensor | None) -> Tensor:
    """In place."""
    if residual is None:
        return y if gate is None else y.mul_(gate)
    residual = residual.reshape(y.shape)
    return y.add_(residual) if gate is None else torch.addcmul(residual, y, gate, out=y)


def rows_source(matrix: Tensor, rows: int, tile: tiles.Tile, bulk: bool) -> Any:
    """What `load_rows` takes, to load so many rows a step."""
    if not rows:
        return None
    return in_blocks(matrix, [rows, tile.k // matrix.element_size()]) if bulk else matrix


@triton.jit
def load_rows(
    matrix: Value, top: Value, k: Value, rows: Value, K: Value, BR: tl.constexpr, BK: tl.constexpr, BULK: tl.constexpr
) -> Value:
    """A block of a row-major matrix, zero outside it: by Hopper's bulk copy engine, or through pointers."""
    if BULK:
        block = matrix.load([top, k])
    else:
        row, column = top + tl.arange(0, BR), k + tl.arange(0, BK)
        inside = (row < rows)[:, None] & (column < K)[None, :]
        block = tl.load(matrix + row.to(tl.int64)[:, None] * K + column[None, :], inside, 0.0)
    return block


@triton.jit
def _load_halves(
    w: Value, top: Value, k: Value, N: Value, K: Value, BN: tl.constexpr, BK: tl.constexpr, BULK: tl.constexpr
) -> Value:
    """GEGLU's weights for BN / 2 values, then those for their gates."""
    if BULK:
        block = w.load([0, top, k]).reshape(BN, BK)
    else:
        row, column = top + tl.arange(0, BN) % (BN // 2), k + tl.arange(0, BK)
        at = (row + tl.arange(0, BN) // (BN // 2) * N).to(tl.int64)[:, None] * K + column[None, :]
        block = tl.load(w + at, (row < N)[:, None] & (column < K)[None, :], 0.0)
    return block


@triton.jit
def _gelu(x: Value) -> Value:
    # A fit of log2 of the normal distribution's tail. The result is within 1e-6 of erf's, for a third of the work.
    t = tl.abs(x)
    p = (((-4.968187074e-4 * t + 7.257746944e-3) * t - 5.228404860e-2) * t - 0.4594675306) * t - 1.1510401935
    return tl.maximum(x, 0.0) - t * tl.exp2(p * t - 1.0)


@triton.jit
def _activated(acc: Value, where: Value, scaling: Value, gate: Value, gate_rows: Value, GELU: tl.constexpr) -> Value:
    row, live, n, N = where
    y = rescale(acc, load_scales(*where, *scaling))
    if GELU:
        y = tl.fdiv(y, 1 + tl.exp2((-0.1029432396 * y * y - 2.3022081981) * y))  # (1 + tanh(u)) / 2 is sigmoid(2u)
    if gate is not None:
        y *= tl.load(gate + (row // gate_rows * N)[:, None] + n[None, :], live[:, None] & (n < N)[None, :])
    return y


@triton.jit(do_not_specialize=["M", "run", "addend_rows", "gate_rows"])
def linear_tiles(
    a: Value, w: Value, w_extra: Value, out: Value, M: Value, N: Value, K: Value, gain: Value,
    gate: Value, gate_rows: Value,
    w_scale: Value, x_scale: Value, run: Value, bias: Value, biases: Value,
    addend: Value, addend_rows: Value, addend_stride: Value,
    out_map: Value, out_extra: Value, addend_map: Value, addend_extra: Value,
    GEGLU: tl.constexpr, GELU: tl.constexpr, BULK: tl.constexpr, INT8: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, EXTRA: tl.constexpr, BK: tl.constexpr, EARLY: tl.constexpr, SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = BN // 2 if GEGLU else BN + EXTRA
    SUM: tl.constexpr = tl.int32 if INT8 else tl.float32
    down, across = tl.cdiv(M, BM), tl.cdiv(N, WIDTH)
    i, j = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, down, across, 16)
    top, left = i * BM, j * WIDTH
    row, n = top + tl.arange(0, BM), left + tl.arange(0, WIDTH if GEGLU else BN)

    acc, extra = tl.zeros((BM, BN), SUM), tl.zeros((BM, EXTRA if EXTRA else 16), SUM)
    where, beside = (row, row < M, n, N), (row, row < M, left + BN + tl.arange(0, extra.shape[1]), N)
    scaling, adding = (w_scale, x_scale, run, bias, biases), (addend, 1, addend_stride)
    GATED: tl.constexpr = gate is not None
    ACTIVATED: tl.constexpr = GELU or GATED
    scaling_left = (None, None, run, None, biases) if ACTIVATED else scaling
    terms = load_terms(where, beside, scaling_left, adding) if EARLY else None
    first, last = k_range(tl.cdiv(K, BK))
    for step in range(first, last):
        k = step * BK
        x = load_rows(a, top, k, M, K, BM, BK, BULK)
        y = _load_halves(w, left, k, N, K, BN, BK, BULK) if GEGLU else load_rows(w, left, k, N, K, BN, BK, BULK)
        if EXTRA:  # the small product first: the large one keeps the tensor cores busy until the next step
            extra = tl.dot(x, load_rows(w_extra, left + BN, k, N, K, EXTRA, BK, BULK).T, extra, out_dtype=SUM)
        acc = tl.dot(x, y.T, acc, out_dtype=SUM)

    if GEGLU:
        values, gates = acc.reshape(BM, 2, WIDTH).permute(0, 2, 1).split()
        result = _gelu(rescale(gates, load_scales(row, row < M, N + n, 2 * N, *scaling)))
        result *= rescale(values, load_scales(*where, *scaling))
        if gain is not None:
            result *= tl.load(gain + n, n < N, 0.0)[None, :]
        store(rounded_for(out, result), *where, out, out_map, (top, left))
    else:
        if ACTIVATED:
            acc = _activated(acc, where, scaling, gate, gate_rows, GELU)
            extra = _activated(extra, beside, scaling, gate, gate_rows, GELU)
        maps = (out_map, out_extra, addend_map, addend_extra)
        finish(acc, extra, where, beside, terms, scaling_left, adding, out, M, maps, (top,), left, EXTRA, SPLIT, GATED)
