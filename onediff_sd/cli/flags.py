"""The flags that several commands share. `add` is the `add_argument` of a parser or of one of its groups."""

import argparse
import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from onediff_sd.backends import BACKENDS
from onediff_sd.cli import values
from onediff_sd.generation.request import FIELDS
from onediff_sd.utils.types import Kwargs

if TYPE_CHECKING:
    from onediff_sd.generation.model_options import ModelOptions

Add = Callable[..., object]

METAVARS = {"text": "TEXT", "integer": "N", "number": "X", "image": "FILE", "lora": "PATH[:WEIGHT]"}


def add_source(add: Add) -> None:
    add("--model", required=True, help="a diffusers folder, a hub id, a .safetensors checkpoint, or demo")
    add(
        "--config",
        metavar="DIR",
        help="a diffusers folder with a checkpoint's tokenizer and settings (default: the usual)",
    )


def add_vae(add: Add) -> None:
    add("--vae", metavar="PATH", help="another VAE: a file, a folder or a hub id")
    add("--vae_bits", type=int, choices=(8, 16), default=8, help="16 keeps the VAE's decoder in float (default: 8)")


def add_model(add: Add) -> None:
    add_source(add)
    add("--device", type=values.device, help="cpu, cuda or cuda:N (default: cuda if there is one)")
    add(
        "--dtype",
        choices=("float16", "bfloat16", "float32"),
        help="default: on a GPU float16, or bfloat16 for a transformer; else float32",
    )


def add_bits(add: Add) -> None:
    add("--bits", type=int, choices=(8, 16), default=8, help="8 needs a calibration file (default: 8)")
    add("--format", choices=("int8", "fp8"), help="of the 8 bits (default: int8, or a packed model's own)")
    add("--calibration", type=Path, metavar="FILE", help="default: the model's own, else the one that quantize wrote")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """A flag for each field of `ModelOptions`."""
    add = parser.add_argument_group("model").add_argument
    add_model(add)
    add_bits(add)
    add_vae(add)
    repeatable: Kwargs = {"action": "append", "default": [], "metavar": "PATH"}
    add("--controlnet", **repeatable, help="a file, a folder or a hub id; repeatable")
    add("--embedding", **repeatable, dest="embeddings", help="a textual inversion; repeatable")
    add("--ip_adapter", metavar="PATH", help="its weights: a file, or OWNER/REPOSITORY/FILE on the hub")
    add("--image_encoder", metavar="PATH", help="the IP-Adapter's (default: image_encoder beside its weights)")
    add("--offload", action="store_true", help="keep only the part that is running on the GPU")
    add("--vae_tiling", action="store_true", help="encode and decode large images in tiles, in less memory")

    add = parser.add_argument_group("compiling").add_argument
    switch: Kwargs = {"type": values.boolean, "metavar": "BOOL"}
    add("--compile", **switch, default=True, help="the denoiser, the VAE and any ControlNet (default: true)")
    add("--compile_text_encoder", **switch, help="default: as --compile")
    add("--backend", choices=BACKENDS, default="fused", help="default: fused")
    add("--graph", **switch, default=True, help="replay the kernels as CUDA graphs (default: true)")
    add("--save_graph", action="store_true", help="save the compiled graphs after generating")
    add("--load_graph", action="store_true", help="load saved graphs instead of compiling")
    add("--graph_dir", type=Path, default=Path("graphs"), metavar="DIR", help="default: graphs")


def add_ray(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("on Ray, with the extra [ray]").add_argument
    add("--workers", type=values.at_least(1), metavar="N", help="one for each GPU (default: generate in this process)")
    add("--ray_address", metavar="ADDRESS", help="HOST:PORT or auto; by default it uses all of that cluster's GPUs")


def model_options(args: argparse.Namespace) -> "ModelOptions":
    """Checked as far as they can be before the model is loaded. This imports PyTorch."""
    from onediff_sd.generation.model_options import ModelOptions

    options = ModelOptions(**{field.name: getattr(args, field.name) for field in dataclasses.fields(ModelOptions)})
    options.check()
    return options


def add_fields(add: Add, names: Iterable[str]) -> None:
    """A flag for each of these fields of `Request`, stored under the field's name."""
    for name in names:
        field = FIELDS[name]
        flag: Kwargs = {"default": field.default, "help": field.help, "metavar": METAVARS[field.kind]}
        if field.repeatable:
            flag |= {"action": "append", "default": [], "help": f"{field.help}; repeatable"}
        elif field.choices:
            flag |= {"metavar": "NAME", "help": f"{', '.join(field.choices)} ({field.help})"}
        elif field.default is not None:
            flag |= {"help": f"{field.help} (default: {field.default})"}
        add(f"--{field.flag}", dest=name, type=values.flag_type(field.parse_item), **flag)


def add_size(add: Add) -> None:
    for side in ("--height", "--width"):
        add(side, type=values.pixels, help="a multiple of 8 (default: the model's own)")


def request_fields(args: argparse.Namespace) -> Kwargs:
    """The fields of `Request` that the command has flags for."""
    return {name: getattr(args, name) for name in FIELDS if hasattr(args, name)}
