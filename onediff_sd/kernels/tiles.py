"""Tile sizes and split-K: a fixed function of the shape and the GPU, so that results repeat bit for bit.

Each candidate tile has a cost in microseconds, which `scripts/fit_tiles.py` fits to timings. The cheapest wins.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onediff_sd.kernels.jit.gpu import Gpu


class Tile(NamedTuple):
    m: int
    n: int
    extra: int  # columns in a second accumulator: 128 + 32 divides all of SD's widths
    k: int  # bytes a step
    stages: int
    warps: int = 4
    preload: bool = False  # has the registers to load the epilogue's terms before its loop
    registers: int | None = None  # a cap, so that one more program fits an SM
    splits: int = 1


class Gemm(NamedTuple):
    shape: tuple[int, ...]  # of the rows: a convolution's samples, lines and columns if it loads patches
    columns: int
    depth: int  # bytes, of one tap
    taps: int = 1
    geglu: bool = False
    splittable: bool = True

    @property
    def rows(self) -> int:
        return math.prod(self.shape)


# A tile's cost alone on its SM, fixed and for 128 bytes of K; then the same for each of several that share one.
Cost = tuple[float, float, float, float]
HOPPER: dict[Tile, Cost] = {
    Tile(128, 128, 32, 128, 3): (3.821, 0.515, 2.322, 0.448),
    Tile(128, 128, 32, 64, 5): (4.2, 0.473, 2.45, 0.486),
    Tile(128, 128, 32, 128, 5): (4.514, 0.422, 3.721, 0.458),
    Tile(64, 128, 32, 128, 3): (2.08, 0.512, 1.581, 0.243),
    Tile(64, 128, 32, 128, 6, preload=True): (3.405, 0.246, 2.753, 0.25),
    Tile(128, 128, 0, 128, 3): (2.915, 0.449, 1.3, 0.375),
    Tile(64, 64, 0, 128, 6, preload=True): (1.894, 0.168, 1.067, 0.146),
    Tile(64, 32, 0, 128, 8, preload=True): (2.292, 0.148, 0.981, 0.118),
}
HOPPER_GEGLU: dict[Tile, Cost] = {
    Tile(128, 128, 0, 64, 4, registers=168): (6.597, 0.413, 1.324, 0.387),
    Tile(128, 128, 0, 128, 3, warps=8, registers=128): (4.835, 0.461, 1.484, 0.353),
    Tile(64, 64, 0, 128, 4): (1.894, 0.168, 0.934, 0.135),
}
SPLIT = (2.777, 0.928)  # the second kernel, and each million partial sums

# Other cards have not been timed. These tiles fit their 99 KB of shared memory, and cost what their area suggests.
OTHERS: dict[Tile, Cost] = {
    Tile(128, 128, 0, 64, 4): (4.0, 1.0, 2.0, 0.9),
    Tile(128, 64, 0, 64, 4): (3.0, 0.6, 1.2, 0.5),
    Tile(64, 64, 0, 128, 4): (2.5, 0.35, 0.8, 0.3),
}


def candidates(gpu: Gpu, gemm: Gemm) -> Iterator[tuple[Tile, Cost]]:
    table = OTHERS if not gpu.hopper else HOPPER_GEGLU if gemm.geglu else HOPPER
    steps = gemm.taps * gemm.depth // 128
    for tile, cost in table.items():
        fills = {gpu.sms * halves // (2 * programs(tile, gemm)) for halves in (1, 2, 4)}
        useful = {splits for splits in fills if 1 < splits <= min(32, steps // 4) and gemm.splittable}
        for splits in sorted({1} if gemm.geglu else {1} | useful):
            yield tile._replace(splits=splits), cost


def terms(gpu: Gpu, gemm: Gemm, tile: Tile) -> tuple[float, ...]:
    """What the numbers of a `Cost`, and then those of `SPLIT`, are multiplied by."""
    steps = gemm.taps * math.ceil(gemm.depth / tile.k) * tile.k / 128 / tile.splits
    load = math.ceil(programs(tile, gemm) * tile.splits / gpu.sms)  # programs on the busiest SM
    sums = tile.splits * gemm.rows * gemm.columns / 1e6
    main_loop = (1, steps, 0, 0) if load == 1 else (0, 0, load, load * steps)
    split_k = (1, sums) if tile.splits > 1 else (0, 0)
    return *main_loop, *split_k


@functools.lru_cache(4096)
def choose(gpu: Gpu, gemm: Gemm) -> Tile:
    def microseconds(candidate: tuple[Tile, Cost]) -> float:
        tile, cost = candidate
        return sum(a * b for a, b in zip(cost + SPLIT, terms(gpu, gemm, tile)))

    return min(candidates(gpu, gemm), key=microseconds)[0]


def programs(tile: Tile, gemm: Gemm) -> int:
    """For each split."""
    return _count(block(tile.m, gemm.shape), gemm.shape) * math.ceil(gemm.columns / (tile.n + tile.extra))


@functools.lru_cache(4096)
def block(rows: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """How a tile of so many rows lies in `shape`: for patches, as whichever takes the fewest tiles."""
    if len(shape) == 1:
        return (rows,)
    sides = [(lines, columns) for columns in (16, 8, 32, 4, 2) for lines in (16, 8, 4, 2, 1) if lines * columns <= rows]
    return min(((rows // (h * w), h, w) for h, w in sides), key=functools.partial(_count, shape=shape))


def _count(block: Sequence[int], shape: Sequence[int]) -> int:
    return math.prod(-(-size // side) for size, side in zip(shape, block))
