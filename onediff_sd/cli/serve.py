"""Serve OpenAI's images API over HTTP. It needs the extra [serve]."""

import argparse
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from importlib import util
from pathlib import Path
from typing import TYPE_CHECKING

from onediff_sd.cli import flags, values
from onediff_sd.cli.console import showing_progress
from onediff_sd.errors import OneDiffError
from onediff_sd.generation import image_files
from onediff_sd.generation.fields import Field
from onediff_sd.serve.config import DEFAULT_FIELDS, KEY_VARIABLE, Config, Limits
from onediff_sd.serve.errors import keep_logs_private

if TYPE_CHECKING:
    from onediff_sd.generation.model_options import ModelOptions
    from onediff_sd.serve.app import Workers

PACKAGES = ("fastapi", "prometheus_client", "pybase64", "python_multipart", "uvicorn")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    port = values.flag_type(Field("integer", "", minimum=0, maximum=65535).parse)
    add("--host", default="127.0.0.1", help=f"any but loopback needs {KEY_VARIABLE} set (default: 127.0.0.1)")
    add("--port", type=port, default=8000, metavar="N", help="0 takes a free one (default: 8000)")
    add("--served_model_name", type=values.text, metavar="NAME", help="default: the model's folder, file or hub id")
    add("--lora_dir", type=Path, metavar="DIR", help="its .safetensors files are the LoRAs that requests can name")
    add("--batch_size", type=values.at_least(1), default=4, metavar="N", help="most images at once (default: 4)")
    add("--safety_checker", action="store_true", help="keep the model's own, and refuse the images that it flags")

    add = parser.add_argument_group("limits").add_argument
    for limit in dataclasses.fields(Limits):
        help = f"{limit.metadata['help']} (default: {limit.default})"
        add(f"--{limit.name}", type=values.at_least(1), default=limit.default, metavar="N", help=help)

    add = parser.add_argument_group("images", "For what a request leaves out, and for the warm-up.").add_argument
    flags.add_fields(add, DEFAULT_FIELDS)
    flags.add_model_options(parser)
    flags.add_ray(parser)


def run(args: argparse.Namespace) -> None:
    config = _config(args)
    if not all(map(util.find_spec, PACKAGES)):
        raise OneDiffError('The server needs FastAPI and uvicorn: run `pip install ".[serve]"` in a checkout.')

    from onediff_sd.serve import safety, server

    keep_logs_private()
    options = flags.model_options(args)
    if config.safety_checker:
        safety.check_present(options.model)
    server.run(config, args.host, args.port, functools.partial(_started, options, config, args))


@contextlib.contextmanager
def _started(
    options: "ModelOptions", config: Config, args: argparse.Namespace, on_gpu_failure: Callable[[], None]
) -> Iterator["Workers"]:
    from onediff_sd.cluster.joining import connected
    from onediff_sd.serve.worker import in_process

    if not (args.workers or args.ray_address):
        with in_process(options, config, on_gpu_failure) as worker:
            yield worker
        return
    with connected("serve", args.ray_address, args.workers, options.device):
        from onediff_sd.serve import on_ray

        with on_ray.started(options, config, args.workers, showing_progress) as workers:
            yield workers


def _config(args: argparse.Namespace) -> Config:
    if args.lora_dir and not args.lora_dir.is_dir():
        raise OneDiffError(f"There is no folder {args.lora_dir} for --lora_dir.")
    if args.steps > args.max_steps:
        raise OneDiffError(f"--steps is {args.steps}, which is over --max_steps. Lower the one, or raise the other.")
    return Config(
        model_name=args.served_model_name or str(image_files.file_names(args.model)),
        batch_size=args.batch_size,
        lora_dir=args.lora_dir and args.lora_dir.resolve(),
        safety_checker=args.safety_checker,
        defaults=flags.request_fields(args),
        limits=Limits(**{limit.name: getattr(args, limit.name) for limit in dataclasses.fields(Limits)}),
    )
