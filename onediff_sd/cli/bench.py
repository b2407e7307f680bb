"""Time a UNet's or a transformer's step beside eager PyTorch and torch.compile."""

import argparse
import json
from pathlib import Path
from typing import Any

from onediff_sd.bench.plan import ARCHITECTURES, CONTENDERS, EXTRAS, OPTIONAL, Plan
from onediff_sd.bench.tables import tables
from onediff_sd.bench.transformers import plan as transformers
from onediff_sd.bench.transformers.tables import tables as transformer_tables
from onediff_sd.cli import values
from onediff_sd.errors import OneDiffError
from onediff_sd.utils.files import check_writable, write_atomically

SIZE_FLAGS = {"height": "height", "width": "width", "frames": "frames", "text_length": "text"}
TRANSFORMER_FLAGS = ("strategies", "depth", "tiny", *SIZE_FLAGS, "gguf", "compile_mode")
TRANSFORMER_WORDS = ("sizes", "warm")  # of --also and --skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    names = ", ".join((*ARCHITECTURES, *transformers.ARCHITECTURES))
    models = f"{names} for that architecture with random weights, or as for generate (default: sd15 sdxl)"
    add("--model", nargs="+", default=ARCHITECTURES, help=models)
    add("--also", nargs="+", choices=(*EXTRAS, "sizes"), default=(), help="more to measure; sizes is for transformers")
    add("--skip", nargs="+", choices=(*OPTIONAL, "warm"), default=(), help="to leave out; warm is for transformers")
    steps = "of an image, and of a round of timing a UNet (default: 30)"
    add("--steps", type=values.at_least(1), default=30, help=steps)
    add("--output", type=Path, metavar="FILE", help="also write the figures here, as JSON")

    add = parser.add_argument_group("transformers").add_argument
    usual = f"to compare with eager (default: {' '.join(transformers.USUAL[1:])})"
    add("--strategies", nargs="+", choices=transformers.STRATEGIES, help=usual)
    add("--depth", type=values.at_least(2), help="an architecture's number of blocks (default: the published one)")
    add("--tiny", action="store_true", help="narrow architectures, to try the command on a CPU")
    add("--height", type=_pixels, help="in pixels (default: the architecture's own, as for the next three)")
    add("--width", type=_pixels, help="in pixels")
    add("--frames", type=values.at_least(1), help="of a video")
    add("--text_length", type=values.at_least(4), help="in tokens")
    add("--gguf", metavar="FILE", help="take the pipeline's transformer from this file")
    modes = ("reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
    add("--compile_mode", choices=modes, help="torch.compile's mode, for full, regional and hierarchical")


def _pixels(given: str) -> int:
    if not given.isdecimal() or int(given) < 64 or int(given) % 32:
        raise argparse.ArgumentTypeError(f"{given} is not a multiple of 32, from 64 up")
    return int(given)


def run(args: argparse.Namespace) -> None:
    if args.output:
        check_writable(args.output)

    from onediff_sd.bench import run as unet_bench
    from onediff_sd.bench.transformers import run as transformer_bench

    unets = [model for model in args.model if model in ARCHITECTURES or not transformer_bench.is_transformer(model)]
    others = [model for model in args.model if model not in unets]
    _check_flags(args, unets, others)
    unet_plan, transformer_plan = _unet_plan(args, unets), _transformer_plan(args)
    unet_bench.check(unet_plan)
    for model in others:
        transformer_bench.check(model, transformer_plan)

    machine, results = unet_bench.machine(), {model: dict[str, Any]() for model in args.model}
    print(", ".join(f"{name} {value}" for name, value in machine.items()))
    for model, rows in results.items():
        is_unet = model in unets
        turns = unet_bench.results(model, unet_plan) if is_unet else transformer_bench.results(model, transformer_plan)
        for name, figures in turns:
            rows[name] = rows.get(name, {}) | figures
            if args.output:  # as they come, so that a run cut short leaves what it had
                write_atomically(args.output, json.dumps({"machine": machine, "results": results}, indent=1).encode())
        for table in (tables if is_unet else transformer_tables)(model, rows):
            print(f"\n{table}", flush=True)
    if failed := [f"{name} on {m}" for m, rows in results.items() for name in rows if "failed" in rows[name]]:
        raise OneDiffError(f"These failed, for the reasons above: {', '.join(failed)}.")


def _check_flags(args: argparse.Namespace, unets: list[str], others: list[str]) -> None:
    """A flag that suits none of the models is a mistake."""
    words = [(flag, word) for flag in ("also", "skip") for word in getattr(args, flag)]
    for_unets = [f"--{flag} {word}" for flag, word in words if word not in TRANSFORMER_WORDS]
    for_others = [f"--{flag} {word}" for flag, word in words if word in TRANSFORMER_WORDS]
    for_others += [f"--{flag}" for flag in TRANSFORMER_FLAGS if getattr(args, flag)]
    for kind, flags, models in (("UNets", for_unets, unets), ("transformers", for_others, others)):
        if flags and not models:
            raise OneDiffError(f"{flags[0]} is for {kind}, and --model names none.")


def _unet_plan(args: argparse.Namespace, models: list[str]) -> Plan:
    contenders = tuple(name for name in CONTENDERS if name not in map(OPTIONAL.get, args.skip))
    return Plan(tuple(models), contenders, tuple(extra for extra in args.also if extra in EXTRAS), args.steps)


def _transformer_plan(args: argparse.Namespace) -> transformers.Plan:
    return transformers.Plan(
        strategies=tuple(args.strategies or ()),
        warm="warm" not in args.skip,
        other_sizes="sizes" in args.also,
        size={field: getattr(args, flag) for flag, field in SIZE_FLAGS.items() if getattr(args, flag)},
        depth=args.depth,
        tiny=args.tiny,
        gguf=args.gguf,
        compile_mode=args.compile_mode,
        steps=args.steps,
    )
