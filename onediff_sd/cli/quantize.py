"""Measure a model and write the calibration file that runs it at 8 bits."""

import argparse
from pathlib import Path

from onediff_sd.cli import values
from onediff_sd.files import check_writable
from onediff_sd.quant.prompts import DEMO_PROMPTS, read_prompts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a diffusers folder, a hub id, a .safetensors checkpoint, or demo")
    add("--calibration", type=Path, metavar="FILE", help="default: under calibration/, where generate looks for it")
    add("--prompts", type=Path, metavar="FILE", help="one on each line (default: the shipped prompts)")
    add("--steps", type=values.at_least(1), default=20, help="for each prompt (default: 20)")
    add("--height", type=values.pixels, help="a multiple of 8 (default: the model's own)")
    add("--width", type=values.pixels, help="a multiple of 8 (default: the model's own)")
    add("--seed", type=values.seed, default=0, help="default: 0")
    add("--device", type=values.device, help="cpu, cuda or cuda:N (default: cuda if there is one)")
    add("--dtype", choices=("float16", "bfloat16", "float32"), help="default: float16 on a GPU, else float32")


def run(args: argparse.Namespace) -> None:
    from onediff_sd.pipeline import models

    default = models.calibration_path(args.model)
    path = args.calibration or default
    check_writable(path)
    prompts = args.prompts or (DEMO_PROMPTS if args.model == "demo" else None)
    request = {"prompt": prompts and read_prompts(prompts), "height": args.height, "width": args.width}
    models.check_model(args.model)

    import torch

    from onediff_sd.pipeline.quantizing import calibrate_model

    dtype, generator = args.dtype and getattr(torch, args.dtype), torch.Generator().manual_seed(args.seed)
    calibration = calibrate_model(args.model, args.device, dtype, args.steps, generator=generator, **request)
    calibration.save(path)

    print(f"Wrote {path}, for {len(calibration.layers)} layers at 8 bits.")
    own = models.model_file(args.model, models.OWN_CALIBRATION)
    if path.resolve() == (own or default).resolve():
        print("`generate` finds it with the same --model.")
    elif own:
        print(f"The model's own {own} wins, unless `generate` is given --calibration {path}")
    else:
        print(f"To use it, give `generate` --calibration {path}")
