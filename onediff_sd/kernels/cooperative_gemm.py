"""Hopper's GEMM for layers whose tiles fill the GPU once: warp-specialized, in Gluon.

A program has one tile of 128 x (128 + 32). Its producer warp keeps a ring of shared-memory stages full by
TMA, and then fetches the residual. Its two consumer warpgroups take 64 rows each. With one tile an SM nothing
can hide an epilogue, so all that it reads is loaded while the main loop runs.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from onediff_sd.kernels.epilogue import VARYING, Epilogue, Output, Region, activated, load_terms
from onediff_sd.kernels.jit.hopper import (
    Ring,
    acquire,
    barriers,
    buffers,
    claim,
    descriptor,
    new_ring,
    release,
    tma_load,
    tma_store,
    wait_for_inputs,
)
from onediff_sd.kernels.jit.language import Value, cdiv
from onediff_sd.kernels.jit.launch import launch

ROWS = gl.constexpr(64)  # of one consumer
COLUMNS = gl.constexpr(128)
EXTRA = gl.constexpr(32)
STEP_BYTES = gl.constexpr(128)
STAGES = gl.constexpr(5)


def launch_cooperative(x: Tensor, weight: Tensor, epilogue: Epilogue, out: Tensor, gelu: bool) -> None:
    """`x` is [M, K], `weight` is [N, K], and `out` and any addend are [M, N]. All rows are aligned for TMA."""
    step = STEP_BYTES.value // x.element_size()
    blocks = [
        None if matrix is None else descriptor(matrix, ROWS.value, columns.value)
        for matrix in (out, epilogue.addend)
        for columns in (COLUMNS, EXTRA)
    ]
    launch(
        linear_cooperative,
        (cdiv(len(weight), COLUMNS.value + EXTRA.value), cdiv(len(x), 2 * ROWS.value)),
        x=descriptor(x, 2 * ROWS.value, step),
        weight=descriptor(weight, COLUMNS.value, step),
        extra_weight=descriptor(weight, EXTRA.value, step),
        steps=cdiv(x.shape[1], step),
        epilogue=epilogue,
        output=Output(out, *out.shape, *blocks),
        GELU=gelu,
    )


class Stages(NamedTuple):
    """Inside the kernel: the operands in shared memory."""

    x: Value
    weight: Value
    extra_weight: Value
    ring: Ring
    steps: Value


class Staging(NamedTuple):
    """Inside the kernel: where each consumer finds its residual, and leaves its result."""

    main: Value
    extra: Value
    full: Value  # a barrier


@gluon.jit
def _corner(WHO: gl.constexpr) -> Value:
    return (2 * gl.program_id(1) + WHO) * ROWS, gl.program_id(0) * (COLUMNS + EXTRA)


@gluon.jit
def _produce(x: Value, weight: Value, extra_weight: Value, stages: Stages, staging: Staging, output: Output) -> None:
    top, left = _corner(0)
    if x.dtype != gl.int8:
        wait_for_inputs()
    for step in range(stages.steps):
        stage, full = claim(stages.ring, step, (2 * ROWS + COLUMNS + EXTRA) * STEP_BYTES)
        k = step * x.block_shape[1]
        tma_load(weight, [left, k], full, stages.weight.index(stage))
        tma_load(extra_weight, [left + COLUMNS, k], full, stages.extra_weight.index(stage))
        if step == 0:
            wait_for_inputs()
        tma_load(x, [top, k], full, stages.x.index(stage))
    if output.addend_tma is not None:
        mbarrier.expect(staging.full, 2 * (output.tma.block_type.nbytes + output.extra_tma.block_type.nbytes))
        for who in gl.static_range(2):
            tma_load(output.addend_tma, [top + who * ROWS, left], staging.full, staging.main.index(who))
            tma_load(
                output.extra_addend_tma, [top + who * ROWS, left + COLUMNS], staging.full, staging.extra.index(who)
            )


@gluon.jit
def _start(top: Value, left: Value, WIDTH: gl.constexpr, stages: Stages, epilogue: Epilogue, output: Output) -> Value:
    """An accumulator, its region and its terms."""
    INT8: gl.constexpr = stages.x.dtype == gl.int8
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 32 if INT8 else 16])
    rows = top + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    region = Region(rows, rows < output.M, left + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT)), output.N, top)
    return gl.zeros([ROWS, WIDTH], gl.int32 if INT8 else gl.float32, LAYOUT), region, load_terms(region, epilogue)


@gluon.jit
def _consume(
    stages: Stages, staging: Staging, epilogue: Epilogue, output: Output, WHO: gl.constexpr, GELU: gl.constexpr
) -> None:
    top, left = _corner(WHO)
    wait_for_inputs()
    acc, region, terms = _start(top, left, COLUMNS, stages, epilogue, output)
    extra_acc, extra_region, extra_terms = _start(top, left + COLUMNS, EXTRA, stages, epilogue, output)
    for step in range(stages.steps):
        stage = acquire(stages.ring, step)
        a = stages.x.index(stage).slice(WHO * ROWS, ROWS)
        extra_sum = hopper.warpgroup_mma(a, stages.extra_weight.index(stage).permute((1, 0)), extra_acc, is_async=True)
        main_sum = hopper.warpgroup_mma(a, stages.weight.index(stage).permute((1, 0)), acc, is_async=True)
        acc, extra_acc = hopper.warpgroup_mma_wait(2, deps=[main_sum, extra_sum])
        release(stages.ring, step - 1, step > 0)
    acc, extra_acc = hopper.warpgroup_mma_wait(0, deps=[acc, extra_acc])

    y = activated(acc, region, terms, epilogue, output.pointer, GELU)
    extra_y = activated(extra_acc, extra_region, extra_terms, epilogue, output.pointer, GELU)
    main = staging.main.index(WHO)
    extra = staging.extra.index(WHO)
    if output.addend_tma is not None:
        mbarrier.wait(staging.full, 0)
        y += main.load(y.type.layout)
        extra_y += extra.load(extra_y.type.layout)
    main.store(y.to(main.dtype))
    extra.store(extra_y.to(main.dtype))
    hopper.fence_async_shared()
    tma_store(output.tma, [top, left], main)
    tma_store(output.extra_tma, [top, left + COLUMNS], extra)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["steps", *VARYING])
def linear_cooperative(
    x: Value, weight: Value, extra_weight: Value, steps: Value, epilogue: Epilogue, output: Output, GELU: gl.constexpr
) -> None:
    """output[M, N] = epilogue(x[M, K] @ weight[N, K].T)."""
    ring = new_ring(STAGES, 2)
    stages = Stages(buffers(x, STAGES), buffers(weight, STAGES), buffers(extra_weight, STAGES), ring, steps)
    staging = Staging(buffers(output.tma, 2), buffers(output.extra_tma, 2), barriers(1, 1).index(0))
    gl.warp_specialize(
        [
            (_consume, (stages, staging, epilogue, output, gl.constexpr(0), GELU)),
            (_consume, (stages, staging, epilogue, output, gl.constexpr(1), GELU)),
            (_produce, (x, weight, extra_weight, stages, staging, output)),
        ],
        [4, 1],  # the warps of each partition after the first
        [232, 40],  # and their registers
    )
