"""Which GPU a tensor is on, and whether our kernels run there."""

import functools
import importlib
from typing import NamedTuple

import torch

from onediff_sd.errors import notice_once
from onediff_sd.kernels.jit.language import HAS_TRITON, INTERPRETED

KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
HOPPER_CAPABILITY = 90
VERIFIED = {(90, "3.6")}  # GPU generations and Triton releases on which the op tests have passed
GLUON_RELEASES = ("3.6", "3.7", "3.8", "3.9")


class Gpu(NamedTuple):
    capability: int  # 90 is sm_90
    sms: int
    name: str = ""

    @property
    def hopper(self) -> bool:
        return self.capability == HOPPER_CAPABILITY


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu(90, 132)  # what the interpreter stands in for
    properties = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count, properties.name)


def has_kernels(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if torch.version.hip:  # ROCm calls its devices "cuda" too
        reason = "This is an AMD GPU"
    elif not HAS_TRITON:
        reason = "Triton is not installed"
    elif gpu_of(device).capability < 80:
        reason = "This GPU is older than Ampere"
    else:
        return True
    notice_once(f"{reason}, so PyTorch's slower ops run in place of the fused kernels.")
    return False


def has_gluon(gpu: Gpu) -> bool:
    """Gluon's interface is experimental, so it is used only with releases that our kernels compile with."""
    return gpu.hopper and not INTERPRETED and triton_release() in GLUON_RELEASES


def triton_version() -> str:
    return importlib.import_module("triton").__version__ if HAS_TRITON else "absent"


@functools.cache
def triton_release() -> str:
    return ".".join(triton_version().split(".")[:2])


@functools.cache
def is_verified(device: torch.device) -> bool:
    """Anywhere else, each new kernel is checked against its reference before it is trusted."""
    return (gpu_of(device).capability, triton_release()) in VERIFIED
