"""Generate an image from a prompt, with an 8-bit, compiled model."""

import argparse
from pathlib import Path

from onediff_sd.cli import flags, values
from onediff_sd.errors import log
from onediff_sd.generation import image_files
from onediff_sd.generation.schedulers import check_steps
from onediff_sd.utils.files import check_writable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    flags.add_model(add)
    flags.add_weights(add)

    add = parser.add_argument_group("image").add_argument
    add("--saved_image", type=Path, required=True, metavar="FILE", help=", ".join(image_files.FORMATS))
    add("--prompt", type=values.text, default="a photo of an astronaut riding a horse on mars")
    flags.add_generating(add)
    add("--num_images", type=values.at_least(1), default=1, help="generated as one batch, with consecutive seeds")

    add = parser.add_argument_group("compiling").add_argument
    flags.add_compiling(add)
    add("--warmup", type=values.at_least(0), default=1, help="runs before the timed one (default: 1)")


def run(args: argparse.Namespace) -> None:
    flags.check_generating(args)
    paths = image_files.paths(args.saved_image, args.num_images)
    for path in paths:
        check_writable(path)

    from onediff_sd.generation import sampling
    from onediff_sd.pipeline import graph_folder
    from onediff_sd.utils import profiling

    options = flags.model_options(args)
    pipe, settings = options.load()
    request = sampling.request(
        pipe,
        prompt=args.prompt,
        negative_prompt=args.negative_prompt,
        height=args.height,
        width=args.width,
        num_inference_steps=args.steps,
        guidance_scale=args.guidance_scale,
    )
    check_steps(pipe.scheduler, args.steps)
    seeds = [flags.nth_seed(args, index) for index in range(args.num_images)]
    compiled = options.compile_parts(pipe)
    if pipe.device.type == "cuda":
        profiling.add_nvtx_ranges(pipe)

    if args.load_graph:
        print("Loading graphs to avoid compilation...", flush=True)
        with profiling.timed(pipe.device) as timing:
            graph_folder.load(compiled, args.graph_dir)
        _report("warmup with loading graph", timing.seconds)
    elif compiled:
        log.info("The first run compiles; --load_graph skips that once --save_graph has saved the graphs.")

    pipe.set_progress_bar_config(desc="Warming up")
    with profiling.timed(pipe.device) as timing:
        for _ in range(args.warmup):
            sampling.generate(pipe, seeds, **request)
    _report("warmup with run", timing.seconds)

    pipe.set_progress_bar_config(desc="Generating")
    with profiling.profiled(pipe.device), profiling.timed(pipe.device) as timing:
        images = sampling.generate(pipe, seeds, **request)
    _report(f"e2e ({args.steps} steps)", timing.seconds)

    for image, path, seed in zip(images, paths, seeds):
        image_files.save(image, path, request | {"seed": seed} | settings)
        log.info("Saved %s", path)

    if args.save_graph:
        print("Saving graphs...", flush=True)
        with profiling.timed(pipe.device) as timing:
            graph_folder.save(compiled, args.graph_dir)
        _report("save graphs", timing.seconds)


def _report(what: str, seconds: float) -> None:
    print(f"{what} elapsed: {seconds:.3f} s", flush=True)
