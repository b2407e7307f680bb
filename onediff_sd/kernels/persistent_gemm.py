"""Hopper's int8 GEMM for wide layers: persistent and warp-specialized, in Gluon.

One program stays on each SM. Its producer warp keeps a ring of shared-memory stages full by TMA. Its two
consumer warpgroups take 128 x 128 tiles in turn ("ping-pong"), so that one's epilogue runs while the
other has the tensor cores. That pays where an SM gets several tiles.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from onediff_sd.kernels.epilogue import (
    VARYING,
    Epilogue,
    Output,
    Region,
    activated,
    load_gate_terms,
    load_terms,
    opened,
    rescale,
)
from onediff_sd.kernels.int8 import rounded_for
from onediff_sd.kernels.jit.gpu import gpu_of
from onediff_sd.kernels.jit.hopper import (
    SHARED_BYTES,
    Ring,
    acquire,
    barriers,
    buffers,
    claim,
    descriptor,
    new_ring,
    release,
    sync_threads,
    tma_load,
    tma_store,
    wait_for_inputs,
)
from onediff_sd.kernels.jit.language import Value, cdiv
from onediff_sd.kernels.jit.launch import launch

TILE = gl.constexpr(128)  # rows, columns, and bytes of K a step
HALF = gl.constexpr(64)
GROUP = gl.constexpr(32)  # rows of tiles that share a column of weights, while their own rows stay in L2


def launch_persistent(
    x: Tensor, weight: Tensor, epilogue: Epilogue, next_gain: Tensor | None, out: Tensor, geglu: bool, gelu: bool
) -> None:
    """`x` is [M, K], `weight` is [N, K] or GEGLU's [2N, K], and `out` is [M, N]. All rows are aligned for TMA.

    An addend is [M, N] too. A gate is the same for all rows of a tile.
    """
    width = HALF.value if geglu else TILE.value
    tiles = cdiv(len(out), TILE.value) * cdiv(out.shape[1], width)
    staging = 2 * TILE.value * width * out.element_size()
    addend = None if epilogue.addend is None else descriptor(epilogue.addend, [TILE.value, width])
    launch(
        linear_persistent,
        (min(tiles, gpu_of(x.device).sms),),
        x=descriptor(x, [TILE.value, TILE.value]),
        weight=descriptor(weight, [HALF.value, TILE.value]),
        K=x.shape[1],
        epilogue=epilogue,
        next_gain=next_gain,
        output=Output(out, len(out), out.shape[1], tma=descriptor(out, [TILE.value, width]), addend_tma=addend),
        GEGLU=geglu,
        GELU=gelu,
        STAGES=(SHARED_BYTES - staging) // (2 * TILE.value**2),
    )


class Stages(NamedTuple):
    """Inside the kernel: the operands in shared memory."""

    x: Value  # [STAGES, TILE, TILE]
    weight: Value
    ring: Ring
    steps: Value  # along K, for one tile


@gluon.jit
def _tile_count(output: Output) -> Value:
    return gl.cdiv(output.M, TILE) * gl.cdiv(output.N, output.tma.block_shape[1])


@gluon.jit
def _corner(tile: Value, output: Output) -> Value:
    WIDTH: gl.constexpr = output.tma.block_shape[1]
    per_group = GROUP * gl.cdiv(output.N, WIDTH)
    first = tile // per_group * GROUP
    height = gl.minimum(gl.cdiv(output.M, TILE) - first, GROUP)
    return (first + tile % per_group % height) * TILE, tile % per_group // height * WIDTH


@gluon.jit
def _produce(x: Value, weight: Value, stages: Stages, output: Output, GEGLU: gl.constexpr) -> None:
    count = 0
    wait_for_inputs()
    for tile in range(gl.program_id(0), _tile_count(output), gl.num_programs(0)):
        top, left = _corner(tile, output)
        second = left + (output.N if GEGLU else HALF)  # the gates' weights, or the tile's other half
        for step in range(stages.steps):
            stage, full = claim(stages.ring, count, 2 * TILE * TILE)
            tma_load(weight, [left, step * TILE], full, stages.weight.index(stage).slice(0, HALF))
            tma_load(weight, [second, step * TILE], full, stages.weight.index(stage).slice(HALF, HALF))
            tma_load(x, [top, step * TILE], full, stages.x.index(stage))
            count += 1


@gluon.jit
def _multiply(stages: Stages, count: Value, others_turn: Value) -> Value:
    """One tile's main loop, from the ring's step `count` on. Each `wgmma` runs on into the next step."""
    acc = gl.zeros([TILE, TILE], gl.int32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 32]))
    for step in range(count, count + stages.steps):
        stage = acquire(stages.ring, step)
        b = stages.weight.index(stage).permute((1, 0))
        acc = hopper.warpgroup_mma_wait(1, deps=[hopper.warpgroup_mma(stages.x.index(stage), b, acc, is_async=True)])
        release(stages.ring, step - 1, step > count)
    mbarrier.arrive(others_turn)
    acc = hopper.warpgroup_mma_wait(0, deps=[acc])
    release(stages.ring, count + stages.steps - 1)
    return acc


@gluon.jit
def _write(y: Value, room: Value, addend_full: Value, phase: Value, output: Output, corner: Value) -> None:
    if output.addend_tma is None:
        tma.store_wait(0)  # for this consumer's last tile to leave its buffer
    else:
        mbarrier.wait(addend_full, phase)
        y += room.load(y.type.layout)
    room.store(y.to(room.dtype))
    hopper.fence_async_shared()
    tma_store(output.tma, corner, room)


@gluon.jit
def _consume(
    stages: Stages,
    turns: Value,
    staging: Value,
    addends_full: Value,
    epilogue: Epilogue,
    next_gain: Value,
    output: Output,
    WHO: gl.constexpr,
    GEGLU: gl.constexpr,
    GELU: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = output.tma.block_shape[1]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 32])
    wait_for_inputs()
    for tile in range(gl.program_id(0) + WHO * gl.num_programs(0), _tile_count(output), 2 * gl.num_programs(0)):
        done = tile // gl.num_programs(0)  # by both consumers
        top, left = _corner(tile, output)
        rows = top + gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT))
        region = Region(rows, rows < output.M, left + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT)), output.N, None)
        if GEGLU:  # its epilogue is long; a plain one was slower with its loads up here
            terms = load_terms(region, epilogue)
            gate_terms = load_gate_terms(region, epilogue)
        if output.addend_tma is not None:
            tma.store_wait(0)
            sync_threads()
            mbarrier.expect(addends_full.index(WHO), output.tma.block_type.nbytes)
            tma_load(output.addend_tma, [top, left], addends_full.index(WHO), staging.index(WHO))
        mbarrier.wait(turns.index(WHO), ((done // 2) & 1) ^ (1 - WHO))
        acc = _multiply(stages, done * stages.steps, turns.index(1 - WHO))

        if GEGLU:
            values, gates = acc.reshape(TILE, 2, HALF).permute(0, 2, 1).split()
            values = gl.convert_layout(values, LAYOUT, assert_trivial=True)
            gates = gl.convert_layout(gates, LAYOUT, assert_trivial=True)
            y = rounded_for(output.pointer, opened(gates, gate_terms, region, next_gain) * rescale(values, terms))
        else:
            y = activated(acc, region, load_terms(region, epilogue), epilogue, output.pointer, GELU, top)
        _write(y, staging.index(WHO), addends_full.index(WHO), (done // 2) & 1, output, [top, left])
    tma.store_wait(0)


@gluon.jit(do_not_specialize=VARYING)
def linear_persistent(
    x: Value,
    weight: Value,
    K: Value,
    epilogue: Epilogue,
    next_gain: Value,
    output: Output,
    GEGLU: gl.constexpr,
    GELU: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """output[M, N] = epilogue(x[M, K] @ weight[N, K].T). With GEGLU, a tile is 64 values and then their gates."""
    stages = Stages(buffers(x, STAGES), buffers(x, STAGES), new_ring(STAGES, 1), gl.cdiv(K, TILE))
    turns = barriers(2, 1)
    staging = buffers(output.tma, 2)
    full = barriers(2, 1)
    gl.warp_specialize(
        [
            (_consume, (stages, turns, staging, full, epilogue, next_gain, output, gl.constexpr(0), GEGLU, GELU)),
            (_consume, (stages, turns, staging, full, epilogue, next_gain, output, gl.constexpr(1), GEGLU, GELU)),
            (_produce, (x, weight, stages, output, GEGLU)),
        ],
        [4, 1],  # the warps of each partition after the first
        [232, 40],  # and their registers
    )
