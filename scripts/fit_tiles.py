"""Time every candidate tile on SD's layers, and print the costs for onediff_sd/kernels/tiles.py. Needs a Hopper GPU."""

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from onediff_sd.bench import architectures, layers
from onediff_sd.bench.timing import microseconds
from onediff_sd.kernels import tiles
from onediff_sd.kernels.jit.gpu import Gpu, gpu_of
from onediff_sd.kernels.jit.launch import precompile

Timing = tuple[tiles.Gemm, tiles.Tile, float]


def distinct_layers() -> set[layers.Layer]:
    found: set[layers.Layer] = set()
    for name in architectures.UNETS:
        unet = architectures.unet(name, torch.device("cuda"), torch.float16)
        for batch in (2, 8):
            found |= set(layers.layers_of(unet, architectures.step_arguments(unet, batch, seed=0)))
    return found | {layer._replace(int8=True) for layer in found if layer.weight[1] % 16 == 0}


def timings(gpu: Gpu) -> Iterator[Timing]:
    for layer in sorted(distinct_layers()):
        runs = layer.runs(ours=True)
        with mock.patch.object(tiles, "choose", wraps=tiles.choose) as choose:
            runs[0]()
        if choose.called:  # or else cuBLAS has it
            gemm = choose.call_args.args[1]
            candidates = [tile for tile, _ in tiles.candidates(gpu, gemm)]
            with precompile(), mock.patch.object(tiles, "choose", side_effect=candidates):
                for _ in candidates:
                    runs[0]()
            for tile in candidates:
                with mock.patch.object(tiles, "choose", return_value=tile):
                    yield gemm, tile, microseconds(runs)


def fit(gpu: Gpu, measured: list[Timing]) -> tuple[list[tiles.Tile], np.ndarray]:
    """Least relative squares, in which a tile counts less where it is far from the best."""
    best: dict[tiles.Gemm, float] = defaultdict(lambda: math.inf)
    for gemm, _, us in measured:
        best[gemm] = min(best[gemm], us)
    kinds = list(dict.fromkeys(tile._replace(splits=1) for _, tile, _ in measured))
    system = np.zeros((len(measured), 4 * len(kinds) + 2))
    weights = np.zeros(len(measured))
    for row, (gemm, tile, us) in enumerate(measured):
        start = 4 * kinds.index(tile._replace(splits=1))
        terms = np.array(tiles.terms(gpu, gemm, tile)) / us
        system[row, start : start + 4] = terms[:4]
        system[row, -2:] = terms[4:]
        weights[row] = best[gemm] / us
    costs = np.linalg.lstsq(system * weights[:, None], weights)[0]
    costs[costs < 0.01] = 99  # never timed in that role
    gemms = [[row for row, timing in enumerate(measured) if timing[0] == gemm] for gemm in best]
    return kinds, refined(costs, system * np.array([[us] for *_, us in measured]), 1 / weights, gemms).round(3)


def refined(costs: np.ndarray, system: np.ndarray, regrets: np.ndarray, gemms: list[list[int]]) -> np.ndarray:
    """Nudges the costs while the tiles that they choose get faster."""
    rows = np.array([np.resize(group, max(map(len, gemms))) for group in gemms])

    def regret(factors: np.ndarray) -> float:
        chosen = rows[np.arange(len(rows)), (system @ (costs * factors))[rows].argmin(1)]
        return regrets[chosen].mean() + 0.02 * np.abs(np.log(factors)).mean()

    random = np.random.default_rng(0)
    factors = np.ones_like(costs)
    for _ in range(20000):
        nudged = factors * np.exp(random.normal(0, 0.05, len(costs)) * (random.random(len(costs)) < 3 / len(costs)))
        factors = min(factors, nudged, key=regret)
    return costs * factors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path, help="a JSON file: read if it exists, and otherwise measured and written")
    path = parser.parse_args().timings
    if not path.exists():
        gpu = gpu_of(torch.device("cuda"))
        path.write_text(json.dumps([gpu, list(timings(gpu))]))
    card, rows = json.loads(path.read_text())
    measured = [(tiles.Gemm(tuple(shape), *rest), tiles.Tile(*tile), us) for (shape, *rest), tile, us in rows]
    for name, geglu in (("HOPPER", False), ("HOPPER_GEGLU", True)):
        kinds, costs = fit(Gpu(*card), [timing for timing in measured if timing[0].geglu == geglu])
        print(f"{name}: dict[Tile, Cost] = {{")
        for tile, cost in zip(kinds, costs[:-2].reshape(-1, 4).tolist()):
            print(f"    Tile{tuple(tile)[:-1]}: {tuple(cost)},")
        print("}" if geglu else f"}}\nSPLIT = {tuple(costs[-2:].tolist())}")


if __name__ == "__main__":
    main()
