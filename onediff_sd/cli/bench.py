"""Time a UNet step at 8 and 16 bits beside eager PyTorch and torch.compile."""

import argparse
import json
from pathlib import Path
from typing import Any

from onediff_sd.bench.plan import ARCHITECTURES, CONTENDERS, EXTRAS, OPTIONAL, Plan
from onediff_sd.bench.tables import tables
from onediff_sd.cli import values
from onediff_sd.files import check_writable, write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    models = "sd15 or sdxl for that architecture with random weights, or as for generate (default: both of those)"
    add("--model", nargs="+", default=ARCHITECTURES, help=models)
    add("--also", nargs="+", choices=EXTRAS, default=(), help="more to measure")
    add("--skip", nargs="+", choices=OPTIONAL, default=(), help="contenders to leave out")
    add("--steps", type=values.at_least(1), default=30, help="of a picture, and of a round of timing (default: 30)")
    add("--output", type=Path, metavar="FILE", help="also write the figures here, as JSON")


def run(args: argparse.Namespace) -> None:
    if args.output:
        check_writable(args.output)

    from onediff_sd.bench import run as benchmark

    contenders = tuple(name for name in CONTENDERS if name not in map(OPTIONAL.get, args.skip))
    plan = Plan(tuple(args.model), contenders, tuple(args.also), args.steps)
    benchmark.check(plan)
    machine, results = benchmark.machine(), {model: dict[str, Any]() for model in plan.models}
    print(", ".join(f"{name} {value}" for name, value in machine.items()))
    for model in plan.models:
        for contender, figures in benchmark.results(model, plan):
            results[model][contender] = figures
            if args.output:  # as they come, so that a run cut short leaves what it had
                write_atomically(args.output, json.dumps({"machine": machine, "results": results}, indent=1).encode())
        for table in tables(model, results[model]):
            print(f"\n{table}", flush=True)
