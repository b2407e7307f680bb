"""Where a step's time goes, by kind of kernel."""

from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from onediff_sd.bench.architectures import step_arguments

KINDS = {
    "linear": ("linear", "gemm", "nvjet"),
    "convolution": ("conv2d", "fold_taps"),
    "attention": ("attention", "sdpa", "flash", "fmha"),
    "norms": ("_norm_",),
}


def by_kind(unet: Any) -> dict[str, float]:
    """Milliseconds of one step."""
    arguments = step_arguments(unet, 2, seed=0)
    unet(**arguments)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        unet(**arguments)
        torch.cuda.synchronize()
    times = dict.fromkeys([*KINDS, "other"], 0.0)
    for event in profiler.key_averages():
        kind = next((kind for kind, words in KINDS.items() if any(word in event.key for word in words)), "other")
        times[kind] += event.device_time_total / 1e3
    return times
