"""Times every candidate tile on the GEMMs and convolutions of the published UNets."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from tqdm import tqdm

from onediff_sd.bench import architectures
from onediff_sd.bench.layers import Layer, layers_of
from onediff_sd.bench.timing import microseconds
from onediff_sd.errors import log
from onediff_sd.kernels import tiles
from onediff_sd.kernels.jit import launch
from onediff_sd.kernels.jit.gpu import Gpu
from onediff_sd.kernels.jit.variant import Variant
from onediff_sd.kernels.tiles import Gemm, Tile


class Trial(NamedTuple):
    """One candidate on one layer."""

    gemm: Gemm
    tile: Tile
    kernels: set[Variant]


class Timing(NamedTuple):
    gemm: Gemm
    tile: Tile
    microseconds: float


Timings = dict[Layer, list[Timing]]


def distinct_layers(models: Iterable[str], batches: Sequence[int]) -> list[Layer]:
    """Each at 16 bits, and at 8 where its channels allow."""
    found: set[Layer] = set()
    for name in models:
        unet = architectures.unet(name, torch.device("meta"), torch.float16)
        unet.to_empty(device="cpu")  # only its shapes are read, so no page of it is ever touched
        for batch in batches:
            found |= layers_of(unet, architectures.step_arguments(unet, batch, seed=0)).keys()
    return sorted(found | {layer._replace(int8=True) for layer in found if layer.weight[1] % 16 == 0})


def build_trials(layers: Iterable[Layer]) -> dict[Layer, list[Trial]]:
    """On the current GPU. A layer that takes no tile, because cuBLAS or the persistent kernel has it, is left out."""
    log.info("Building each candidate's kernels. That takes minutes the first time.")
    with launch.precompile() as precompilation:  # so that all are built side by side
        trials = {layer: _trials(layer, precompilation) for layer in layers}
    return {layer: found for layer, found in trials.items() if found}


def time_trials(trials: dict[Layer, list[Trial]]) -> Timings:
    """A tile is left out if any of its kernels could not be built, or differed from its reference."""
    timings: Timings = {}
    distrusted = set()
    for layer in tqdm(trials, "Timing", unit="layer"):
        runs = layer.runs(ours=True)
        timings[layer] = []
        for gemm, tile, kernels in trials[layer]:
            with tiles.choosing(_always(tile)):
                timings[layer].append(Timing(gemm, tile, microseconds(runs)))
            torch.cuda.empty_cache()  # or each timing's CUDA graph would leave its memory reserved
            if any(launch.binaries[variant].passed is False for variant in kernels):
                distrusted.add(tile.unsplit)
    for found in timings.values():
        found[:] = [timing for timing in found if timing.tile.unsplit not in distrusted]
    return {layer: found for layer, found in timings.items() if found}


def _trials(layer: Layer, precompilation: launch.Precompilation) -> list[Trial]:
    run = layer.runs(ours=True)[0]
    trials = []
    for gemm, tile in _candidates(run):
        precompilation.used = set()
        with tiles.choosing(_always(tile)):
            run()
        trials.append(Trial(gemm, tile, precompilation.used))
    return trials


def _candidates(run: Callable[[], object]) -> list[tuple[Gemm, Tile]]:
    """Only the op knows what GEMM a layer becomes, so it runs once to tell."""
    found: list[tuple[Gemm, Tile]] = []

    def note(gpu: Gpu, gemm: Gemm) -> Tile:
        for tile in tiles.candidates(gpu.capability, gemm.geglu):
            found.extend((gemm, split) for split in tiles.with_splits(gpu, gemm, tile))
        return found[0][1]

    with tiles.choosing(note):
        run()
    return found


def _always(tile: Tile) -> tiles.Chooser:
    return lambda gpu, gemm: tile
