"""A Linear layer's GEMM at 8 or 16 bits, with its bias, and GELU, GEGLU, a gate or a residual."""

from __future__ import annotations

import torch
from torch import Tensor

from onediff_sd.kernels import tiles
from onediff_sd.kernels.epilogue import (
    VARYING,
    Accumulator,
    Epilogue,
    Output,
    Region,
    finish,
    load_addend,
    load_terms,
    opened,
    rescale,
    rescaled,
    store,
)
from onediff_sd.kernels.gemm import (
    cooperates,
    epilogue_of,
    launch_gemm,
    load_rows,
    persists,
    row_source,
    split_range,
)
from onediff_sd.kernels.int8 import Activation, Int8Weight, Quantized, Weight, rounded_for, values_of
from onediff_sd.kernels.jit.gpu import Gpu, gpu_of
from onediff_sd.kernels.jit.language import Value, jit, tl
from onediff_sd.kernels.jit.launch import dense, empty, tma_descriptor
from onediff_sd.kernels.jit.op import op
from onediff_sd.kernels.jit.prologue import make_way
from onediff_sd.kernels.quantize import quantize, written_for

aten = torch.ops.aten

# At 16 bits cuBLAS is faster where there is nothing to fuse, from so many elements in the weight and the output.
CUBLAS_ELEMENTS = 3 << 19
CUBLAS_STREAMED = 1 << 26  # and from so many in the weight alone, which it reads from memory a fifth faster
# From so many multiplications, in sums so long, it is faster even with a second kernel for the epilogue.
CUBLAS_MULTIPLICATIONS = 1 << 36
CUBLAS_DEPTH = 2048
PERSISTENT_GEGLU_DEPTH = 512  # a shorter main loop cannot hide the other consumer's GEGLU


def reference(
    x: Activation,
    weight: Weight,
    bias: Tensor | None,
    residual: Tensor | None = None,
    geglu: bool = False,
    to: Int8Weight | None = None,
    gelu: bool = False,
    gate: Tensor | None = None,
) -> Activation:
    """`weight` may be a 1x1 convolution's, and `residual` any shape of the right size.

    `to` is the layer that GEGLU's result is quantized for. `gelu` is the form with tanh. `gate` is a factor
    of [batch, 1, outputs], and its product is added unrounded.
    """
    sums = aten.linear(values_of(x).float(), values_of(weight).flatten(1).float())
    y = rescaled(sums, x, weight, bias)
    if geglu:
        values, gates = y.chunk(2, -1)
        return written_for(values * aten.gelu(gates), to, x.dtype)
    y = aten.gelu(y, approximate="tanh") if gelu else y
    y = y.to(x.dtype) if gate is None else y * gate
    return (y if residual is None else y + residual.reshape(y.shape)).to(x.dtype)


@op(reference)
def linear(
    x: Activation,
    weight: Weight,
    bias: Tensor | None,
    residual: Tensor | None = None,
    geglu: bool = False,
    to: Int8Weight | None = None,
    gelu: bool = False,
    gate: Tensor | None = None,
) -> Activation:
    if to and not to.static:  # no program sees a whole row, so none knows its range
        return quantize(values_of(linear(x, weight, bias, geglu=geglu)), to)
    if values_of(x).dtype == torch.float32:
        return reference(x, weight, bias, residual, geglu, to, gelu, gate)
    rows = dense(values_of(x)).view(-1, x.shape[-1])
    matrix = dense(values_of(weight).flatten(1))
    linear_epilogue = not (geglu or gelu) and gate is None
    if not geglu and _suits_cublas(rows, matrix, bare=linear_epilogue and residual is None):
        y = _by_cublas(rows, matrix, bias, gelu).view(*x.shape[:-1], len(matrix))
        return _gated(y, gate, residual)

    outputs = len(matrix) // 2 if geglu else len(matrix)
    out = empty((*x.shape[:-1], outputs), to.values.dtype if to else x.dtype, x.device)
    gpu = gpu_of(x.device)
    gemm = tiles.Gemm((len(rows),), len(matrix), rows[0].nbytes, geglu=geglu, splittable=linear_epilogue)
    tma = gpu.hopper and gemm.depth % 16 == 0
    epilogue = epilogue_of(x, weight, out, bias, residual, gate)
    if _suits_persistent(gpu, gemm, rows, out):
        from onediff_sd.kernels.persistent_gemm import launch_persistent  # only these need Gluon

        launch_persistent(rows, matrix, gemm, epilogue, out, gelu=gelu, next_gain=to.gain if to else None)
        return Quantized(out, None, x.dtype) if to else out
    tile = tiles.choose(gpu, gemm)
    if cooperates(gpu, gemm, tile, rows, out):
        from onediff_sd.kernels.cooperative_gemm import launch_cooperative

        launch_cooperative(rows, matrix, gemm, tile, epilogue, out, gelu=gelu)
        return out

    if geglu and tma:
        weights = tma_descriptor(matrix.unflatten(0, (2, -1)), [2, tile.n // 2, tile.k // rows.element_size()])
    else:
        weights = row_source(matrix, tile.n, tile, tma)
    launch_gemm(
        linear_gemm,
        gemm,
        tile,
        rows.dtype,
        epilogue,
        out,
        tma_output=tma,
        x=row_source(rows, tile.m, tile, tma),
        weight=weights,
        extra_weight=row_source(matrix, tile.extra, tile, tma),
        K=rows.shape[1],
        next_gain=to and to.gain,
        GEGLU=geglu,
        GELU=gelu,
        TMA=tma,
    )
    return Quantized(out, None, x.dtype) if to else out


def _suits_cublas(rows: Tensor, matrix: Tensor, bare: bool) -> bool:
    wide = min(matrix.numel(), len(rows) * len(matrix)) >= CUBLAS_ELEMENTS
    huge = len(rows) * matrix.numel() >= CUBLAS_MULTIPLICATIONS and rows.shape[1] >= CUBLAS_DEPTH
    streamed = matrix.numel() >= CUBLAS_STREAMED
    return rows.element_size() == 2 and ((bare and (wide or streamed)) or huge)


def _suits_persistent(gpu: Gpu, gemm: tiles.Gemm, rows: Tensor, out: Tensor) -> bool:
    deep = not gemm.geglu or gemm.depth >= PERSISTENT_GEGLU_DEPTH
    return deep and persists(gpu, gemm, rows, out)


def _by_cublas(rows: Tensor, matrix: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    if not gelu:
        return aten.linear(rows, matrix, bias)
    bias = matrix.new_zeros(len(matrix)) if bias is None else bias
    return torch._addmm_activation(bias, rows, matrix.T, use_gelu=True)


def _gated(y: Tensor, gate: Tensor | None, residual: Tensor | None) -> Tensor:
    """In place."""
    if residual is None:
        return y if gate is None else y.mul_(gate)
    residual = residual.reshape(y.shape)
    return y.add_(residual) if gate is None else torch.addcmul(residual, y, gate, out=y)


@jit
def _load_geglu_rows(
    weight: Value,
    top: Value,
    k: Value,
    N: Value,
    K: Value,
    ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
) -> Value:
    """The weights of ROWS / 2 values, and below them those of their gates, which lie N rows further on."""
    if TMA:
        block = weight.load([0, top, k]).reshape(ROWS, BLOCK_K)
    else:
        outputs = top + tl.arange(0, ROWS) % (ROWS // 2)
        rows = outputs + tl.arange(0, ROWS) // (ROWS // 2) * N
        columns = k + tl.arange(0, BLOCK_K)
        inside = (outputs < N)[:, None] & (columns < K)[None, :]
        block = tl.load(weight + rows.to(tl.int64)[:, None] * K + columns[None, :], inside, 0.0)
    return block


@jit(do_not_specialize=VARYING)
def linear_gemm(
    x: Value,
    weight: Value,
    extra_weight: Value,
    K: Value,
    epilogue: Epilogue,
    next_gain: Value,
    output: Output,
    GEGLU: tl.constexpr,
    GELU: tl.constexpr,
    TMA: tl.constexpr,
    INT8: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EXTRA_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRELOAD: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> None:
    """output[M, N] = epilogue(x[M, K] @ weight[N, K].T), one tile a program and one split of K along axis 1.

    A tile is BLOCK_M rows of BLOCK_N + EXTRA_N columns, in two accumulators. With GEGLU it is one
    accumulator that holds BLOCK_N / 2 values and then their gates. The operands are TMA descriptors or
    pointers; `extra_weight` is `weight` again, in blocks of EXTRA_N rows.
    """
    WIDTH: tl.constexpr = BLOCK_N // 2 if GEGLU else BLOCK_N + EXTRA_N
    SUM: tl.constexpr = tl.int32 if INT8 else tl.float32
    M = output.M
    N = output.N
    across = tl.cdiv(N, WIDTH)
    # Programs that run together share 16 rows of tiles, and so find their operands in L2.
    i, j = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, tl.cdiv(M, BLOCK_M), across, 16)
    top = i * BLOCK_M
    left = j * WIDTH

    acc = tl.zeros((BLOCK_M, BLOCK_N), SUM)
    extra_acc = tl.zeros((BLOCK_M, EXTRA_N if EXTRA_N else 16), SUM)  # optimized away if there is none
    rows = top + tl.arange(0, BLOCK_M)
    region = Region(rows, rows < M, left + tl.arange(0, WIDTH if GEGLU else BLOCK_N), N, (top, left))
    extra_left = left + BLOCK_N
    extra_region = Region(rows, rows < M, extra_left + tl.arange(0, extra_acc.shape[1]), N, (top, extra_left))
    if not GEGLU:  # whose tiles have no registers to spare
        terms = load_terms(region, epilogue)
        extra_terms = load_terms(extra_region, epilogue)
    addend = load_addend(region, epilogue) if PRELOAD else None
    extra_addend = load_addend(extra_region, epilogue) if PRELOAD else None

    first, last = split_range(tl.cdiv(K, BLOCK_K))
    for step in range(first, last):
        k = step * BLOCK_K
        a = load_rows(x, top, k, M, K, BLOCK_M, BLOCK_K, TMA)
        if GEGLU:
            b = _load_geglu_rows(weight, left, k, N, K, BLOCK_N, BLOCK_K, TMA)
        else:
            b = load_rows(weight, left, k, N, K, BLOCK_N, BLOCK_K, TMA)
        if EXTRA_N:  # the small one first: the large one keeps the tensor cores busy until the next step
            extra_b = load_rows(extra_weight, extra_left, k, N, K, EXTRA_N, BLOCK_K, TMA)
            extra_acc = tl.dot(a, extra_b.T, extra_acc, out_dtype=SUM)
        acc = tl.dot(a, b.T, acc, out_dtype=SUM)

    make_way()
    if GEGLU:
        values, gates = acc.reshape(BLOCK_M, 2, WIDTH).permute(0, 2, 1).split()
        y = opened(gates, load_terms(region, epilogue, N), region, next_gain)
        y *= rescale(values, load_terms(region, epilogue))
        store(rounded_for(output.pointer, y), region, output.pointer, output.tma)
    else:
        main = Accumulator(acc, region, terms, addend)
        extra = Accumulator(extra_acc, extra_region, extra_terms, extra_addend)
        finish(main, extra, epilogue, output, EXTRA_N, SPLIT_K, GELU)
