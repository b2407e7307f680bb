"""Chooses between an op's reference and its kernel, and launches kernels, building each variant once."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from onediff_sd.errors import notice_once
from onediff_sd.kernels.jit import build, driver

Function = TypeVar("Function", bound=Callable[..., Any])
Value: TypeAlias = tl.tensor  # inside a kernel: a pointer, a scalar or a block

INTERPRETED = triton.knobs.runtime.interpret
KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

binaries: dict[build.Variant, driver.Binary] = {}
_rehearsal: ContextVar["Rehearsal | None"] = ContextVar("rehearsal", default=None)


class Gpu(NamedTuple):
    capability: int  # 90 is sm_90
    processors: int

    @property
    def hopper(self) -> bool:
        return self.capability == 90


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu(90, 132)  # what the interpreter stands in for
    properties = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count)


def has_kernels(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if gpu_of(device).capability < 80:
        notice_once("This GPU is older than Ampere, so PyTorch's slower ops run in place of the fused kernels.")
        return False
    return True


def op(reference: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make the function below an op: it runs on a GPU, and `reference` runs elsewhere."""

    def decorate(on_gpu: Function) -> Function:
        @functools.wraps(on_gpu)
        def run(x: Any, *args: Any, **kwargs: Any) -> Any:
            fused = has_kernels(x.device) and x.dtype in KERNEL_DTYPES and 0 not in x.shape
            return (on_gpu if fused else reference)(x, *args, **kwargs)

        return run  # type: ignore[return-value]

    return decorate


class Rehearsal:
    """What a run asked for. Its results are void if it had to skip a kernel that was not built yet."""

    def __init__(self) -> None:
        self.used: set[build.Variant] = set()
        self.missing: dict[build.Variant, Any] = {}  # with their kernels


@contextlib.contextmanager
def rehearse() -> Iterator[Rehearsal]:
    """Inside, kernels that are not built yet are skipped. Leaving builds them all, side by side."""
    rehearsal = Rehearsal()
    token = _rehearsal.set(rehearsal)
    try:
        yield rehearsal
    finally:
        _rehearsal.reset(token)
    # Triton's front end takes them in turn, so those that take longest after it go first.
    variants = sorted(rehearsal.missing, key=lambda variant: -_effort(rehearsal.missing[variant], variant))
    building = {variant: build.build(rehearsal.missing[variant], variant) for variant in variants}
    binaries.update({variant: future.result() for variant, future in building.items()})


def _effort(kernel: Any, variant: build.Variant) -> int:
    """The elements of its tile, which the length of its code follows."""
    size = {name: value for name, (_, value) in zip(kernel.arg_names, variant.parameters)}.get
    return size("BM", size("BR", 1)) * (size("BN", size("BC", 1)) + size("EXTRA", 0))


def load(variants: Iterable[build.Variant], device: torch.device) -> None:
    """Put built kernels on the device now, and not in the middle of recording a CUDA graph."""
    with torch.cuda.device(device):
        for variant in variants:
            driver.loaded(binaries[variant], device)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A kernel's output. A rehearsal gets zeros, so that what follows a skipped kernel reads no wild values."""
    return (torch.zeros if _rehearsal.get() else torch.empty)(shape, dtype=dtype, device=device)


def dense(x: Any) -> Any:
    """`x` as kernels read it: contiguous, from an address that is a multiple of 16. None stays None."""
    if x is None or (x.is_contiguous() and x.data_ptr() % 16 == 0):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def in_blocks(x: Tensor, block: Sequence[int]) -> TensorDescriptor:
    """`x` as Hopper's bulk copy engine takes it. An axis of size one may come with a stride that it would refuse."""
    strides = [stride if size > 1 else 16 for size, stride in zip(x.shape[:-1], x.stride())]
    return TensorDescriptor(x, x.shape, [*strides, 1], list(block))


def launch(
    kernel: Any, grid: Sequence[int], *, warps: int = 4, stages: int = 1, registers: int | None = None, **arguments: Any
) -> None:
    """Run `kernel` on the device of its argument `out`."""
    if INTERPRETED:
        kernel[tuple(grid)](**arguments)
        return
    device = arguments["out"].device
    for value in arguments.values():
        tensor = value.base if isinstance(value, TensorDescriptor) else value
        if isinstance(tensor, Tensor) and tensor.device != device:
            raise RuntimeError(f"Expected all tensors to be on {device}, but one is on {tensor.device}.")
    capability = gpu_of(device).capability
    variant = build.variant_of(kernel, arguments, capability, warps, stages, registers)
    if rehearsal := _rehearsal.get():
        rehearsal.used.add(variant)
        if variant not in binaries:
            rehearsal.missing[variant] = kernel
        if rehearsal.missing:
            return
    elif variant not in binaries:
        binaries[variant] = build.build(kernel, variant).result()
    driver.start(binaries[variant], grid, arguments, device)
