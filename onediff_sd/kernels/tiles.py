"""Tile sizes and split-K: a fixed function of the shape, the GPU and a table, so that results repeat bit for bit.

Each candidate tile has a cost in microseconds, which `onediff-sd tune` fits to timings. The cheapest wins.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, get_args

from onediff_sd.kernels import tile_file
from onediff_sd.kernels.jit.gpu import HOPPER_CAPABILITY, Gpu
from onediff_sd.utils.types import JsonObject


class Tile(NamedTuple):
    m: int
    n: int
    extra: int  # columns in a second accumulator: 128 + 32 divides all of SD's widths
    k: int  # bytes a step
    stages: int
    warps: int = 4
    preload: bool = False  # has the registers to load the epilogue's addend before its loop
    registers: int | None = None  # a cap, so that one more program fits an SM
    splits: int = 1

    @property
    def unsplit(self) -> "Tile":
        return self._replace(splits=1)

    @property
    def shared_bytes(self) -> int:
        """For the main loop's operands. Before Hopper, Triton needs one stage less."""
        return self.stages * (self.m + self.n + self.extra) * self.k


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
    Tile(128, 128, 32, 128, 3): (4.012, 0.419, 2.585, 0.417),
    Tile(128, 128, 32, 64, 5): (3.942, 0.459, 2.597, 0.45),
    Tile(64, 128, 32, 128, 3): (3.205, 0.225, 1.782, 0.255),
    Tile(128, 128, 0, 128, 3): (3.449, 0.318, 1.817, 0.337),
    Tile(64, 64, 16, 128, 5, preload=True): (2.65, 0.178, 1.603, 0.157),
    Tile(64, 64, 0, 128, 6, preload=True): (2.299, 0.153, 1.067, 0.213),
    Tile(64, 32, 0, 128, 8, preload=True): (2.422, 0.128, 1.314, 0.118),
}
HOPPER_GEGLU: dict[Tile, Cost] = {
    Tile(128, 128, 0, 64, 4, registers=168): (6.597, 0.413, 1.324, 0.387),
    Tile(128, 128, 0, 128, 3, warps=8, registers=128): (4.835, 0.461, 1.484, 0.353),
    Tile(64, 64, 0, 128, 4): (1.894, 0.168, 0.934, 0.135),
}
SPLIT = (2.133, 1.463)  # the second kernel, and each million partial sums

# For other cards, until they are tuned. These fit their 99 KB of shared memory, and cost what their area suggests.
OTHERS: dict[Tile, Cost] = {
    Tile(128, 128, 0, 64, 4): (4.0, 1.0, 2.0, 0.9),
    Tile(128, 64, 0, 64, 4): (3.0, 0.6, 1.2, 0.5),
    Tile(64, 64, 0, 128, 4): (2.5, 0.35, 0.8, 0.3),
}
# What `onediff-sd tune` also tries on them, as far as their shared memory goes.
MORE_FOR_OTHERS = (
    Tile(256, 128, 0, 128, 3, warps=8),
    Tile(256, 128, 0, 64, 4, warps=8),
    Tile(128, 128, 32, 128, 4, warps=8),
    Tile(128, 128, 32, 64, 4, warps=8),
    Tile(128, 128, 0, 128, 3, warps=8),
    Tile(64, 128, 32, 64, 4),
    Tile(64, 128, 0, 128, 3),
    Tile(64, 32, 0, 128, 6, preload=True),
)
SHARED_KB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}  # for one program; every other card has at least 99

Rows = tuple[tuple[Tile, Cost], ...]
Chooser = Callable[[Gpu, Gemm], Tile]


class Table(NamedTuple):
    """All that the choice of a tile depends on, besides the GEMM and the number of SMs."""

    plain: Rows
    geglu: Rows
    split: tuple[float, float]

    def cheapest(self, gpu: Gpu, gemm: Gemm) -> Tile:
        return _cheapest(self, gpu, gemm)

    def to_json(self) -> JsonObject:
        def listed(rows: Rows) -> list[JsonObject]:
            return [{"tile": tile._asdict(), "cost": cost} for tile, cost in rows]

        return {"plain": listed(self.plain), "geglu": listed(self.geglu), "split": self.split}

    @classmethod
    def from_json(cls, capability: int, fields: JsonObject) -> "Table":
        """Raises `ValueError`, `KeyError` or `TypeError` for anything but a table of such a GPU's candidates."""
        plain = _parsed_rows(fields["plain"], candidates(capability, geglu=False))
        geglu = _parsed_rows(fields["geglu"], candidates(capability, geglu=True))
        return cls(plain, geglu, _parsed_costs(fields["split"], len(SPLIT)))


def _parsed_rows(rows: list[JsonObject], allowed: list[Tile]) -> Rows:
    if not rows:
        raise ValueError("it lists no tile")
    ours = {tile: tile for tile in allowed}  # 128.0 equals 128, but no kernel would take it
    parsed = []
    for row in rows:
        tile = Tile(**row["tile"])
        if tile not in ours:
            raise ValueError(f"{tile} is not one of this GPU's tiles")
        parsed.append((ours[tile], _parsed_costs(row["cost"], len(get_args(Cost)))))
    return tuple(parsed)


def _parsed_costs(costs: list[float], count: int) -> Any:
    if len(costs) != count or not all(0 <= cost < math.inf for cost in costs):
        raise ValueError(f"{costs} is not {count} times in microseconds")
    return tuple(map(float, costs))


def built_in(gpu: Gpu) -> Table:
    plain, geglu = (HOPPER, HOPPER_GEGLU) if gpu.hopper else (OTHERS, OTHERS)
    return Table(tuple(plain.items()), tuple(geglu.items()), SPLIT)


@functools.cache
def usual_table(gpu: Gpu) -> Table:
    """The tuned one, if there is one. It is read once, so that tuning beside a process does not change its images."""
    return tile_file.read(gpu, functools.partial(Table.from_json, gpu.capability)) or built_in(gpu)


_chooser: ContextVar[Chooser | None] = ContextVar("chooser", default=None)


@contextlib.contextmanager
def choosing(chooser: Chooser) -> Iterator[None]:
    """Inside, in this thread, it takes the usual table's place."""
    token = _chooser.set(chooser)
    try:
        yield
    finally:
        _chooser.reset(token)


def choose(gpu: Gpu, gemm: Gemm) -> Tile:
    chooser = _chooser.get() or usual_table(gpu).cheapest
    return chooser(gpu, gemm)


def candidates(capability: int, geglu: bool) -> list[Tile]:
    """The tiles that a table for such a GPU may hold."""
    if capability == HOPPER_CAPABILITY:
        return list(HOPPER_GEGLU if geglu else HOPPER)
    room = SHARED_KB.get(capability, 99) * 1024
    fitting = [tile for tile in (*OTHERS, *MORE_FOR_OTHERS) if tile.shared_bytes <= room]
    return [tile for tile in fitting if not (geglu and (tile.extra or tile.preload))]


def with_splits(gpu: Gpu, gemm: Gemm, tile: Tile) -> list[Tile]:
    """The tile unsplit, and with the splits that fill half the SMs, all of them, or each twice."""
    steps = gemm.taps * gemm.depth // 128
    fills = {gpu.sms * halves // (2 * programs(tile, gemm)) for halves in (1, 2, 4)}
    useful = {splits for splits in fills if 1 < splits <= min(32, steps // 4) and gemm.splittable}
    return [tile._replace(splits=splits) for splits in sorted({1} if gemm.geglu else {1} | useful)]


def terms(gpu: Gpu, gemm: Gemm, tile: Tile) -> tuple[float, ...]:
    """What the numbers of a `Cost`, and then those of `SPLIT`, are multiplied by."""
    steps = gemm.taps * math.ceil(gemm.depth / tile.k) * tile.k / 128 / tile.splits
    load = math.ceil(programs(tile, gemm) * tile.splits / gpu.sms)  # programs on the busiest SM
    sums = tile.splits * gemm.rows * gemm.columns / 1e6
    main_loop = (1, steps, 0, 0) if load == 1 else (0, 0, load, load * steps)
    split_k = (1, sums) if tile.splits > 1 else (0, 0)
    return *main_loop, *split_k


@functools.lru_cache(4096)
def _cheapest(table: Table, gpu: Gpu, gemm: Gemm) -> Tile:
    costs = dict(table.geglu if gemm.geglu else table.plain)

    def microseconds(tile: Tile) -> float:
        return sum(a * b for a, b in zip(costs[tile.unsplit] + table.split, terms(gpu, gemm, tile)))

    return min((split for tile in costs for split in with_splits(gpu, gemm, tile)), key=microseconds)


def programs(tile: Tile, gemm: Gemm) -> int:
    """For each split."""
    return patches(tile.m, gemm.shape) * math.ceil(gemm.columns / (tile.n + tile.extra))


def patches(rows: int, shape: tuple[int, ...]) -> int:
    """Those of so many rows that cover `shape`."""
    return _count(block(rows, shape), shape)


@functools.lru_cache(4096)
def block(rows: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """How a tile of so many rows lies in `shape`: for patches, as whichever takes the fewest tiles."""
    if len(shape) == 1:
        return (rows,)
    sides = [(lines, columns) for columns in (16, 8, 32, 4, 2) for lines in (16, 8, 4, 2, 1) if lines * columns <= rows]
    return min(((rows // (h * w), h, w) for h, w in sides), key=functools.partial(_count, shape=shape))


def _count(block: Sequence[int], shape: Sequence[int]) -> int:
    return math.prod(-(-size // side) for size, side in zip(shape, block))
