"""Time the kernels' candidate tiles on this GPU, and store their costs for later runs to choose by."""

import argparse

from onediff_sd.bench.plan import UNETS
from onediff_sd.cli import values
from onediff_sd.errors import OneDiffError
from onediff_sd.utils.files import check_writable

MAX_BATCH = 16  # a larger one fills any GPU no better


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", type=values.device, help="cuda or cuda:N (default: cuda)")
    add("--model", nargs="+", choices=UNETS, default=UNETS, help="whose layers to time (default: both)")
    add(
        "--batches",
        nargs="+",
        type=int,
        choices=range(1, MAX_BATCH + 1),
        default=(2, 8),
        metavar="N",
        help="samples in a step; guidance takes two for an image (default: 2 8)",
    )


def run(args: argparse.Namespace) -> None:
    import torch

    from onediff_sd.bench import tile_fit, tile_timings
    from onediff_sd.kernels import tile_file, tiles
    from onediff_sd.kernels.jit.gpu import gpu_of, has_kernels
    from onediff_sd.pipeline.placement import usable_device

    device = usable_device(args.device)
    if not has_kernels(device):
        raise OneDiffError(
            f"The fused kernels do not run on {device}, so there is nothing to tune. `onediff-sd inspect` says why."
        )
    gpu = gpu_of(device)
    path = tile_file.path_for(gpu)
    check_writable(path)

    with torch.cuda.device(device), torch.no_grad():
        trials = tile_timings.build_trials(tile_timings.distinct_layers(args.model, args.batches))
        layers = list(tile_timings.time_trials(trials).values())
    if not layers:
        raise OneDiffError(f"No tile works on the {gpu.name}, for the reasons above, so nothing was stored.")

    print(f"{gpu.name}: timed {sum(map(len, layers)):,} candidates on {len(layers)} layers.", flush=True)
    before = tile_fit.slowdown(gpu, tiles.built_in(gpu), layers)
    after = tile_fit.held_out_slowdown(gpu, layers)
    print(f"The built-in table's tiles take {before - 1:.1%} longer than each layer's fastest.")
    print(f"A fitted table's take {after - 1:.1%} longer, on layers that it was not fitted to.")

    name, table = ("fitted", tile_fit.fit(gpu, layers)) if after < before else ("built-in", tiles.built_in(gpu))
    tile_file.write(gpu, table.to_json())
    print(f"Stored the {name} table in {path}. Graph files keep the tiles that they were built with.")
