"""Hopper's GEMM and convolution for tiles that each have an SM to themselves: warp-specialized, in Gluon.

No other program hides this one's waits, so they overlap here. The producer warp starts its TMA copies at once, keeps
a ring of shared-memory stages full, and then fetches the addend. A consumer warpgroup for each 64 rows loads its
epilogue's terms meanwhile. Tiles and splits are as in `linear_gemm`, but each consumer has a patch of its own.

A tile's columns are multiplied and stored in pieces, as in `persistent_gemm`: 128 + 32 of them are five pieces of 32.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from onediff_sd.kernels import tiles
from onediff_sd.kernels.epilogue import VARYING, Epilogue, Output, Region, activated, load_terms, store
from onediff_sd.kernels.gemm import CONSUMER_ROWS, output_of, with_descriptors
from onediff_sd.kernels.jit.hopper import (
    SHARED_BYTES,
    Ring,
    acquire,
    add_products,
    barriers,
    buffers,
    claim,
    descriptor,
    keep_to_the_end,
    matrix,
    new_ring,
    release,
    store_piece,
    sums_layout,
    tma_load,
    wait_for_inputs,
    waited,
    zero_sums,
)
from onediff_sd.kernels.jit.language import Value, cdiv
from onediff_sd.kernels.jit.launch import launch, several, stepping
from onediff_sd.kernels.jit.prologue import make_way
from onediff_sd.kernels.patches import NO_GEOMETRY, VARYING_GEOMETRY, Geometry, input_corner, patch_corner, patch_rows

ROWS = gl.constexpr(CONSUMER_ROWS)
MAX_PIECE = 64  # columns
MAX_STAGES = 8
MAX_PREFETCHED = 2 << 20  # bytes of weights; the first steps would queue behind more


class Depth(NamedTuple):
    """A kernel's argument: how K is cut up."""

    channels: Value  # of one tap
    steps: Value
    split_steps: Value  # those that each split has at least


class Prefetch(NamedTuple):
    """A kernel's argument: the weights, which are asked into L2 while the kernel before still runs."""

    pointer: Value
    share: Value  # bytes, for each program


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
    piece = tile.extra or min(tile.n, MAX_PIECE)
    consumers = tile.m // CONSUMER_ROWS
    patch = tiles.block(CONSUMER_ROWS, gemm.shape)
    rows = descriptor(x, [*patch, step])
    staging = tile.m * columns * out.element_size()
    with output_of(gemm, tile, x.dtype, epilogue, out) as (epilogue, output):
        grid = (cdiv(tiles.patches(CONSUMER_ROWS, gemm.shape), consumers), cdiv(output.N, columns), tile.splits)
        share = weight.nbytes // math.prod(grid) // 16 * 16 if weight.nbytes <= MAX_PREFETCHED else 0
        if tile.splits == 1:
            output = with_descriptors(output, epilogue, gemm.shape, patch, (piece, 0), descriptor)
        launch(
            cooperative_gemm,
            grid,
            registers=128 if consumers == 1 else None,  # half an SM's, so that it fits beside the kernel before
            x=rows if geometry is NO_GEOMETRY else stepping(rows, geometry.stride),
            weight=several(descriptor(weight.flatten(1), [piece, step]), columns // piece),
            prefetch=Prefetch(weight, share),
            depth=Depth(x.shape[-1], steps, steps // tile.splits),
            geometry=geometry,
            epilogue=epilogue,
            output=output,
            TAPS=gemm.taps,
            WIDE=math.prod(weight.shape[2:-1]),
            GELU=gelu,
            PIECES=columns // piece,
            CONSUMERS=consumers,
            STAGES=min(MAX_STAGES, (SHARED_BYTES - staging) // ((tile.m + columns) * tile.k)),
        )


class Shared(NamedTuple):
    """Inside the kernel."""

    x: Value  # each stage's consumers follow one another
    weight: Value  # and so do its pieces
    ring: Ring
    staging: Value  # for each piece: where each consumer finds its addend and leaves its result
    addend_full: Value  # a barrier
    first: Value  # of this split's steps
    steps: Value


@gluon.jit
def _corner(geometry: Geometry, WHO: gl.constexpr, CONSUMERS: gl.constexpr) -> Value:
    """Of a consumer's rows, in the descriptors' coordinates."""
    return patch_corner(gl.program_id(0) * CONSUMERS + WHO, geometry, ROWS)


@gluon.jit
def _left(shared: Shared, piece: Value, PIECES: gl.constexpr) -> Value:
    """A piece's first column."""
    return (gl.program_id(1) * PIECES + piece) * shared.weight.shape[1]


@gluon.jit
def _start_prefetch(prefetch: Prefetch) -> None:
    """By one thread. It needs no wait, since later writes reach L2 too."""
    CODE: gl.constexpr = (
        "{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 32; setp.gt.and.s32 p, $2, 0, p;"
        " @p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0"
    )
    program = (gl.program_id(2) * gl.num_programs(1) + gl.program_id(1)) * gl.num_programs(0) + gl.program_id(0)
    operands = [prefetch.pointer.to(gl.int64) + program * prefetch.share, prefetch.share]
    gl.inline_asm_elementwise(CODE, "=r,l,r", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def _produce(
    x: Value,
    weight: Value,
    shared: Shared,
    depth: Depth,
    geometry: Geometry,
    output: Output,
    TAPS: gl.constexpr,
    WIDE: gl.constexpr,
    PIECES: gl.constexpr,
    CONSUMERS: gl.constexpr,
) -> None:
    corners: Value = ()
    for who in gl.static_range(CONSUMERS):
        corners += (_corner(geometry, who, CONSUMERS),)
    wait_for_inputs()
    for step in range(shared.steps):
        tap = (shared.first + step) % TAPS
        channel = (shared.first + step) // TAPS * x.block_shape[-1]
        stage, full = claim(shared.ring, step, CONSUMERS * x.block_type.nbytes + PIECES * weight.block_type.nbytes)
        k = tap * depth.channels + channel  # past a tap's last channel lie the next tap's weights, which meet zeros
        tma_load(weight, [_left(shared, 0, PIECES), k], full, shared.weight.index(stage * PIECES))
        for who in gl.static_range(CONSUMERS):
            place = input_corner(corners[who], tap, channel, geometry, WIDE)
            tma_load(x, place, full, shared.x.index(stage * CONSUMERS + who))

    if output.addend_tma is not None:
        mbarrier.expect(shared.addend_full, CONSUMERS * PIECES * output.tma.block_type.nbytes)
        for piece in gl.static_range(PIECES):
            for who in gl.static_range(CONSUMERS):
                corner = corners[who] + (_left(shared, piece, PIECES),)
                tma_load(output.addend_tma, corner, shared.addend_full, shared.staging[piece].index(who))


@gluon.jit
def _regions(shared: Shared, corner: Value, geometry: Geometry, output: Output, PIECES: gl.constexpr) -> Value:
    """Of a consumer's pieces."""
    WIDTH: gl.constexpr = shared.weight.shape[1]
    LAYOUT: gl.constexpr = sums_layout(WIDTH, shared.weight.dtype)
    rows, live = patch_rows(corner, gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), geometry, output.M)
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    lefts: Value = ()
    for piece in gl.static_range(PIECES):
        lefts += (_left(shared, piece, PIECES),)
    return [Region(rows, live, left + columns, output.N, corner + (left,)) for left in lefts]  # noqa: RUF005


@gluon.jit
def _multiply(shared: Shared, WHO: gl.constexpr, PIECES: gl.constexpr, CONSUMERS: gl.constexpr) -> Value:
    """Each piece's sums. A step's `wgmma` run on into the next step."""
    sums = zero_sums(ROWS, shared.weight, PIECES)
    for step in range(shared.steps):
        stage = acquire(shared.ring, step)
        sums = add_products(sums, matrix(shared.x, stage * CONSUMERS + WHO), shared.weight, stage)
        release(shared.ring, step - 1, step > 0)
    return waited(sums, 0)


@gluon.jit
def _consume(
    shared: Shared,
    geometry: Geometry,
    epilogue: Epilogue,
    output: Output,
    GELU: gl.constexpr,
    WHO: gl.constexpr,
    PIECES: gl.constexpr,
    CONSUMERS: gl.constexpr,
) -> None:
    corner = _corner(geometry, WHO, CONSUMERS)
    wait_for_inputs()
    regions = _regions(shared, corner, geometry, output, PIECES)
    terms = [load_terms(region, epilogue) for region in regions]
    sums = _multiply(shared, WHO, PIECES, CONSUMERS)
    if geometry.height is None and output.tma is not None:  # what follows a convolution or a split only loses by it
        make_way()

    if output.tma is None:  # one split of several
        own = output.pointer + gl.program_id(2).to(gl.int64) * output.M * output.N
        for piece in gl.static_range(PIECES):
            store(sums[piece], regions[piece], own, None)
    else:
        if output.addend_tma is not None:
            mbarrier.wait(shared.addend_full, 0)
        for piece in gl.static_range(PIECES):
            y = activated(sums[piece], regions[piece], terms[piece], epilogue, output.pointer, GELU)
            store_piece(y, regions[piece].corner, shared.staging[piece].index(WHO), output)
        tma.store_wait(0)


@gluon.jit(do_not_specialize=[*VARYING, *VARYING_GEOMETRY, *(f"depth.{size}" for size in Depth._fields)])
def cooperative_gemm(
    x: Value,
    weight: Value,
    prefetch: Prefetch,
    depth: Depth,
    geometry: Geometry,
    epilogue: Epilogue,
    output: Output,
    TAPS: gl.constexpr,
    WIDE: gl.constexpr,
    GELU: gl.constexpr,
    PIECES: gl.constexpr,
    CONSUMERS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """The grid is the tiles down, the tiles across, and the splits of K. The TAPS lie WIDE to a line."""
    _start_prefetch(prefetch)
    staging: Value = ()
    if output.tma is not None:
        for _ in gl.static_range(PIECES):
            staging += (buffers(output.tma, CONSUMERS),)
    split = gl.program_id(2)
    longer = depth.steps - depth.split_steps * gl.num_programs(2)  # the splits that have one step more
    first = split * depth.split_steps + gl.minimum(split, longer)
    steps = depth.split_steps + (split < longer).to(gl.int32)
    ring = new_ring(STAGES, CONSUMERS)
    weights = buffers(weight, STAGES * PIECES)
    addend_full = barriers(1, 1)
    shared = Shared(buffers(x, STAGES * CONSUMERS), weights, ring, staging, addend_full.index(0), first, steps)
    gl.warp_specialize(
        [
            (_consume, (shared, geometry, epilogue, output, GELU, gl.constexpr(0), PIECES, CONSUMERS)),
            (_produce, (x, weight, shared, depth, geometry, output, TAPS, WIDE, PIECES, CONSUMERS)),
            (_consume, (shared, geometry, epilogue, output, GELU, gl.constexpr(1), PIECES, CONSUMERS)),
        ][: CONSUMERS + 1],
        [1, 4][:CONSUMERS],  # the warps of each partition after the first
        [40, 232][:CONSUMERS],  # and their registers
    )
    keep_to_the_end((ring.full, ring.empty, addend_full))
