"""Time a UNet's or a transformer's step, and whole images, beside eager PyTorch and torch.compile."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path

from onediff_sd.bench import image_rows
from onediff_sd.bench import plan as names
from onediff_sd.bench.plan import Figures, Plan
from onediff_sd.bench.tables import tables
from onediff_sd.cli import values
from onediff_sd.errors import OneDiffError
from onediff_sd.utils.files import check_writable, write_atomically

SIZE_FLAGS = {"height": "height", "width": "width", "frames": "frames", "text_length": "text"}
TRANSFORMER_FLAGS = ("depth", "frames", "gguf")
COMPILE_MODES = ("reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")

# What --skip takes besides the names of variants and of image rows.
SKIP_WORDS = {
    "warm": ("warm",),
    "loaded": ("warm",),
    "peer": names.PEERS,
    "16-bit": ("default",),
    "run-time": ("int8-run-time",),
}
SKIPPABLE = (*names.PEERS, *names.OURS, *SKIP_WORDS, *image_rows.GROUPS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to measure").add_argument
    add(
        "--model",
        nargs="+",
        default=names.UNETS,
        help=f"{', '.join(names.ARCHITECTURES)} for that architecture with random weights, "
        "or as for generate (default: sd15 sdxl)",
    )
    add(
        "--variants",
        "--strategies",
        nargs="+",
        choices=names.VARIANTS,
        help=f"to compare with eager (default: {' '.join(names.FOR_UNETS)} for a UNet; "
        f"{' '.join(names.FOR_TRANSFORMERS)} for a transformer)",
    )
    add("--also", nargs="+", choices=names.EXTRAS, default=(), help="more to measure")
    add("--skip", nargs="+", choices=SKIPPABLE, default=(), help="variants, warm starts or image rows to leave out")
    add(
        "--steps",
        type=values.at_least(1),
        default=30,
        help="of an image, and of a round of timing a UNet (default: 30)",
    )
    add("--compile_mode", choices=COMPILE_MODES, help="torch.compile's mode, for the peers")

    add = parser.add_argument_group("sizes").add_argument
    add("--height", type=_side, help="in pixels (default: the model's own, as for the next three)")
    add("--width", type=_side, help="in pixels")
    add("--frames", type=values.at_least(1), help="of a video")
    add("--text_length", type=values.at_least(4), help="in tokens")
    add("--resolutions", nargs="+", type=_resolution, default=(), metavar="WxH", help="also time a step at each")
    add("--batches", nargs="+", type=values.at_least(1), default=(), metavar="N", help="also time a step at each")
    add("--depth", type=values.at_least(2), help="a transformer's number of blocks (default: the published one)")
    add("--tiny", action="store_true", help="narrow architectures, to try the command on a CPU")
    add("--gguf", metavar="FILE", help="take the pipeline's transformer from this file")

    add = parser.add_argument_group("running").add_argument
    add(
        "--parallel",
        type=values.at_least(1),
        default=1,
        metavar="N",
        help="processes that prepare side by side, before each is timed alone (default: 1)",
    )
    add("--prepare_timeout", type=values.at_least(1), metavar="SECONDS", help="give up a process that takes longer")
    add("--output", type=Path, metavar="FILE", help="also write the figures here as they arrive, as JSON")
    add("--show", type=Path, metavar="FILE", help="measure nothing, and print the tables of an earlier --output")


def _side(given: str) -> int:
    if not given.isdecimal() or int(given) < 64 or int(given) % 32:
        raise argparse.ArgumentTypeError(f"{given} is not a multiple of 32, from 64 up")
    return int(given)


def _resolution(given: str) -> dict[str, int]:
    width, _, height = given.lower().partition("x")
    if not all(side.isdecimal() and int(side) >= 32 and int(side) % 8 == 0 for side in (width, height)):
        raise argparse.ArgumentTypeError(f"{given} is not WIDTHxHEIGHT in multiples of 8 from 32 up, such as 832x1216")
    return {"width": int(width), "height": int(height)}


def run(args: argparse.Namespace) -> None:
    if args.show:
        _show(args.show)
        return
    if args.output:
        check_writable(args.output)

    from onediff_sd.bench import run as harness

    models = list(dict.fromkeys(args.model))
    plan = _plan(args)
    _check_flags(args, [harness.is_unet(model) for model in models])
    for model in models:
        harness.check(model, plan)

    machine = harness.machine()
    results: dict[str, Figures] = {model: {} for model in models}
    print(_described(machine), flush=True)
    for group in [models] if args.parallel > 1 else [[model] for model in models]:
        for job, figures in harness.results(group, plan, args.parallel, args.prepare_timeout):
            harness.merge(results[job.model], {job.variant: figures})
            if args.output:  # so that a run that is cut short leaves what it had
                report = {"machine": machine, "results": results}
                write_atomically(args.output, json.dumps(report, indent=1).encode())
        for model in group:
            _print(tables(model, results[model]))
    if failures := _failures(results):
        raise OneDiffError(f"These failed, for the reasons above: {', '.join(failures)}.")


def _plan(args: argparse.Namespace) -> Plan:
    batches = dict.fromkeys([*args.batches, *([8] if "batch" in args.also else [])])
    return Plan(
        variants=tuple(args.variants or ()),
        extras=tuple(args.also),
        skipped=frozenset(name for word in args.skip for name in SKIP_WORDS.get(word, [word])),
        size={field: getattr(args, flag) for flag, field in SIZE_FLAGS.items() if getattr(args, flag)},
        shapes=(*args.resolutions, *({"batch": batch} for batch in batches)),
        steps=args.steps,
        depth=args.depth,
        tiny=args.tiny,
        gguf=args.gguf,
        compile_mode=args.compile_mode,
    )


def _check_flags(args: argparse.Namespace, are_unets: list[bool]) -> None:
    """A flag that suits none of the models is a mistake."""
    for extra in args.also:
        if extra == "images" and "flux" in args.model:
            continue
        if extra in names.UNET_EXTRAS and not any(are_unets):
            also = " and flux" if extra == "images" else ""
            raise OneDiffError(f"--also {extra} is for UNets{also}, and --model names none.")
    for flag in TRANSFORMER_FLAGS:
        if getattr(args, flag) and all(are_unets):
            raise OneDiffError(f"--{flag} is for transformers, and --model names none.")


def _show(path: Path) -> None:
    try:
        report = json.loads(path.read_bytes())
        results = report["results"]
        machine = _described(report["machine"])
        parts = [part for model, variants in results.items() for part in tables(model, variants)]
    except OSError as error:
        raise OneDiffError(f"Cannot read {path}: {error.strerror}.") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise OneDiffError(f"{path} does not hold figures from this release's `bench --output`.") from error
    print(machine)
    _print(parts)
    _print(f"Failed: {failure}" for failure in _failures(results))


def _described(machine: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in machine.items())


def _print(parts: Iterable[str]) -> None:
    for part in parts:
        print(f"\n{part}", flush=True)


def _failures(results: dict[str, Figures]) -> list[str]:
    return [
        f"{variant} on {model} ({task})"
        for model, variants in results.items()
        for variant, figures in variants.items()
        for task in figures.get("failed", ())
    ]
