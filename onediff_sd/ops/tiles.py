"""Tile sizes and splits along K: a fixed function of the shape and the GPU, so that results repeat bit for bit."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from onediff_sd.ops.launch import Gpu


class Tile(NamedTuple):
    m: int
    n: int
    extra: int  # columns in a second accumulator: 128 + 32 divides all of SD's widths
    k: int  # elements a step
    warps: int
    stages: int
    splits: int = 1
    early: bool = False  # load the epilogue's terms before the loop, for a tile with registers to spare
    registers: int | None = None  # a cap, so that two programs share a processor
    bulk: bool = True


def for_linear(gpu: Gpu, rows: int, columns: int, depth: int, size: int, geglu: bool) -> Tile:
    return Tile(128, 128, 0, 64 // size, 4, 3) if geglu else Tile(128, 128, 32, 64 // size, 8, 3, 1, True)


def for_conv2d(gpu: Gpu, shape: Sequence[int], channels: int, taps: int, size: int, patches: bool) -> Tile:
    return Tile(128, 128, 32, 64 // size, 8, 3, 1, True)


def _patches(patch: tuple[int, int, int], shape: Sequence[int]) -> int:
    return math.prod(-(-size // side) for size, side in zip(shape, patch))


@functools.lru_cache(4096)
def patch(rows: int, shape: Sequence[int]) -> tuple[int, int, int]:
    """The samples, lines and columns of the output that a tile of so many rows covers: the fewest tiles win."""
    sides = [(lines, columns) for columns in (16, 8, 32, 4, 2) for lines in (16, 8, 4, 2, 1) if lines * columns <= rows]
    return min(((rows // (h * w), h, w) for h, w in sides), key=functools.partial(_patches, shape=shape))


def row_tiles(rows: int, shape: Sequence[int], patches: bool) -> int:
    return _patches(patch(rows, shape), shape) if patches else -(-math.prod(shape[:-1]) // rows)
