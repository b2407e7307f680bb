"""Launches kernels, building each variant once."""

import contextlib
import importlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import overload

import torch
from torch import Tensor

from onediff_sd.errors import notice_once
from onediff_sd.kernels.jit import build_processes, driver, gpu
from onediff_sd.kernels.jit.language import INTERPRETED, TensorDescriptor
from onediff_sd.kernels.jit.variant import Kernel, Variant, flattened, parameters_of, specialize, toolchain
from onediff_sd.utils.gc import collector_paused

OWN_BUILDS = 3  # this process gets through so many while another one starts

binaries: dict[Variant, driver.Binary] = {}


class DistrustedKernel(Exception):
    """A kernel that could not be built or failed its check. Its op runs the reference instead."""


@dataclass
class Record:
    """What the ops inside a `recording` did."""

    kernels: dict[Variant, Kernel] = field(default_factory=dict)
    allocations: list[Tensor] | None = None  # kept only if asked for, since none of their memory can be used again
    launches: list[driver.Launch] = field(default_factory=list)


@dataclass
class Precompilation:
    """What the ops inside `precompile` asked for."""

    used: set[Variant] = field(default_factory=set)
    missing: dict[Variant, Kernel] = field(default_factory=dict)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))


_record: ContextVar[Record | None] = ContextVar("record", default=None)
_precompilation: ContextVar[Precompilation | None] = ContextVar("precompilation", default=None)


def launch(
    kernel: Kernel,
    grid: Sequence[int],
    *,
    warps: int = 4,
    stages: int = 1,
    registers: int | None = None,
    **arguments: object,
) -> None:
    """Run `kernel` on the device of its tensors."""
    if INTERPRETED:
        kernel[tuple(grid)](**arguments)
        return
    arguments = flattened(kernel, arguments)
    device = _device_of(arguments.values())
    parameters = tuple(map(specialize, parameters_of(kernel), arguments.values()))
    variant = Variant(kernel.__name__, gpu.gpu_of(device).capability, warps, stages, registers, parameters)
    if precompilation := _precompilation.get():
        precompilation.used.add(variant)
        precompilation.device = device
        if variant not in binaries:
            precompilation.missing[variant] = kernel
            return
    elif variant not in binaries:
        build({variant: kernel}, device)
    if binaries[variant].passed is False:
        raise DistrustedKernel(variant.kernel)
    if precompilation:
        return
    with torch.cuda.device(device.index):
        call = driver.Launch(binaries[variant], grid, arguments, device)
        call.start()
    if record := _record.get():
        record.kernels[variant] = kernel
        record.launches.append(call)


def _device_of(arguments: Iterable[object]) -> torch.device:
    tensors = (getattr(value, "base", value) for value in arguments)
    device, *others = {tensor.device for tensor in tensors if isinstance(tensor, Tensor)}
    if others:
        raise RuntimeError(f"Expected all tensors to be on one device, but found {device} and {others[0]}.")
    return device


@collector_paused()  # Triton's front end makes so many objects that it would search the whole heap again and again
def build(kernels: Mapping[Variant, Kernel], device: torch.device, rewrite: bool = True) -> None:
    """Build variants side by side. `rewrite` applies our changes to Triton's output."""
    builder = importlib.import_module(f"{__package__}.build")  # only this needs Triton's compiler
    building: dict[Variant, Future[driver.Binary]] = {}

    def start(variants: Iterable[Variant]) -> None:
        for variant in variants:
            with _surviving_failure(variant, device):
                building[variant] = builder.build(kernels[variant], variant, rewrite)

    slowest_first = sorted(kernels, key=lambda variant: _code_size(kernels[variant], variant), reverse=True)
    new = [variant for variant in slowest_first if not builder.is_cached(variant)]
    needs_help = rewrite and build_processes.AVAILABLE and len(new) > 2 * OWN_BUILDS
    elsewhere = new[OWN_BUILDS:] if needs_help else []
    with build_processes.building([(kernels[variant].fn.__module__, variant) for variant in elsewhere]):
        start(variant for variant in slowest_first if variant not in elsewhere)
    start(elsewhere)
    for variant, future in building.items():
        with _surviving_failure(variant, device):
            binaries[variant] = future.result()


@contextlib.contextmanager
def _surviving_failure(variant: Variant, device: torch.device) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if gpu.is_verified(device):
            raise
        binaries[variant] = driver.Binary(variant.kernel, b"", 0, 0, {}, {}, passed=False)
        notice_once(
            f"{variant.kernel} cannot be built for sm_{variant.capability} with {toolchain()} "
            f"({type(error).__name__}), so PyTorch's slower ops run in its place."
        )


def _code_size(kernel: Kernel, variant: Variant) -> tuple[int, ...]:
    """Only for sorting: the persistent GEMMs are longest, then the others in Gluon, each by the size of its tile."""
    constants = {parameter.name: value for parameter, (_, value) in zip(parameters_of(kernel), variant.parameters)}
    is_persistent = "BANDS" in constants
    warpgroup_pieces = constants.get("CONSUMERS", 1) * constants.get("PIECES", 1)
    area = constants.get("BLOCK_M", 1) * (constants.get("BLOCK_N", 1) + constants.get("EXTRA_N", 0))
    return is_persistent, kernel.is_gluon(), warpgroup_pieces, area


@contextlib.contextmanager
def precompile() -> Iterator[Precompilation]:
    """Inside, no kernel runs, which voids all results. Leaving builds those that are not built yet."""
    precompilation = Precompilation()
    token = _precompilation.set(precompilation)
    try:
        yield precompilation
    finally:
        _precompilation.reset(token)
    if precompilation.missing:
        build(precompilation.missing, precompilation.device)


def is_precompiling() -> bool:
    return _precompilation.get() is not None


@contextlib.contextmanager
def recording(keep_allocations: bool = False) -> Iterator[Record]:
    """An enclosing recording gets all of this one's too."""
    outer = _record.get()
    record = Record(allocations=[] if keep_allocations else outer.allocations if outer else None)
    token = _record.set(record)
    try:
        yield record
    finally:
        _record.reset(token)
    if outer:
        outer.kernels |= record.kernels
        outer.launches += record.launches


def load(variants: Iterable[Variant], device: torch.device) -> None:
    """Put built kernels on the device now, and not in the middle of recording a CUDA graph."""
    with torch.cuda.device(device):
        for variant in variants:
            if binaries[variant].passed is not False:
                driver.loaded(binaries[variant], device)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A kernel's output."""
    tensor = allocate(shape, dtype, device)
    record = _record.get()
    if record and record.allocations is not None:
        record.allocations.append(tensor)
    return tensor


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros while precompiling, so that what follows a skipped kernel reads no wild values."""
    return (torch.zeros if is_precompiling() else torch.empty)(shape, dtype=dtype, device=device)


@overload
def dense(x: Tensor) -> Tensor: ...
@overload
def dense(x: Tensor | None) -> Tensor | None: ...
def dense(x: Tensor | None) -> Tensor | None:
    """`x` as kernels read it: contiguous, from an address that is a multiple of 16."""
    if x is None or (x.is_contiguous() and x.data_ptr() % 16 == 0):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def dense_slices(x: Tensor) -> Tensor:
    """As `dense`, for a kernel that takes the first axis's stride. A slice of a wider tensor is left where it is."""
    aligned = x.data_ptr() % 16 == 0 and x.stride(0) * x.element_size() % 16 == 0
    return x if aligned and x[:1].is_contiguous() else dense(x)


def tma_descriptor(x: Tensor, block: Sequence[int]) -> TensorDescriptor:
    return TensorDescriptor(x, x.shape, tma_strides(x), list(block))


def tma_strides(x: Tensor) -> list[int]:
    """An axis of size one may come with a stride that TMA would refuse, so it is given another."""
    return [*(stride if size > 1 else 16 for size, stride in zip(x.shape[:-1], x.stride())), 1]


def several(matrix: TensorDescriptor, blocks: int) -> TensorDescriptor:
    """Has each copy take so many blocks, one below the other. As with `stepping`, only our launcher knows of this."""
    matrix.blocks = blocks
    return matrix


def stepping(images: TensorDescriptor, stride: int) -> TensorDescriptor:
    """Has a patch take every `stride`th line and column. Only our launcher knows of this, not the interpreter."""
    images.steps = [1, stride, stride, 1]
    return images
