"""A clock that waits for the GPU, and the marks that Nsight reads."""

import contextlib
import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

STAGES = {
    "text_encoder": "text encoding",
    "text_encoder_2": "text encoding",
    "text_encoder_3": "text encoding",
    "unet": "step",
    "transformer": "step",
    "vae.decoder": "decoding",
}


@dataclass
class Timing:
    seconds: float = 0.0  # set when the block ends


@contextlib.contextmanager
def timed(device: torch.device) -> Iterator[Timing]:
    timing = Timing()
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    yield timing
    synchronize(device)
    timing.seconds = time.perf_counter() - start


@contextlib.contextmanager
def profiled(device: torch.device) -> Iterator[None]:
    """On a GPU, cudaProfilerStart and cudaProfilerStop enclose the block."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.profiler.profile():
        yield


def add_nvtx_ranges(pipe: object) -> None:
    """Hooks only whole parts: a hook inside a compiled module would make it run uncompiled."""
    for path, stage in STAGES.items():
        part = functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), pipe)
        if isinstance(part, nn.Module):
            _add_range(part, stage)


def _add_range(module: nn.Module, name: str) -> None:
    def push(*_: object) -> None:
        torch.cuda.nvtx.range_push(name)

    def pop(*_: object) -> None:
        torch.cuda.nvtx.range_pop()

    module.register_forward_pre_hook(push)
    module.register_forward_hook(pop, always_call=True)
