"""Calibrate a model for 8 bits, check its images, and report what that cost."""

import argparse
from pathlib import Path

from onediff_sd.cli import flags, values
from onediff_sd.errors import OneDiffError
from onediff_sd.quant.calibration.prompts import DEMO_CHECK_PROMPTS, DEMO_PROMPTS, read_prompts
from onediff_sd.utils.files import check_writable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    flags.add_model(add)
    add("--calibration", type=Path, metavar="FILE", help="default: under calibration/, where generate looks for it")
    add("--report", type=Path, metavar="FILE", help="default: beside the calibration file, ending in .html")
    add("--quantized_model", type=Path, metavar="DIR", help="also write the whole model, with 8-bit weights")
    add("--format", choices=("int8", "fp8"), default="int8", help="to check and to pack (default: int8)")
    add("--min_psnr", type=values.number, default=20.0, metavar="DB", help="against the float model (default: 20)")
    add("--prompts", type=Path, metavar="FILE", help="one on each line (default: the shipped prompts)")
    add("--check_prompts", type=Path, metavar="FILE", help="other prompts, to judge by (default: four shipped ones)")
    add("--steps", type=values.at_least(1), default=20, help="for each prompt (default: 20)")
    flags.add_size(add)
    add("--seed", type=values.seed, default=0, help="default: 0")


def run(args: argparse.Namespace) -> None:
    from onediff_sd.pipeline import models

    default = models.calibration_path(args.model)
    path = args.calibration or default
    report, packed = args.report or path.parent / f"{path.stem}.html", args.quantized_model
    _check_outputs(path, report, packed)
    demo = args.model == "demo"
    prompts = args.prompts or (DEMO_PROMPTS if demo else None)
    checks = args.check_prompts or (DEMO_CHECK_PROMPTS if demo else None)
    request = {"prompt": prompts and read_prompts(prompts), "height": args.height, "width": args.width}
    checking = {"check_prompts": checks and read_prompts(checks), "min_psnr": args.min_psnr, "report": report}
    models.check_model(args.model, config=args.config)

    from onediff_sd.generation import quantizing
    from onediff_sd.pipeline import packing

    loading = {"config": args.config, "device": args.device, "dtype": args.dtype}
    if packed:
        packing.check_packable(packed)
    else:
        loading["safety_checker"] = None  # only a packed model needs it
    pipe, verdict = quantizing.calibrate_model(
        args.model, loading, args.steps, request, format=args.format, seed=args.seed, **checking
    )
    verdict.calibration.save(path)

    print(f"{args.format} against float: {verdict.psnr:.1f} dB, SSIM {verdict.ssim:.4f}. See {report}")
    print(f"At 8 bits: {verdict.weight_share:.0%} of the weights, {verdict.arithmetic_share:.0%} of the arithmetic.")
    print(f"Wrote {path}, for {len(verdict.calibration.layers)} layers; {len(verdict.returned)} went back to 16 bits.")
    own = models.model_file(args.model, models.OWN_CALIBRATION)
    if path.resolve() == (own or default).resolve():
        print("`generate` finds it with the same --model.")
    elif own:
        print(f"The model's own {own} wins, unless `generate` is given --calibration {path}")
    else:
        print(f"To use it, give `generate` --calibration {path}")
    if packed:
        packing.pack(pipe, verdict.calibration, packed, args.format)
        print(f"Wrote {packed}, which needs no other file: give it as --model.")


def _check_outputs(calibration: Path, report: Path, packed: Path | None) -> None:
    if calibration.resolve() == report.resolve():
        raise OneDiffError(f"{report} cannot be both the calibration file and the report. Choose another --report.")
    for path in (calibration, report):
        check_writable(path)
        if packed and path.resolve().is_relative_to(packed.resolve()):
            raise OneDiffError(f"{path} would lie in {packed}, which is written whole. Choose another place for one.")
