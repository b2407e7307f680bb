"""Hopper's int8 GEMM and convolution for large layers: persistent and warp-specialized, in Gluon.

One program stays on each SM. Its producer warp keeps a ring of shared-memory stages full by TMA. Its consumer
warpgroups take tiles in turn ("ping-pong"), so that one's epilogue runs while the other has the tensor cores. Where
the sums are so long that epilogues hardly count, they share a larger tile instead, which takes fewer loads.

A tile's columns are multiplied in pieces, which `jit/wide_products.py` makes one product. Each is stored as soon
as it is finished, so that its copy runs beside the next one's epilogue.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from onediff_sd.kernels import tiles
from onediff_sd.kernels.epilogue import (
    VARYING,
    Epilogue,
    Output,
    Region,
    activated,
    load_terms,
    opened,
    rescale,
)
from onediff_sd.kernels.gemm import PERSISTENT_SIDE, with_descriptors
from onediff_sd.kernels.int8 import rounded_for
from onediff_sd.kernels.jit.gpu import gpu_of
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
    sync_threads,
    tma_load,
    wait_for_inputs,
    waited,
    zero_sums,
)
from onediff_sd.kernels.jit.language import Value, cdiv
from onediff_sd.kernels.jit.launch import launch, several, stepping
from onediff_sd.kernels.patches import NO_GEOMETRY, VARYING_GEOMETRY, Geometry, input_corner, patch_corner, patch_rows

STEP = 128  # bytes of K
GROUP = gl.constexpr(12)  # rows of tiles that share a column of weights, while their own rows stay in L2
# A tile of more pieces keeps its first step and its epilogue in loops. Written out, it would take twice as long to
# build, and a new image size waits for that.
MAX_UNROLLED = gl.constexpr(3)


class Tile(NamedTuple):
    rows: int  # of one consumer
    bands: int  # the consumers that share a tile, one below the other; with one, two take turns
    piece: int  # columns
    pieces: int
    cost: float = 1.0  # of one multiplication, as measured beside the first tile's
    epilogue_depth: int = 0  # and what its epilogue adds, as so much more K

    @property
    def columns(self) -> int:
        return self.piece * self.pieces

    def down(self, gemm: tiles.Gemm) -> int:
        return cdiv(tiles.patches(self.rows, gemm.shape), self.bands)

    def count(self, gemm: tiles.Gemm) -> int:
        return self.down(gemm) * cdiv(gemm.columns, self.columns)

    def time(self, gemm: tiles.Gemm, sms: int) -> float:
        waves = self.count(gemm) / sms
        waves = (waves + math.ceil(waves)) / 2  # the SMs that the last one leaves idle let the others run faster
        area = self.rows * self.bands * self.columns
        return waves * area * (gemm.taps * gemm.depth + self.epilogue_depth) * self.cost


TILES = (Tile(128, 1, 64, 2), Tile(128, 1, 32, 5, 0.94, 160), Tile(64, 3, 64, 3, 0.89, 490))
GEGLU_TILE = Tile(128, 1, 64, 2)  # a piece of values, and then their gates


def _fastest_tile(gemm: tiles.Gemm, sms: int, by_patches: bool) -> Tile:
    choices = [tile for tile in TILES if tile.columns <= gemm.columns]
    if by_patches:
        choices = [tile for tile in choices if tile.rows == PERSISTENT_SIDE]
    return min(choices, key=lambda tile: tile.time(gemm, sms))


class Sizes(NamedTuple):
    """A kernel's argument."""

    channels: Value  # of one tap
    down: Value  # tiles


def launch_persistent(
    x: Tensor,
    weight: Tensor,
    gemm: tiles.Gemm,
    epilogue: Epilogue,
    out: Tensor,
    geometry: Geometry = NO_GEOMETRY,
    gelu: bool = False,
    next_gain: Tensor | None = None,
) -> None:
    """`x` is [M, K], and `weight` is [N, K] or GEGLU's [2N, K]. Given `geometry`, they are images and filters."""
    sms = gpu_of(x.device).sms
    tile = GEGLU_TILE if gemm.geglu else _fastest_tile(gemm, sms, by_patches=geometry is not NO_GEOMETRY)
    out_pieces = 1 if gemm.geglu else tile.pieces
    consumers = max(2, tile.bands)
    staging = consumers * out_pieces * tile.rows * tile.piece * out.element_size()
    patch = tiles.block(tile.rows, gemm.shape)
    rows = descriptor(x, [*patch, STEP])
    output = Output(out, gemm.rows, out.shape[-1])
    launch(
        persistent_gemm,
        (min(tile.count(gemm), sms),),
        x=several(rows, tile.bands) if geometry is NO_GEOMETRY else stepping(rows, geometry.stride),
        weight=several(descriptor(weight.flatten(1), [tile.piece, STEP]), out_pieces),
        sizes=Sizes(x.shape[-1], tile.down(gemm)),
        geometry=geometry,
        epilogue=epilogue._replace(rows_per_scale=None) if epilogue.rows_per_scale == 1 else epilogue,
        next_gain=next_gain,
        output=with_descriptors(output, epilogue, gemm.shape, patch, (tile.piece, 0), descriptor),
        TAPS=gemm.taps,
        WIDE=math.prod(weight.shape[2:-1]),
        GEGLU=gemm.geglu,
        GELU=gelu,
        BANDS=tile.bands,
        PIECES=tile.pieces,
        STAGES=(SHARED_BYTES - staging) // ((tile.bands * tile.rows + tile.columns) * STEP),
    )


class Shared(NamedTuple):
    """Inside the kernel."""

    x: Value  # each stage's bands follow one another
    weight: Value  # and so do its pieces
    ring: Ring
    steps: Value  # along K, for one tile
    down: Value  # tiles
    turns: Value  # a barrier for each consumer
    staging: Value  # each consumer's pieces, where it finds its addend and leaves its result
    addends_full: Value  # a barrier for each consumer


@gluon.jit
def _columns(shared: Shared, output: Output) -> Value:
    """A tile's width in the output, and the tiles across."""
    WIDTH: gl.constexpr = shared.staging.shape[0] // shared.turns.shape[0] * shared.staging.shape[-1]
    return WIDTH, gl.cdiv(output.N, WIDTH)


@gluon.jit
def _tile_count(shared: Shared, output: Output) -> Value:
    _, across = _columns(shared, output)
    return shared.down * across


@gluon.jit
def _corner(tile: Value, band: gl.constexpr, shared: Shared, geometry: Geometry, output: Output) -> Value:
    """The corner of a band's patch, and the tile's first column.

    The last tile is moved left to end at the edge, so that no column needs a mask. It repeats its neighbour's bits.
    """
    BANDS: gl.constexpr = shared.x.shape[0] // shared.ring.full.shape[0]
    width, across = _columns(shared, output)
    first = tile // (GROUP * across) * GROUP
    within = tile % (GROUP * across)
    lines = gl.minimum(shared.down - first, GROUP)
    patch = (first + within % lines) * BANDS + band
    left = gl.multiple_of(gl.minimum(within // lines * width, output.N - width), 8)
    return patch_corner(patch, geometry, shared.x.shape[-2]), left


@gluon.jit
def _produce(
    x: Value,
    weight: Value,
    shared: Shared,
    channels: Value,
    geometry: Geometry,
    output: Output,
    TAPS: gl.constexpr,
    WIDE: gl.constexpr,
    GEGLU: gl.constexpr,
    BANDS: gl.constexpr,
    PIECES: gl.constexpr,
) -> None:
    count = 0
    wait_for_inputs()
    for tile in range(gl.program_id(0), _tile_count(shared, output), gl.num_programs(0)):
        corner, left = _corner(tile, 0, shared, geometry, output)
        for step in range(shared.steps):
            tap = step % TAPS
            channel = step // TAPS * x.block_shape[-1]
            k = tap * channels + channel  # past a tap's last channel lie the next tap's weights, which meet zeros
            stage, full = claim(shared.ring, count, BANDS * x.block_type.nbytes + PIECES * weight.block_type.nbytes)
            tma_load(weight, [left, k], full, shared.weight.index(stage * PIECES))
            if GEGLU:
                tma_load(weight, [left + output.N, k], full, shared.weight.index(stage * PIECES + 1))
            tma_load(x, input_corner(corner, tap, channel, geometry, WIDE), full, shared.x.index(stage * BANDS))
            count += 1


@gluon.jit
def _wait_for_turn(shared: Shared, done: Value, WHO: gl.constexpr, BANDS: gl.constexpr, pred: Value = True) -> None:
    if BANDS == 1:
        mbarrier.wait(shared.turns.index(WHO), ((done // 2) & 1) ^ (1 - WHO), pred)


@gluon.jit
def _multiply(shared: Shared, done: Value, WHO: gl.constexpr, BANDS: gl.constexpr, PIECES: gl.constexpr) -> Value:
    """The sums of each piece of the program's tile number `done`. A step's `wgmma` run on into the next step."""
    UNROLLED: gl.constexpr = PIECES <= MAX_UNROLLED
    first = done * shared.steps
    sums = zero_sums(shared.x.shape[-2], shared.weight, PIECES)
    if UNROLLED:  # the first step is apart and overwrites the sums, which are then never zeroed
        _wait_for_turn(shared, done, WHO, BANDS)
        stage = acquire(shared.ring, first)
        sums = add_products(sums, matrix(shared.x, stage * BANDS + WHO % BANDS), shared.weight, stage, ADD=False)
    gl.assume(shared.steps > 0)  # or the sums are zeroed twice
    for step in range(1 if UNROLLED else 0, shared.steps):
        if not UNROLLED:  # inside the loop, so that the sums are zeroed before this consumer has the tensor cores
            _wait_for_turn(shared, done, WHO, BANDS, step == 0)
        stage = acquire(shared.ring, first + step)
        sums = add_products(sums, matrix(shared.x, stage * BANDS + WHO % BANDS), shared.weight, stage)
        release(shared.ring, first + step - 1, step > 0)
    if BANDS == 1:
        mbarrier.arrive(shared.turns.index(1 - WHO))
    sums = waited(sums, 0)
    release(shared.ring, first + shared.steps - 1)
    return sums


@gluon.jit
def _region(patch: Value, geometry: Geometry, output: Output) -> Region:
    """Of any piece. Its columns count from its own first, so that their masks fold away."""
    WIDTH: gl.constexpr = output.tma.block_shape[-1]
    LAYOUT: gl.constexpr = sums_layout(WIDTH, gl.int8)
    own = gl.arange(0, output.tma.block_shape[-2], gl.SliceLayout(1, LAYOUT))
    rows, live = patch_rows(patch, own, geometry, output.M)
    return Region(rows, live, gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT)), WIDTH, patch)


@gluon.jit
def _fetch_addend(
    shared: Shared, patch: Value, left: Value, output: Output, WHO: gl.constexpr, PIECES: gl.constexpr
) -> None:
    full = shared.addends_full.index(WHO)
    tma.store_wait(0)
    sync_threads()
    mbarrier.expect(full, PIECES * output.tma.block_type.nbytes)
    for piece in gl.static_range(PIECES):
        corner = patch + (left + piece * shared.weight.shape[1],)  # noqa: RUF005
        tma_load(output.addend_tma, corner, full, shared.staging.index(WHO * PIECES + piece))


@gluon.jit
def _finish(
    sums: Value,
    region: Region,
    left: Value,
    room: Value,
    epilogue: Epilogue,
    output: Output,
    GELU: gl.constexpr,
) -> None:
    """The piece that starts at column `left`."""
    y = activated(sums, region, load_terms(region, epilogue, left), epilogue, output.pointer, GELU, left)
    store_piece(y, region.corner + (left,), room, output)  # noqa: RUF005


@gluon.jit
def _consume(
    shared: Shared,
    geometry: Geometry,
    epilogue: Epilogue,
    next_gain: Value,
    output: Output,
    WHO: gl.constexpr,
    GEGLU: gl.constexpr,
    GELU: gl.constexpr,
    BANDS: gl.constexpr,
    PIECES: gl.constexpr,
) -> None:
    TURNS: gl.constexpr = 2 if BANDS == 1 else 1
    WIDTH: gl.constexpr = shared.weight.shape[1]
    programs = gl.num_programs(0)
    wait_for_inputs()
    for tile in range(gl.program_id(0) + WHO % TURNS * programs, _tile_count(shared, output), TURNS * programs):
        done = tile // programs  # by all consumers
        patch, left = _corner(tile, WHO % BANDS, shared, geometry, output)
        region = _region(patch, geometry, output)
        if GEGLU:  # its epilogue is long; a plain one was slower with its loads up here
            gl.static_assert(output.addend_tma is None)
            terms = load_terms(region, epilogue, left)
            gate_terms = load_terms(region, epilogue, left + output.N)
        if output.addend_tma is not None:
            _fetch_addend(shared, patch, left, output, WHO, PIECES)
        sums = _multiply(shared, done, WHO, BANDS, PIECES)

        if output.addend_tma is None:
            tma.store_wait(0)  # for this consumer's last tile to leave its buffers; Triton adds the barrier
        else:
            mbarrier.wait(shared.addends_full.index(WHO), (done // TURNS) & 1)
        if GEGLU:
            y = opened(sums[1], gate_terms, region, next_gain, left) * rescale(sums[0], terms)
            store_piece(rounded_for(output.pointer, y), patch + (left,), shared.staging.index(WHO), output)  # noqa: RUF005
        elif PIECES <= MAX_UNROLLED:
            for piece in gl.static_range(PIECES):
                room = shared.staging.index(WHO * PIECES + piece)
                _finish(sums[piece], region, left + piece * WIDTH, room, epilogue, output, GELU)
        else:
            for piece in range(PIECES):
                room = shared.staging.index(WHO * PIECES + piece)
                _finish(sums[0], region, left + piece * WIDTH, room, epilogue, output, GELU)
                sums = sums[1:] + sums[PIECES - 1 :]  # registers cannot be indexed, so the pieces move up
    tma.store_wait(0)


@gluon.jit(do_not_specialize=[*VARYING, *VARYING_GEOMETRY, "sizes.down"])
def persistent_gemm(
    x: Value,
    weight: Value,
    sizes: Sizes,
    geometry: Geometry,
    epilogue: Epilogue,
    next_gain: Value,
    output: Output,
    TAPS: gl.constexpr,
    WIDE: gl.constexpr,
    GEGLU: gl.constexpr,
    GELU: gl.constexpr,
    BANDS: gl.constexpr,
    PIECES: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """output[M, N] = epilogue(x[M, K] @ weight[N, K].T). A convolution's TAPS lie WIDE to a line."""
    CONSUMERS: gl.constexpr = 2 if BANDS == 1 else BANDS
    REGISTERS: gl.constexpr = 240 if CONSUMERS == 2 else 160
    shared = Shared(
        buffers(x, STAGES * BANDS),
        buffers(weight, STAGES * PIECES),
        new_ring(STAGES, BANDS),
        TAPS * gl.cdiv(sizes.channels, x.block_shape[-1]),
        sizes.down,
        barriers(CONSUMERS, 1),
        buffers(output.tma, CONSUMERS * (1 if GEGLU else PIECES)),
        barriers(CONSUMERS, 1),
    )
    gl.warp_specialize(
        [
            (_consume, (shared, geometry, epilogue, next_gain, output, gl.constexpr(0), GEGLU, GELU, BANDS, PIECES)),
            (_produce, (x, weight, shared, sizes.channels, geometry, output, TAPS, WIDE, GEGLU, BANDS, PIECES)),
            (_consume, (shared, geometry, epilogue, next_gain, output, gl.constexpr(1), GEGLU, GELU, BANDS, PIECES)),
            (_consume, (shared, geometry, epilogue, next_gain, output, gl.constexpr(2), GEGLU, GELU, BANDS, PIECES)),
        ][: CONSUMERS + 1],
        [1, 4, 4][:CONSUMERS],  # the warps of each partition after the first
        [24, REGISTERS, REGISTERS][:CONSUMERS],  # and their registers
    )
    keep_to_the_end((shared.ring.full, shared.ring.empty, shared.turns, shared.addends_full))
