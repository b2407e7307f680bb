"""Fits a table of tiles' costs to their timings."""

import statistics
from collections.abc import Sequence

import numpy as np

from onediff_sd.bench.tile_timings import Timing
from onediff_sd.kernels import tiles
from onediff_sd.kernels.jit.gpu import Gpu
from onediff_sd.kernels.tiles import Rows, Table

LEAST_COST = 0.01  # microseconds
NUDGES = 20_000
FOLDS = 5
STRAYING = 0.02  # the price of moving the costs from their least squares, so that they still suit other shapes

Layers = Sequence[Sequence[Timing]]  # each layer's candidates


def fit(gpu: Gpu, layers: Layers) -> Table:
    """A kind of layer that was not timed keeps the built-in costs."""
    table = tiles.built_in(gpu)
    if plain := [timings for timings in layers if not timings[0].gemm.geglu]:
        rows, split = _fit_rows(gpu, plain)
        table = table._replace(plain=rows, split=split)
    if geglu := [timings for timings in layers if timings[0].gemm.geglu]:
        table = table._replace(geglu=_fit_rows(gpu, geglu)[0])
    return table


def held_out_slowdown(gpu: Gpu, layers: Layers) -> float:
    """What to expect of `fit` on layers that it has not seen, by cross-validation."""
    total = 0.0
    for fold in range(min(FOLDS, len(layers))):
        table = fit(gpu, [timings for index, timings in enumerate(layers) if index % FOLDS != fold])
        unseen = layers[fold::FOLDS]
        total += len(unseen) * slowdown(gpu, table, unseen)
    return total / len(layers)


def slowdown(gpu: Gpu, table: Table, layers: Layers) -> float:
    """The layers' mean of the chosen tile's time over the fastest's. An untimed tile counts as the slowest."""
    ratios = []
    for timings in layers:
        times = {timing.tile: timing.microseconds for timing in timings}
        chosen = table.cheapest(gpu, timings[0].gemm)
        ratios.append(times.get(chosen, max(times.values())) / min(times.values()))
    return statistics.fmean(ratios)


def _fit_rows(gpu: Gpu, layers: Layers) -> tuple[Rows, tuple[float, float]]:
    """The tiles that some layer chooses, with their costs, and the cost of split-K."""
    timings = [timing for layer in layers for timing in layer]
    kinds = list(dict.fromkeys(timing.tile.unsplit for timing in timings))
    terms = np.zeros((len(timings), 4 * len(kinds) + 2))  # four costs for each kind, then split-K's two
    for row, (gemm, tile, _) in zip(terms, timings):
        start = 4 * kinds.index(tile.unsplit)
        *row[start : start + 4], row[-2], row[-1] = tiles.terms(gpu, gemm, tile)

    sizes = [len(layer) for layer in layers]
    times = np.array([timing.microseconds for timing in timings])
    regrets = times / np.repeat([min(timing.microseconds for timing in layer) for layer in layers], sizes)
    groups = np.split(np.arange(len(timings)), np.cumsum(sizes)[:-1])
    choices = np.array([np.resize(group, max(sizes)) for group in groups])  # [layers, candidates], padded by repeats

    costs = _refined(_least_squares(terms, times, regrets), terms, choices, regrets).round(3)
    chosen = {timings[index].tile.unsplit for index in _chosen(costs, terms, choices)}
    rows = zip(kinds, map(tuple, costs[:-2].reshape(-1, 4).tolist()))
    return tuple((tile, cost) for tile, cost in rows if tile in chosen), tuple(costs[-2:].tolist())


def _least_squares(terms: np.ndarray, times: np.ndarray, regrets: np.ndarray) -> np.ndarray:
    """Of the relative error, in which a candidate counts less where it is far from the best."""
    costs = np.linalg.lstsq(terms / (times * regrets)[:, None], 1 / regrets, rcond=None)[0]
    # A tile that was never timed alone on its SM, or never sharing it, is taken to cost the same in both roles.
    roles = costs[:-2].reshape(-1, 2, 2)
    was_timed = terms[:, :-2].any(0).reshape(roles.shape)
    costs[:-2] = np.where(was_timed, roles, roles[:, ::-1]).ravel()
    return costs.clip(min=LEAST_COST)


def _refined(costs: np.ndarray, terms: np.ndarray, choices: np.ndarray, regrets: np.ndarray) -> np.ndarray:
    """Nudges a few costs at a time, and keeps what makes the chosen tiles faster."""

    def loss(logs: np.ndarray) -> float:
        return regrets[_chosen(costs * np.exp(logs), terms, choices)].mean() + STRAYING * np.abs(logs).mean()

    random = np.random.default_rng(0)
    logs = np.zeros_like(costs)
    least = loss(logs)
    for _ in range(NUDGES):
        is_nudged = random.random(len(costs)) < 3 / len(costs)
        nudged = logs + is_nudged * random.normal(0, 0.05, len(costs))
        if (found := loss(nudged)) < least:
            logs = nudged
            least = found
    return costs * np.exp(logs)


def _chosen(costs: np.ndarray, terms: np.ndarray, choices: np.ndarray) -> np.ndarray:
    """For each layer, the index of its cheapest candidate."""
    return choices[np.arange(len(choices)), (terms @ costs)[choices].argmin(1)]
