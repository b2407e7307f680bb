"""Chooses between an op's kernels and its reference.

Most GPUs and Triton releases are ones that we cannot test. There, the first call of each new kernel
is compared with the reference. One that differs is built again without our rewrites of Triton's
output, and if it still differs, the reference runs in its place from then on.
"""

import functools
import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from onediff_sd.errors import notice_once
from onediff_sd.kernels.jit import gpu, launch
from onediff_sd.kernels.jit.variant import Kernel, Variant

Function = TypeVar("Function", bound=Callable[..., object])

# Rounding to 8 bits on either side of an edge stays well under these; a wrong kernel is far over.
MAX_ERROR = 0.04  # of the reference's norm
MAX_PEAK_ERROR = 0.15  # of its largest value


def op(reference: Callable[..., object]) -> Callable[[Function], Function]:
    """Make the function below an op: it runs on a GPU, and `reference` runs elsewhere."""

    def decorate(on_gpu: Function) -> Function:
        @functools.wraps(on_gpu)
        def run(x: Any, *args: object, **kwargs: object) -> object:
            if not gpu.has_kernels(x.device) or x.dtype not in gpu.KERNEL_DTYPES or 0 in x.shape:
                return reference(x, *args, **kwargs)
            if gpu.is_verified(x.device):
                return on_gpu(x, *args, **kwargs)
            calls = (functools.partial(function, x, *args, **kwargs) for function in (on_gpu, reference))
            return _checked(*calls, device=x.device)

        return run  # type: ignore[return-value]

    return decorate


def _checked(on_gpu: Callable[[], object], reference: Callable[[], object], *, device: torch.device) -> object:
    try:
        with launch.recording() as record:
            result = on_gpu()
        kernels = record.kernels.items()
        new = {variant: kernel for variant, kernel in kernels if launch.binaries[variant].passed is None}
        if not new or launch.is_precompiling() or _is_capturing(device):
            return result
        del result, record
        _judge(new, on_gpu, reference, device)
        return on_gpu()
    except launch.DistrustedKernel:
        return reference()


def _judge(
    kernels: dict[Variant, Kernel], on_gpu: Callable[[], object], reference: Callable[[], object], device: torch.device
) -> None:
    """They stay unchecked, for a later call, if this one cannot tell."""
    try:
        expected = _floats(reference())
        if not all(tensor.isfinite().all() and tensor.any() for tensor in expected):
            return
        passed = _agree(_floats(on_gpu()), expected)
        if not passed:
            launch.build(kernels, device, rewrite=False)
            passed = _agree(_floats(on_gpu()), expected)
            names = ", ".join(sorted({variant.kernel for variant in kernels}))
            cure = "it is built without our rewrites" if passed else "PyTorch's slower ops run in its place"
            notice_once(f"On this GPU and Triton, {names} differed from its reference, so {cure}.")
    except torch.OutOfMemoryError:  # a reference computes in float32
        return
    builder = importlib.import_module(f"{__package__}.build")
    for variant in kernels:
        launch.binaries[variant] = replace(launch.binaries[variant], passed=passed)
        builder.remember(variant, launch.binaries[variant])


def _floats(result: object) -> list[Tensor]:
    """Copies of what an op returned: tensors or 8-bit operands, alone or in a tuple."""
    parts = result if isinstance(result, tuple) else (result,)
    return [part.to(torch.float32, copy=True) if isinstance(part, Tensor) else part.dequantize() for part in parts]


def _agree(actual: list[Tensor], expected: list[Tensor]) -> bool:
    for ours, theirs in zip(actual, expected, strict=True):
        error = ours.sub_(theirs)
        close = error.norm() <= MAX_ERROR * theirs.norm()
        if not (close and error.norm(torch.inf) <= MAX_PEAK_ERROR * theirs.norm(torch.inf)):
            return False
    return True


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
