"""The fit, on timings from a made-up GPU."""

import itertools
import random

import pytest

from onediff_sd.bench import tile_fit
from onediff_sd.bench.tile_timings import Timing
from onediff_sd.kernels import tiles
from onediff_sd.kernels.jit.gpu import Gpu

CARD = Gpu(86, 82)


@pytest.fixture(autouse=True)
def few_nudges(monkeypatch):
    monkeypatch.setattr(tile_fit, "NUDGES", 500)


def timings_of(gemm, noise):
    """Larger tiles start more slowly, and then do more for each byte that they load."""
    found = []
    for kind in tiles.candidates(CARD.capability, gemm.geglu):
        width = kind.n + kind.extra
        step = kind.m * width / 60_000 + (kind.m + width) / 600
        start = 1 + kind.m * width / 5000
        costs = (start, step, start / 2, 0.8 * step, 3, 2)
        for tile in tiles.with_splits(CARD, gemm, kind):
            exact = sum(a * b for a, b in zip(costs, tiles.terms(CARD, gemm, tile)))
            found.append(Timing(gemm, tile, exact * noise.uniform(0.97, 1.03)))
    return found


def layers(rows, kinds=(False, True)):
    noise = random.Random(0)
    shapes = itertools.product(rows, (320, 640, 1280), (320, 1280, 5120), kinds)
    return [timings_of(tiles.Gemm((m,), n, k, geglu=geglu), noise) for m, n, k, geglu in shapes]


def test_the_fit_chooses_well_for_shapes_that_it_was_not_given():
    table = tile_fit.fit(CARD, layers([128, 512, 2048, 8192, 32768]))
    unseen = layers([200, 1000, 3952, 15808])
    assert tile_fit.slowdown(CARD, table, unseen) < 1.02
    assert tile_fit.slowdown(CARD, tiles.built_in(CARD), unseen) > 1.05
    assert tiles.Table.from_json(CARD.capability, table.to_json()) == table


def test_cross_validation_is_not_flattered_by_fitting_noise():
    noise = random.Random(0)
    timed = [[timing._replace(microseconds=noise.uniform(1, 2)) for timing in layer] for layer in layers([512])]
    assert tile_fit.held_out_slowdown(CARD, timed) > tile_fit.slowdown(CARD, tile_fit.fit(CARD, timed), timed)


def test_large_layers_alone_leave_no_cost_at_nothing():
    table = tile_fit.fit(CARD, layers([32768, 65536], kinds=[False]))
    assert all(cost[:2] == pytest.approx(cost[2:], rel=0.3) for _, cost in table.plain)
    assert table.geglu == tiles.built_in(CARD).geglu
