"""Generate an image for each prompt of a file. Run again, it finishes what is left."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from onediff_sd.batch.rows import read_rows
from onediff_sd.cli import flags, values
from onediff_sd.cli.console import showing_progress
from onediff_sd.errors import OneDiffError
from onediff_sd.generation.request import FIELDS

if TYPE_CHECKING:
    from onediff_sd.batch.job import Workers
    from onediff_sd.generation.model_options import ModelOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("job").add_argument
    add("--prompts", type=Path, required=True, metavar="FILE", help="one on each line, or a .json, .jsonl or .csv file")
    add("--ignore_fields", nargs="+", default=[], metavar="NAME", help="columns or keys of that file to leave out")
    add("--output", type=Path, required=True, metavar="DIR", help="for the images and manifest.jsonl")
    add("--batch_size", type=values.at_least(1), default=4, metavar="N", help="images generated together (default: 4)")

    add = parser.add_argument_group("images", "A column of the same name wins; its LoRAs are added.").add_argument
    flags.add_fields(add, [name for name in FIELDS if name != "prompt"])
    flags.add_model_options(parser)
    flags.add_ray(parser)


def run(args: argparse.Namespace) -> None:
    rows = read_rows(args.prompts, flags.request_fields(args), args.ignore_fields)

    from onediff_sd.batch import job
    from onediff_sd.batch.folder import MANIFEST

    workers = _started(flags.model_options(args), args)
    done = job.run(args.prompts, rows, args.output, args.batch_size, workers)
    print(f"{done.generated} generated in {done.seconds:.1f} s, {done.earlier} already there, {done.failed} failed.")
    if done.failed:
        raise OneDiffError(
            f"{done.failed} of {len(rows)} rows failed; {args.output / MANIFEST} says why. "
            "Mend them and run this again to generate just those."
        )


@contextlib.contextmanager
def _started(options: "ModelOptions", args: argparse.Namespace) -> Iterator["Workers"]:
    from onediff_sd.batch.in_process import InProcess
    from onediff_sd.cluster.joining import connected

    if not (args.workers or args.ray_address):
        yield InProcess(options)
        return
    with connected("data", args.ray_address, args.workers, options.device):
        from onediff_sd.batch.on_ray import OnRay

        yield OnRay(options, args.workers, showing_progress)
