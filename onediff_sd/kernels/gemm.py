"""What the linear layer's and the convolution's GEMMs share: their launch, their loads, and split-K."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from onediff_sd.kernels import tiles
from onediff_sd.kernels.epilogue import (
    VARYING,
    Epilogue,
    Output,
    Region,
    activated,
    arrived,
    load_addend,
    load_terms,
    plus_addend,
    store,
)
from onediff_sd.kernels.int8 import FP8, Activation, Int8Weight, Quantized, Weight, scale_of
from onediff_sd.kernels.jit.gpu import Gpu, has_gluon
from onediff_sd.kernels.jit.language import TensorDescriptor, Value, cdiv, jit, tl
from onediff_sd.kernels.jit.launch import dense, dense_slices, empty, launch, tma_descriptor
from onediff_sd.kernels.jit.prologue import make_way
from onediff_sd.kernels.jit.variant import Kernel

CONSUMER_ROWS = 64  # of one warpgroup, in `cooperative_gemm`
PERSISTENT_SIDE = 128  # of the smallest tile in `persistent_gemm`, and the pixels of its patches
PERSISTENT_TILES = 2.0  # for each SM, from which that kernel is faster


def epilogue_of(
    x: Activation,
    weight: Weight,
    out: Tensor,
    bias: Tensor | None,
    addend: Tensor | None = None,
    gate: Tensor | None = None,
) -> Epilogue:
    """`addend` has a row for each of the output's, or for each sample. `gate` has one for each sample."""
    columns = out.shape[-1]
    rows = out.numel() // columns
    x_scale = scale_of(x)
    x_zero = x.zero if isinstance(x, Quantized) else None
    addend = None if addend is None else dense_slices(addend.reshape(-1, columns))
    gate = None if gate is None else dense_slices(gate)
    return Epilogue(
        x_scale=x_scale,
        x_zero=x_zero,
        rows_per_scale=1 if x_scale is None else rows // len(x_scale),
        w_scale=scale_of(weight),
        w_sums=weight.sums if isinstance(weight, Int8Weight) and x_zero is not None else None,
        bias=out.new_empty(0, dtype=x.dtype) if bias is None else dense(bias),
        has_bias=int(bias is not None),
        gate=gate,
        rows_per_gate=1 if gate is None else rows // len(gate),
        gate_stride=columns if gate is None else gate.stride(0),
        addend=addend,
        rows_per_addend=1 if addend is None else rows // len(addend),
        addend_stride=columns if addend is None else addend.stride(0),
    )


def launch_gemm(
    kernel: Kernel,
    gemm: tiles.Gemm,
    tile: tiles.Tile,
    operands: torch.dtype,
    epilogue: Epilogue,
    out: Tensor,
    tma_output: bool,
    **arguments: Any,
) -> None:
    arguments |= {
        "warps": tile.warps,
        "stages": tile.stages,
        "registers": tile.registers,
        "INT8": operands == torch.int8,
        "BLOCK_M": tile.m,
        "BLOCK_N": tile.n,
        "EXTRA_N": tile.extra,
        "BLOCK_K": tile.k // operands.itemsize,
        "PRELOAD": tile.preload,
        "SPLIT_K": tile.splits > 1,
    }
    grid = (tiles.programs(tile, gemm), tile.splits)
    with output_of(gemm, tile, operands, epilogue, out) as (epilogue, output):
        if tma_output and tile.splits == 1 and output.N * out.element_size() % 16 == 0:
            patch = tiles.block(tile.m, gemm.shape)
            widths = (tile.n // 2 if gemm.geglu else tile.n, tile.extra)
            ahead = None if tile.preload else epilogue
            output = with_descriptors(output, ahead, gemm.shape, patch, widths, tma_descriptor)
        launch(kernel, grid, epilogue=epilogue, output=output, **arguments)


def suits_gluon(gpu: Gpu, gemm: tiles.Gemm, out: Tensor) -> bool:
    """Those kernels read and write by TMA alone."""
    aligned = gemm.depth % 16 == 0 and out.shape[-1] * out.element_size() % 16 == 0
    return has_gluon(gpu) and aligned and out.element_size() <= 2


def persists(gpu: Gpu, gemm: tiles.Gemm, x: Tensor, out: Tensor) -> bool:
    """Whether `persistent_gemm` takes this GEMM: it needs several tiles for each SM, to hide their epilogues."""
    count = cdiv(gemm.rows, PERSISTENT_SIDE) * cdiv(gemm.columns, PERSISTENT_SIDE)
    enough = count >= PERSISTENT_TILES * gpu.sms and gemm.columns >= PERSISTENT_SIDE
    return enough and x.dtype == torch.int8 and suits_gluon(gpu, gemm, out)


def cooperates(gpu: Gpu, gemm: tiles.Gemm, tile: tiles.Tile, x: Tensor, out: Tensor) -> bool:
    """Whether `cooperative_gemm` takes this tile. Where programs share an SM, they hide each other's waits."""
    alone = tiles.programs(tile, gemm) * tile.splits <= gpu.sms
    return alone and not gemm.geglu and x.dtype != FP8 and suits_gluon(gpu, gemm, out)


@contextlib.contextmanager
def output_of(
    gemm: tiles.Gemm, tile: tiles.Tile, operands: torch.dtype, epilogue: Epilogue, out: Tensor
) -> Iterator[tuple[Epilogue, Output]]:
    """For the launch inside. With split-K, each split writes its sums, and `sum_splits` adds them in order."""
    output = Output(out, gemm.rows, out.shape[-1])
    if tile.splits == 1:
        yield epilogue, output
        return
    dtype = torch.int32 if operands == torch.int8 else torch.float32
    sums = empty((tile.splits, output.M, output.N), dtype, out.device)
    yield Epilogue(), output._replace(pointer=sums)
    grid = (cdiv(output.M, 8), cdiv(output.N, 128))
    launch(sum_splits, grid, sums=sums, splits=tile.splits, epilogue=epilogue, output=output, BLOCK_M=8, BLOCK_N=128)


def with_descriptors(
    output: Output,
    epilogue: Epilogue | None,
    shape: Sequence[int],
    patch: Sequence[int],
    widths: tuple[int, int],
    describe: Callable[..., object],
) -> Output:
    """For the output, and for the epilogue's addend. `describe` takes a tensor and its block.

    A block is a `patch` of the rows' `shape`, and has the width of the main accumulator or of the extra one.
    """
    width, extra = widths

    def descriptor(tensor: Tensor | None, columns: int) -> object:
        if tensor is None or not columns:
            return None
        return describe(tensor.view(*shape, output.N), [*patch, columns])

    addend = None
    if epilogue and epilogue.addend is not None:
        # A sample's row is read through strides of zero, so that one kernel serves both kinds of addend.
        addend = epilogue.addend[:, None].expand(-1, epilogue.rows_per_addend, -1)
    return output._replace(
        tma=descriptor(output.pointer, width),
        extra_tma=descriptor(output.pointer, extra),
        addend_tma=descriptor(addend, width),
        extra_addend_tma=descriptor(addend, extra),
    )


def row_source(matrix: Tensor, rows: int, tile: tiles.Tile, tma: bool) -> Tensor | TensorDescriptor | None:
    """What `load_rows` takes, to load so many rows a step."""
    if not rows:
        return None
    return tma_descriptor(matrix, [rows, tile.k // matrix.element_size()]) if tma else matrix


@jit
def load_rows(
    matrix: Value,
    top: Value,
    k: Value,
    height: Value,
    K: Value,
    ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
) -> Value:
    """The block at (top, k) of a row-major [height, K] matrix, with zeros outside it."""
    if TMA:
        block = matrix.load([top, k])
    else:
        rows = top + tl.arange(0, ROWS)
        columns = k + tl.arange(0, BLOCK_K)
        inside = (rows < height)[:, None] & (columns < K)[None, :]
        block = tl.load(matrix + rows.to(tl.int64)[:, None] * K + columns[None, :], inside, 0.0)
    return block


@jit
def split_range(steps: Value) -> Value:
    """This split's share of the steps along K."""
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    return steps * split // splits, steps * (split + 1) // splits


@jit(do_not_specialize=["splits", *VARYING])
def sum_splits(
    sums: Value, splits: Value, epilogue: Epilogue, output: Output, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    """Adds up `sums`, which is [splits, M, N], and applies the epilogue."""
    make_way()
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    region = Region(rows, rows < output.M, columns, output.N, None)
    terms = load_terms(region, epilogue)
    addend = load_addend(region, epilogue)
    inside = region.live[:, None] & (columns < output.N)[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), sums.dtype.element_ty)
    for first in range(0, splits, 4):
        for i in tl.static_range(4):  # four loads in flight
            split_rows = ((first + i) * output.M + rows)[:, None]
            offsets = split_rows * output.N + columns[None, :]
            acc += tl.load(sums + offsets, inside & (split_rows < splits * output.M), 0)
    y = activated(acc, region, arrived(terms), epilogue, output.pointer, False)
    store(plus_addend(y, region, addend, epilogue, None), region, output.pointer, None)
