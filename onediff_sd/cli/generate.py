"""Generate an image from a prompt, with an 8-bit, compiled model."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image
from tqdm import tqdm

from onediff_sd.cli import flags, values
from onediff_sd.cli.starting import starting
from onediff_sd.errors import log
from onediff_sd.generation import image_files
from onediff_sd.generation.request import FIELDS, Request
from onediff_sd.utils.files import check_writable

if TYPE_CHECKING:
    from onediff_sd.generation.engine import Engine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("image").add_argument
    add("--saved_image", type=Path, required=True, metavar="FILE", help=", ".join(image_files.FORMATS))
    flags.add_fields(add, FIELDS)
    parser.set_defaults(prompt="a photo of an astronaut riding a horse on mars")
    add("--warmup", type=values.at_least(0), default=1, metavar="N", help="runs before the timed one (default: 1)")
    flags.add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    request = Request(**flags.request_fields(args))
    paths = image_files.paths(args.saved_image, request.num_images)
    for path in paths:
        check_writable(path)

    with starting(args):
        from onediff_sd.generation.engine import Engine, check_files
        from onediff_sd.utils import profiling

        check_files(request)
        options = flags.model_options(args)
        engine = Engine.from_options(options)
    request = engine.resolve(request)
    if engine.device.type == "cuda":
        profiling.add_nvtx_ranges(engine.pipe)
    if not args.warmup:
        engine.decode_without_cuda_graph()

    if options.load_graph:
        print("Loading graphs to avoid compilation...", flush=True)
        with _reported(engine, "warmup with loading graph"):
            engine.load_graphs()
    elif options.compiled_parts:
        log.info("The first run compiles; --load_graph skips that once --save_graph has saved the graphs.")

    with _reported(engine, "warmup with run"):
        for _ in range(args.warmup):
            _generate(engine, request, "Warming up")

    with profiling.profiled(engine.device), _reported(engine, f"e2e ({request.steps} steps)"):
        images = _generate(engine, request, "Generating")

    for image, path in zip(images, paths):
        image_files.save(image, path)
        log.info("Saved %s", path)

    if options.save_graph:
        print("Saving graphs...", flush=True)
        with _reported(engine, "save graphs"):
            engine.save_graphs()


def _generate(engine: "Engine", request: Request, description: str) -> list[Image.Image]:
    with tqdm(desc=description, total=request.steps) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total  # img2img runs fewer steps, and some samplers more
            bar.update()

        return engine.generate(request, on_step=advance)


@contextlib.contextmanager
def _reported(engine: "Engine", what: str) -> Iterator[None]:
    """Print the block's time as OneDiff's script does: people parse these lines."""
    from onediff_sd.utils import profiling

    with profiling.timed(engine.device) as timing:
        yield
    print(f"{what} elapsed: {timing.seconds:.3f} s", flush=True)
