"""A quick start for a command that loads a model. Most of a short run is imports, so other work goes on beside them."""

import argparse
import atexit
import contextlib
import gc
import importlib
from collections.abc import Iterator
from pathlib import Path

from onediff_sd.utils.gc import collector_paused

PACKED_FILES = ("*/diffusion_pytorch_model.int8.safetensors", "*/diffusion_pytorch_model.fp8.safetensors")


@contextlib.contextmanager
def starting(args: argparse.Namespace) -> Iterator[None]:
    """Imports the engine, while a packed model's 8-bit parts are read. Load the model inside."""
    with contextlib.ExitStack() as stack:
        with collector_paused():
            from onediff_sd.pipeline.placement import usable_device
            from onediff_sd.pipeline.tensor_files import reading_ahead

            files = [path for pattern in PACKED_FILES for path in Path(args.model).glob(pattern)]
            stack.enter_context(
                reading_ahead([] if args.offload or args.bits == 16 else files, usable_device(args.device))
            )
            importlib.import_module("onediff_sd.generation.engine")
            gc.freeze()  # the libraries' million objects stay to the end, so no collection need search them
        yield
    atexit.register(gc.freeze)  # nor the one at exit
