"""Hopper's GEMM and convolution for tiles that each have an SM to themselves: warp-specialized, in Gluon.

No other program hides this one's waits, so they overlap here. The producer warp starts its TMA copies at once, keeps
a ring of shared-memory stages full, and then fetches the addend. A consumer warpgroup for each 64 rows loads its
epilogue's terms meanwhile. Tiles and splits are as in `linear_gemm`, but each consumer has a patch of its own.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from onediff_sd.kernels import tiles
from onediff_sd.kernels.epilogue import VARYING, Epilogue, Output, Region, activated, load_terms, store
from onediff_sd.kernels.gemm import CONSUMER_ROWS, output_of, with_descriptors
from onediff_sd.kernels.jit.hopper import (
    SHARED_BYTES,
    Ring,
    acquire,
    barriers,
    buffers,
    claim,
    descriptor,
    matrix,
    new_ring,
    release,
    sums_layout,
    tma_load,
    tma_store,
    wait_for_inputs,
)
from onediff_sd.kernels.jit.language import Value, cdiv
from onediff_sd.kernels.jit.launch import launch, stepping
from onediff_sd.kernels.patches import VARYING_GEOMETRY, Geometry, patch_corner, patch_rows

ROWS = gl.constexpr(CONSUMER_ROWS)
MAX_STAGES = 8
NO_GEOMETRY = Geometry._make([None] * len(Geometry._fields))


class Depth(NamedTuple):
    """A kernel's argument: how K is cut up."""

    channels: Value  # of one tap
    steps: Value
    split_steps: Value  # those that each split has at least


def launch_cooperative(
    x: Tensor,
    weight: Tensor,
    gemm: tiles.Gemm,
    tile: tiles.Tile,
    epilogue: Epilogue,
    out: Tensor,
    geometry: Geometry = NO_GEOMETRY,
    gelu: bool = False,
) -> None:
    """`x` is [M, K] and `weight` is [N, K]. Given `geometry`, they are images and [N, tall, wide, channels]."""
    step = tile.k // x.element_size()
    steps = gemm.taps * cdiv(x.shape[-1], step)
    columns = tile.n + tile.extra
    consumers = tile.m // CONSUMER_ROWS
    own = tile._replace(m=CONSUMER_ROWS)
    rows = descriptor(x, [*tiles.block(own.m, gemm.shape), step])
    staging = tile.m * columns * out.element_size()
    with output_of(gemm, tile, x.dtype, epilogue, out) as (epilogue, output):
        across = cdiv(output.N, columns)
        launch(
            cooperative_gemm,
            (cdiv(tiles.programs(own, gemm) // across, consumers), across, tile.splits),
            x=rows if geometry is NO_GEOMETRY else stepping(rows, geometry.stride),
            weight=descriptor(weight.flatten(1), [tile.n, step]),
            extra_weight=descriptor(weight.flatten(1), [tile.extra, step]) if tile.extra else None,
            depth=Depth(x.shape[-1], steps, steps // tile.splits),
            geometry=geometry,
            epilogue=epilogue,
            output=output if tile.splits > 1 else with_descriptors(output, epilogue, gemm, own, descriptor),
            TAPS=gemm.taps,
            WIDE=math.prod(weight.shape[2:-1]),
            GELU=gelu,
            CONSUMERS=consumers,
            STAGES=min(MAX_STAGES, (SHARED_BYTES - staging) // ((tile.m + columns) * tile.k)),
        )


class Part(NamedTuple):
    """Inside the kernel: what there is for each of a tile's one or two accumulators."""

    weight: Value
    stages: Value  # of that
    left: Value


class Shared(NamedTuple):
    """Inside the kernel."""

    x: Value  # each stage's consumers follow one another
    parts: Value
    ring: Ring
    staging: Value  # for each part, where each consumer finds its addend and leaves its result
    addend_full: Value  # a barrier
    first: Value  # of this split's steps
    steps: Value


@gluon.jit
def _corner(geometry: Geometry, WHO: gl.constexpr, CONSUMERS: gl.constexpr) -> Value:
    """Of a consumer's rows, in the descriptors' coordinates."""
    patch = gl.program_id(0) * CONSUMERS + WHO
    return (patch * ROWS,) if geometry.height is None else patch_corner(patch, geometry, ROWS)


@gluon.jit
def _produce(
    x: Value,
    shared: Shared,
    depth: Depth,
    geometry: Geometry,
    output: Output,
    TAPS: gl.constexpr,
    WIDE: gl.constexpr,
    CONSUMERS: gl.constexpr,
) -> None:
    corners: Value = ()
    for who in gl.static_range(CONSUMERS):
        corners += (_corner(geometry, who, CONSUMERS),)
    parts = shared.parts
    EXTRA_BYTES: gl.constexpr = parts[1].weight.block_type.nbytes if len(parts) > 1 else 0
    wait_for_inputs()
    for step in range(shared.steps):
        tap = (shared.first + step) % TAPS
        channel = (shared.first + step) // TAPS * x.block_shape[-1]
        stage, full = claim(
            shared.ring, step, CONSUMERS * x.block_type.nbytes + parts[0].weight.block_type.nbytes + EXTRA_BYTES
        )
        for index in gl.static_range(len(parts)):
            # Past a tap's last channel this reads the next tap's weights, which meet zeros.
            tma_load(
                parts[index].weight,
                [parts[index].left, tap * depth.channels + channel],
                full,
                parts[index].stages.index(stage),
            )
        for who in gl.static_range(CONSUMERS):
            corner = corners[who]
            if geometry.height is not None:
                corner = (
                    corner[0],
                    corner[1] * geometry.stride + tap // WIDE - geometry.padding,
                    corner[2] * geometry.stride + tap % WIDE - geometry.padding,
                )
            tma_load(x, corner + (channel,), full, shared.x.index(stage * CONSUMERS + who))  # noqa: RUF005

    if output.addend_tma is not None:
        EXTRA_ADDEND: gl.constexpr = output.extra_tma.block_type.nbytes if len(parts) > 1 else 0
        mbarrier.expect(shared.addend_full, CONSUMERS * (output.tma.block_type.nbytes + EXTRA_ADDEND))
        for who in gl.static_range(CONSUMERS):
            for index in gl.static_range(len(parts)):
                addend = output.extra_addend_tma if index else output.addend_tma
                tma_load(
                    addend, corners[who] + (parts[index].left,), shared.addend_full, shared.staging[index].index(who)
                )


@gluon.jit
def _region(part: Part, corner: Value, geometry: Geometry, output: Output) -> Region:
    WIDTH: gl.constexpr = part.stages.shape[1]
    LAYOUT: gl.constexpr = sums_layout(WIDTH, part.stages.dtype)
    own = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    if geometry.height is None:
        rows = corner[0] + own
        live = rows < output.M
    else:
        rows, live = patch_rows(corner, own, geometry, output.M)
    columns = part.left + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    return Region(rows, live, columns, output.N, corner + (part.left,))  # noqa: RUF005


@gluon.jit
def _waited(products: Value, PENDING: gl.constexpr) -> Value:
    sums = warpgroup_mma_wait(PENDING, deps=products)
    return (sums,) if len(products) == 1 else sums


@gluon.jit
def _multiply(shared: Shared, WHO: gl.constexpr, CONSUMERS: gl.constexpr) -> Value:
    """Each part's sums. A step's `wgmma` run on into the next step."""
    parts = shared.parts
    sums = [_zeros(part.stages) for part in parts]
    for step in range(shared.steps):
        stage = acquire(shared.ring, step)
        a = matrix(shared.x, stage * CONSUMERS + WHO)
        products: Value = ()
        for index in gl.static_range(len(parts)):
            products += (
                warpgroup_mma(a, parts[index].stages.index(stage).permute((1, 0)), sums[index], is_async=True),
            )
        sums = _waited(products, len(parts))
        release(shared.ring, step - 1, step > 0)
    return _waited(sums, 0)


@gluon.jit
def _zeros(weights: Value) -> Value:
    WIDTH: gl.constexpr = weights.shape[1]
    return gl.zeros(
        [ROWS, WIDTH], gl.int32 if weights.dtype == gl.int8 else gl.float32, sums_layout(WIDTH, weights.dtype)
    )


@gluon.jit
def _consume(
    shared: Shared,
    geometry: Geometry,
    epilogue: Epilogue,
    output: Output,
    GELU: gl.constexpr,
    WHO: gl.constexpr,
    CONSUMERS: gl.constexpr,
) -> None:
    PARTS: gl.constexpr = len(shared.parts)
    corner = _corner(geometry, WHO, CONSUMERS)
    wait_for_inputs()
    regions = [_region(part, corner, geometry, output) for part in shared.parts]
    terms = [load_terms(region, epilogue) for region in regions]
    sums = _multiply(shared, WHO, CONSUMERS)

    if output.tma is None:  # one split of several
        own = output.pointer + gl.program_id(2).to(gl.int64) * output.M * output.N
        for index in gl.static_range(PARTS):
            store(sums[index], regions[index], own, None)
    else:
        if output.addend_tma is not None:
            mbarrier.wait(shared.addend_full, 0)
        for index in gl.static_range(PARTS):
            y = activated(sums[index], regions[index], terms[index], epilogue, output.pointer, GELU)
            room = matrix(shared.staging[index], WHO)
            if output.addend_tma is not None:
                y += room.load(y.type.layout)
            room.store(y.to(room.dtype))
        fence_async_shared()
        for index in gl.static_range(PARTS):
            tma_store(
                output.extra_tma if index else output.tma, regions[index].corner, shared.staging[index].index(WHO)
            )
        tma.store_wait(0)


@gluon.jit(do_not_specialize=[*VARYING, *VARYING_GEOMETRY, *(f"depth.{size}" for size in Depth._fields)])
def cooperative_gemm(
    x: Value,
    weight: Value,
    extra_weight: Value,
    depth: Depth,
    geometry: Geometry,
    epilogue: Epilogue,
    output: Output,
    TAPS: gl.constexpr,
    WIDE: gl.constexpr,
    GELU: gl.constexpr,
    CONSUMERS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """The grid is the tiles down, the tiles across, and the splits of K. The TAPS lie WIDE to a line."""
    WIDTH: gl.constexpr = weight.block_shape[0]
    left = gl.program_id(1) * (WIDTH if extra_weight is None else WIDTH + extra_weight.block_shape[0])
    main = Part(weight, buffers(weight, STAGES), left)
    parts = (main,) if extra_weight is None else (main, Part(extra_weight, buffers(extra_weight, STAGES), left + WIDTH))
    staging: Value = () if output.tma is None else (buffers(output.tma, CONSUMERS),)
    if output.extra_tma is not None:
        staging += (buffers(output.extra_tma, CONSUMERS),)
    split = gl.program_id(2)
    longer = depth.steps - depth.split_steps * gl.num_programs(2)  # the splits that have one step more
    first = split * depth.split_steps + gl.minimum(split, longer)
    steps = depth.split_steps + (split < longer).to(gl.int32)
    ring = new_ring(STAGES, CONSUMERS)
    shared = Shared(buffers(x, STAGES * CONSUMERS), parts, ring, staging, barriers(1, 1).index(0), first, steps)
    gl.warp_specialize(
        [
            (_consume, (shared, geometry, epilogue, output, GELU, gl.constexpr(0), CONSUMERS)),
            (_produce, (x, shared, depth, geometry, output, TAPS, WIDE, CONSUMERS)),
            (_consume, (shared, geometry, epilogue, output, GELU, gl.constexpr(1), CONSUMERS)),
        ][: CONSUMERS + 1],
        [1, 4][:CONSUMERS],  # the warps of each partition after the first
        [40, 232][:CONSUMERS],  # and their registers
    )
