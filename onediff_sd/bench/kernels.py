"""Where a step's time goes, by kind of kernel."""

from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

KINDS = {  # the first that matches
    "attention": ("attention", "attend", "sdpa", "flash", "fmha"),
    "GEMM and convolution": ("linear", "gemm", "nvjet", "conv2d"),  # one kernel can be either
    "norms": ("_norm_",),
    "quantizing": ("quantize", "measure_"),
}


def by_kind(step: Callable[[], object]) -> dict[str, float]:
    """Milliseconds of one step. A kernel that starts early is not charged for its wait."""
    step()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        step()
        torch.cuda.synchronize()
    times = dict.fromkeys([*KINDS, "other"], 0.0)
    kernels = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    last_end = 0.0
    for kernel in sorted(kernels, key=lambda kernel: kernel.time_range.end):
        times[_kind(kernel.name)] += (kernel.time_range.end - max(kernel.time_range.start, last_end)) / 1e3
        last_end = kernel.time_range.end
    return times


def _kind(kernel: str) -> str:
    for kind, words in KINDS.items():
        if any(word in kernel for word in words):
            return kind
    return "other"
