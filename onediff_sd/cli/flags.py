"""The flags that several commands share. `add` is the `add_argument` of a parser or of one of its groups."""

import argparse
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onediff_sd.backends import BACKENDS
from onediff_sd.cli import values
from onediff_sd.errors import OneDiffError
from onediff_sd.generation.schedulers import SCHEDULERS

if TYPE_CHECKING:
    from onediff_sd.generation.model_options import ModelOptions

Add = Callable[..., object]


def add_source(add: Add) -> None:
    add("--model", required=True, help="a diffusers folder, a hub id, a .safetensors checkpoint, or demo")
    add("--config", metavar="DIR", help="a diffusers folder with a checkpoint's configs (default: from the hub)")


def add_model(add: Add) -> None:
    add_source(add)
    add("--device", type=values.device, help="cpu, cuda or cuda:N (default: cuda if there is one)")
    add("--dtype", choices=("float16", "bfloat16", "float32"), help="default: float16 on a GPU, else float32")


def add_bits(add: Add) -> None:
    add("--bits", type=int, choices=(8, 16), default=8, help="8 needs a calibration file (default: 8)")
    add("--format", choices=("int8", "fp8"), help="of the 8 bits (default: int8, or a packed model's own)")
    add("--calibration", type=Path, metavar="FILE", help="default: the model's own, else the one that quantize wrote")


def add_weights(add: Add) -> None:
    add_bits(add)
    add("--lora", type=values.weighted_path, action="append", default=[], metavar="PATH[:WEIGHT]", help="repeatable")


def add_size(add: Add) -> None:
    for side in ("--height", "--width"):
        add(side, type=values.pixels, help="a multiple of 8 (default: the model's own)")


def add_generating(add: Add) -> None:
    add("--negative_prompt", type=values.text, help="what an image should not show")
    add_size(add)
    add("--steps", type=values.at_least(1), default=30, help="default: 30")
    add("--seed", type=values.seed, default=1, help="of the first image; the others count up from it (default: 1)")
    add("--guidance_scale", type=values.number, help="1 or less turns guidance off (default: the pipeline's own)")
    add("--scheduler", choices=SCHEDULERS, help="default: the model's own")


def add_compiling(add: Add) -> None:
    switch: dict[str, Any] = {"type": values.boolean, "metavar": "BOOL"}
    add("--compile", **switch, default=True, help="the UNet and the VAE's decoder (default: true)")
    add("--compile_text_encoder", **switch, default=False, help="default: false")
    add("--backend", choices=BACKENDS, default="fused", help="default: fused")
    add("--graph", **switch, default=True, help="replay the kernels as CUDA graphs (default: true)")
    add("--save_graph", action="store_true", help="save the compiled graphs after generating")
    add("--load_graph", action="store_true", help="load saved graphs instead of compiling")
    add("--graph_dir", type=Path, default=Path("graphs"), metavar="DIR", help="default: graphs")


def check_generating(args: argparse.Namespace) -> None:
    """Refuse flags that contradict each other."""
    if (args.save_graph or args.load_graph) and not (args.compile or args.compile_text_encoder):
        raise OneDiffError("With --compile false there are no graphs to save or load: leave out one of those flags.")
    if args.negative_prompt and not is_guided(args):
        raise OneDiffError("A --negative_prompt works through guidance, so it needs a --guidance_scale above 1.")


def is_guided(args: argparse.Namespace) -> bool:
    return args.guidance_scale is None or args.guidance_scale > 1


def nth_seed(args: argparse.Namespace, index: int) -> int:
    seed = args.seed + index
    return seed if seed < 2**64 else seed - 2**64


def model_options(args: argparse.Namespace) -> "ModelOptions":
    """This imports PyTorch."""
    from onediff_sd.generation.model_options import ModelOptions

    options = ModelOptions(**{field.name: getattr(args, field.name) for field in dataclasses.fields(ModelOptions)})
    options.check_files()
    return options
