"""Where a step's time goes, by kind of kernel."""

from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

KINDS = {  # the first that matches
    "attention": ("attention", "attend", "sdpa", "flash", "fmha"),
    "GEMM and convolution": ("linear", "gemm", "nvjet", "conv2d"),  # one kernel can be either
    "norms": ("_norm_",),
    "quantizing": ("quantize", "measure_"),
}


def by_kind(step: Callable[[], object]) -> dict[str, float]:
    """Milliseconds of one step."""
    step()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        step()
        torch.cuda.synchronize()
    times = dict.fromkeys([*KINDS, "other"], 0.0)
    for event in profiler.key_averages():
        times[_kind(event.key)] += event.device_time_total / 1e3
    return times


def _kind(kernel: str) -> str:
    for kind, words in KINDS.items():
        if any(word in kernel for word in words):
            return kind
    return "other"
