"""A clock that waits for the GPU, and the marks that Nsight reads."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn


@dataclass
class Timing:
    seconds: float = 0.0  # set when the block ends


@contextlib.contextmanager
def timed(device: torch.device) -> Iterator[Timing]:
    timing, synchronize = Timing(), torch.get_device_module(device).synchronize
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


def add_nvtx_ranges(pipe: Any) -> None:
    """Hooks only whole parts: a hook inside a compiled module would make it run uncompiled."""
    for name in ("text_encoder", "text_encoder_2"):
        if encoder := getattr(pipe, name, None):
            _add_range(encoder, "text encoding")
    _add_range(pipe.unet, "step")
    _add_range(pipe.vae.decoder, "decoding")


def _add_range(module: nn.Module, name: str) -> None:
    def push(*_: Any) -> None:
        torch.cuda.nvtx.range_push(name)

    def pop(*_: Any) -> None:
        torch.cuda.nvtx.range_pop()

    module.register_forward_pre_hook(push)
    module.register_forward_hook(pop, always_call=True)
