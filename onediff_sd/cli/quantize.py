"""Calibrate a model for 8 bits, check its images, and report what that cost."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from onediff_sd.cli import flags, values
from onediff_sd.errors import CalibrationError, OneDiffError, log
from onediff_sd.quant.calibration.prompts import DEMO_CHECK_PROMPTS, DEMO_PROMPTS, read_prompts
from onediff_sd.utils.files import check_writable

if TYPE_CHECKING:
    from onediff_sd.quant.calibration.verdict import Verdict

USAGE_FIELDS = ("guidance_scale", "scheduler", "timestep_spacing", "loras", "control_image")
MIN_PSNR_HELP = "the mean against the float model; the worst image may be 3 dB below it (default: 20)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    flags.add_model(add)
    flags.add_vae(add)
    add("--calibration", type=Path, metavar="FILE", help="default: under calibration/, where generate looks for it")
    add("--report", type=Path, metavar="FILE", help="default: beside the calibration file, ending in .html")
    add("--quantized_model", type=Path, metavar="DIR", help="also write the whole model, with 8-bit weights")
    add("--format", choices=("int8", "fp8"), default="int8", help="to check and to pack (default: int8)")
    add("--min_psnr", type=values.number, default=20.0, metavar="DB", help=MIN_PSNR_HELP)
    add("--check_prompts", type=Path, metavar="FILE", help="other prompts, to judge by (default: eight shipped ones)")
    add("--seed", type=values.seed, default=0, help="default: 0")

    add = parser.add_argument_group("how the model will be used").add_argument
    add("--prompts", type=Path, metavar="FILE", help="one on each line (default: the shipped prompts)")
    add("--steps", type=values.at_least(1), default=20, help="for each prompt (default: 20)")
    flags.add_size(add)
    add("--controlnet", action="append", default=[], metavar="PATH", help="to calibrate with the model; repeatable")
    flags.add_fields(add, USAGE_FIELDS)


def run(args: argparse.Namespace) -> None:
    from onediff_sd.pipeline import calibration_files, models

    path = args.calibration or calibration_files.calibration_path(args.model)
    report = args.report or path.parent / f"{path.stem}.html"
    packed = args.quantized_model
    _check_outputs(path, report, packed)
    prompts = _read_prompts(args.prompts, args.model, DEMO_PROMPTS)
    check_prompts = _read_prompts(args.check_prompts, args.model, DEMO_CHECK_PROMPTS)
    models.check_model(args.model, config=args.config)

    from onediff_sd.generation import quantizing
    from onediff_sd.pipeline import packing
    from onediff_sd.quant.parts import controlnets_of

    loading = {"config": args.config, "device": args.device, "dtype": args.dtype}
    if args.vae:
        loading["vae"] = args.vae
    if packed:
        packing.check_packable(packed)
    else:
        loading["safety_checker"] = None  # only a packed model needs it
    fields = {name: getattr(args, name) for name in ("width", "height", "steps", *USAGE_FIELDS)}
    usage = quantizing.Usage(prompts, controlnets=args.controlnet, **fields)
    ignores = ["vae"] if args.vae_bits == 16 else []
    check = quantizing.Check(args.format, args.min_psnr, report, check_prompts, args.seed, ignores)
    pipe, verdict = quantizing.calibrate_model(args.model, loading, usage, check)
    verdict.calibration.save(path)
    if args.calibration is None:
        _keep_a_copy(verdict, calibration_files.cache_folder() / path.name)

    _print_verdict(verdict, path, report)
    print(_how_to_use(path, args.model))
    if packed:
        packing.pack(pipe, verdict.calibration, packed, args.format)
        print(f"Wrote {packed}, which needs no other file: give it as --model.")
        for name in controlnets_of(pipe):
            print(f"For its ControlNet, give --controlnet {packed / name}")
    if args.loras:
        print("No LoRA is part of what was written: give `generate` the same --lora.")


def _check_outputs(calibration: Path, report: Path, packed: Path | None) -> None:
    if calibration.resolve() == report.resolve():
        raise OneDiffError(f"{report} cannot be both the calibration file and the report. Choose another --report.")
    for path in (calibration, report):
        check_writable(path)
        if packed and path.resolve().is_relative_to(packed.resolve()):
            raise OneDiffError(f"{path} would lie in {packed}, which is written whole. Choose another place for one.")


def _read_prompts(given: Path | None, model: str, for_the_demo: Path) -> list[str] | None:
    if given:
        return read_prompts(given)
    return read_prompts(for_the_demo) if model == "demo" else None


def _keep_a_copy(verdict: "Verdict", path: Path) -> None:
    try:
        verdict.calibration.save(path)
    except CalibrationError as error:
        log.warning("%s So a command that is run from another folder needs --calibration.", error)


def _print_verdict(verdict: "Verdict", path: Path, report: Path) -> None:
    from onediff_sd.quant.calibration.file import part_path

    psnr = f"{verdict.psnr:.1f} dB, the worst of {len(verdict.pairs)} images {verdict.worst_psnr:.1f} dB"
    print(f"{verdict.format} against float: {psnr}, SSIM {verdict.ssim:.4f}. See {report}")
    print(f"At 8 bits: {_shares(verdict)}.")
    print(f"Wrote {path}, {_layers(verdict)}.")
    for name, part in verdict.parts.items():
        if part.calibration.layers:
            print(f"The {name} at 8 bits: {_shares(part)}. Its worst image has {part.worst_psnr:.1f} dB.")
            print(f"Wrote {part_path(path, name)}, {_layers(part)}.")
        else:
            print(f"The {name} stays at 16 bits: its images were too far from float at 8.")


def _shares(verdict: "Verdict") -> str:
    return f"{verdict.weight_share:.0%} of the weights, {verdict.arithmetic_share:.0%} of the arithmetic"


def _layers(verdict: "Verdict") -> str:
    return f"for {len(verdict.calibration.layers)} layers; {len(verdict.returned)} went back to 16 bits"


def _how_to_use(path: Path, model: str) -> str:
    from onediff_sd.pipeline import calibration_files, models

    own = models.model_file(model, models.OWN_CALIBRATION)
    if path.resolve() == (own or calibration_files.calibration_path(model)).resolve():
        return "`generate` finds it with the same --model."
    if own:
        return f"While it fits the weights, the model's own {own} wins, unless `generate` is given --calibration {path}"
    return f"To use it, give `generate` --calibration {path}"
