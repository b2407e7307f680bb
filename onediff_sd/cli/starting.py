"""A quick start for a command that loads a model. Most of a short run is imports, so other work goes on beside them."""

import argparse
import contextlib
import gc
import importlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from onediff_sd.utils.gc import collector_paused

if TYPE_CHECKING:
    import torch

PACKED_FILES = ("*/diffusion_pytorch_model.int8.safetensors", "*/diffusion_pytorch_model.fp8.safetensors")


@contextlib.contextmanager
def starting(args: argparse.Namespace) -> Iterator[None]:
    """Imports the engine, while the device starts and a packed model's 8-bit parts are read. Load the model inside."""
    with contextlib.ExitStack() as stack:
        with collector_paused():
            from onediff_sd.pipeline.placement import usable_device
            from onediff_sd.pipeline.tensor_files import reading_ahead

            device = usable_device(args.device)
            loader = stack.enter_context(ThreadPoolExecutor(1, "onediff_sd-start"))
            loader.submit(_load_libraries, device)
            files = [path for pattern in PACKED_FILES for path in Path(args.model).glob(pattern)]
            stack.enter_context(reading_ahead([] if args.offload or args.bits == 16 else files, device))
            importlib.import_module("onediff_sd.generation.engine")
            gc.freeze()  # the libraries' million objects stay to the end, so no collection need search them
        yield


def _load_libraries(device: "torch.device") -> None:
    """The first convolution and GEMMs load cuDNN and cuBLAS, which takes most of a second."""
    import torch
    import torch.nn.functional as F

    x = torch.zeros(64, 64, device=device)
    F.conv2d(x.view(1, 4, 32, 32), x[:4, :4].reshape(4, 4, 1, 1))
    F.linear(x.half(), x.half(), x[0].half())
    torch.mm(x.half(), x.half())
