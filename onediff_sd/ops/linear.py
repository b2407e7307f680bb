"""The matrix product of a Linear layer, at 8 or 16 bits, with its bias and a residual or GEGLU."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from onediff_sd.ops import tiles
from onediff_sd.ops.epilogue import finish, k_range, launch_product, load_scales, load_terms, rescale, rescaled, store
from onediff_sd.ops.int8 import Int8Weight, Quantized, round_to_int8, values_of
from onediff_sd.ops.launch import Value, admit_next, await_inputs, dense, empty, gpu_of, in_blocks, op
from onediff_sd.ops.quantize import quantize, written_for


def reference(
    x: Tensor | Quantized, weight: Tensor | Int8Weight, bias: Tensor | None,
    residual: Tensor | None = None, geglu: bool = False, to: Int8Weight | None = None,
) -> Tensor | Quantized:  # fmt: skip
    """`weight` may be a 1x1 convolution's, and `residual` any shape of the right size. `to` needs `geglu`."""
    y = rescaled(F.linear(values_of(x).float(), values_of(weight).flatten(1).float()), x, weight, bias)
    if geglu:
        value, gate = y.chunk(2, -1)
        return written_for(value * F.gelu(gate), to, x.dtype)
    return y.to(x.dtype) if residual is None else y.to(x.dtype) + residual.reshape(y.shape)


@op(reference)
def linear(
    x: Tensor | Quantized, weight: Tensor | Int8Weight, bias: Tensor | None,
    residual: Tensor | None = None, geglu: bool = False, to: Int8Weight | None = None,
) -> Tensor | Quantized:  # fmt: skip
    if to and not to.static:  # no program sees a whole row, so none knows its range
        return quantize(linear(x, weight, bias, geglu=geglu), to)
    a, w = dense(values_of(x)).view(-1, x.shape[-1]), dense(values_of(weight).flatten(1))
    if a.dtype == torch.float32:
        return reference(x, weight, bias, residual, geglu, to)
    (rows, depth), gpu = a.shape, gpu_of(a.device)
    out = empty((*x.shape[:-1], len(w) // 2 if geglu else len(w)), torch.int8 if to else x.dtype, a.device)
    tile = tiles.for_linear(gpu, rows, len(w), depth, a.element_size(), geglu)
    bulk = gpu.hopper and depth * a.element_size() % 16 == 0

    def source(matrix: Tensor, block_rows: int) -> Tensor | TensorDescriptor | None:
        if not block_rows:
            return None
        return in_blocks(matrix, [block_rows, tile.k]) if bulk else matrix

    halves = in_blocks(w.unflatten(0, (2, -1)), [2, tile.n // 2, tile.k]) if geglu and bulk else None
    launch_product(
        linear_tiles, tile, triton.cdiv(rows, tile.m), x, weight, out, bias=bias, residual=residual,
        a=source(a, tile.m), w=halves or source(w, tile.n), w_extra=source(w, tile.extra), gain=to and to.gain,
        patch=(tile.m,) if bulk else None, K=depth, BM=tile.m, GEGLU=geglu, BULK=bulk,
    )  # fmt: skip
    return Quantized(out, None, x.dtype) if to else out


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


@triton.jit(do_not_specialize=["M", "run", "sample_rows"])
def linear_tiles(
    a: Value, w: Value, w_extra: Value, out: Value, M: Value, N: Value, K: Value, w_scale: Value, x_scale: Value,
    run: Value, bias: Value, shift: Value, sample_rows: Value, shift_stride: Value, residual: Value, gain: Value,
    out_map: Value, out_extra: Value, residual_map: Value, residual_extra: Value,
    BM: tl.constexpr, BN: tl.constexpr, EXTRA: tl.constexpr, BK: tl.constexpr, EARLY: tl.constexpr,
    INT8: tl.constexpr, GEGLU: tl.constexpr, BULK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = BN // 2 if GEGLU else BN + EXTRA
    SUM: tl.constexpr = tl.int32 if INT8 else tl.float32
    down, across = tl.cdiv(M, BM), tl.cdiv(N, WIDTH)
    i, j = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, down, across, 16)
    top, left = i * BM, j * WIDTH
    acc, extra = tl.zeros((BM, BN), SUM), tl.zeros((BM, EXTRA if EXTRA else 16), SUM)
    row = top + tl.arange(0, BM)
    live = row < M
    n, n_extra = left + tl.arange(0, WIDTH if GEGLU else BN), left + BN + tl.arange(0, extra.shape[1])

    first, last = k_range(tl.cdiv(K, BK))
    await_inputs(OVERLAP)
    if OVERLAP == 3:
        admit_next(1)
    scaling, adding = (w_scale, x_scale, run, bias), (shift, sample_rows, shift_stride, residual)
    terms = load_terms(row, live, n, n_extra, N, scaling, adding) if EARLY else None
    for step in range(first, last):
        x = load_rows(a, top, step * BK, M, K, BM, BK, BULK)
        if GEGLU:
            y = _load_halves(w, left, step * BK, N, K, BN, BK, BULK)
        else:
            y = load_rows(w, left, step * BK, N, K, BN, BK, BULK)
        if EXTRA:
            z = load_rows(w_extra, left + BN, step * BK, N, K, EXTRA, BK, BULK)
        acc = tl.dot(x, y.T, acc, out_dtype=SUM)
        if EXTRA:
            extra = tl.dot(x, z.T, extra, out_dtype=SUM)
    admit_next(OVERLAP)

    if GEGLU:
        values, gates = acc.reshape(BM, 2, WIDTH).permute(0, 2, 1).split()
        result = _gelu(rescale(gates, load_scales(row, live, N + n, 2 * N, *scaling)))
        result *= rescale(values, load_scales(row, live, n, N, *scaling))
        if gain is not None:
            result = round_to_int8(result * tl.load(gain + n, n < N, 0.0)[None, :])
        store(result.to(out.dtype.element_ty), row, live, n, out, N, out_map, (top, left))
    else:
        finish(acc, extra, terms, row, live, n, n_extra, out, M, N, scaling, adding, (out_map, out_extra, residual_map, residual_extra), (top,), left, EXTRA)
