"""Loads and launches compiled kernels through the CUDA driver.

Triton's own launcher is C source that it compiles on first use. Going to the driver lets a graph
file's kernels run at once, on a machine with no C compiler and no Triton cache.
"""

import base64
import ctypes
import functools
import sys
from collections.abc import Mapping, Sequence
from ctypes import byref, c_float, c_int, c_int64, c_uint, c_uint64, c_void_p
from dataclasses import dataclass, replace
from typing import Any

import torch

from onediff_sd.kernels.jit.language import TensorDescriptor
from onediff_sd.utils.types import JsonObject

MAX_DYNAMIC_SHARED_SIZE = 8  # CUfunction_attribute
PREFERRED_SHARED_CARVEOUT = 9  # CUfunction_attribute, in percent
UNSIGNED_OF_SIZE = {1: 0, 2: 1, 4: 2}  # CUtensorMapDataType; a plain copy cares only for the size
L2_PROMOTION_128B = 2  # CUtensorMapL2promotion
DEPENDENT_LAUNCH = (c_int * 18)(6, 0, 1)  # a CUlaunchAttribute: programmatic stream serialization, on
DEPENDENT_LAUNCH_VERSION = 12030  # before CUDA 12.3, a graph cannot record one
SCALARS = {"i32": c_int, "i64": c_int64, "fp32": c_float}


@dataclass(frozen=True)
class Binary:
    """One compiled kernel, and all that launching it takes."""

    name: str
    cubin: bytes
    warps: int
    shared: int  # bytes
    parameters: dict[str, str]  # name -> Triton type, in order
    tensor_maps: dict[str, list[int]]  # descriptor's name -> CUtensorMapSwizzle, and the columns of one copy
    passed: bool | None = None  # the check against its reference, where one was made
    # It waits for the kernel before it to end, so the driver need not (programmatic dependent launch).
    waits: bool = False
    leaves_shared: bool = False  # an SM's whole shared memory, for the next kernel, instead of using it as L1 cache

    def to_json(self) -> JsonObject:
        return vars(self) | {"cubin": base64.b64encode(self.cubin).decode()}

    @classmethod
    def from_json(cls, fields: JsonObject) -> "Binary":
        return replace(cls(**fields), cubin=base64.b64decode(fields["cubin"]))


class Configuration(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *args: object) -> None:
    if status := getattr(_library(), name)(*args):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"{name} failed with CUDA error {status}: {(text.value or b'').decode()}")


@functools.cache
def _driver_version() -> int:
    version = c_int()
    _call("cuDriverGetVersion", byref(version))
    return version.value


@functools.cache
def _context(index: int) -> c_void_p:
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), index)
    return context


@functools.cache
def _function(cubin: bytes, name: str, shared: int, leaves_shared: bool, index: int) -> c_void_p:
    module = c_void_p()
    function = c_void_p()
    _call("cuModuleLoadData", byref(module), cubin)
    _call("cuModuleGetFunction", byref(function), module, name.encode())
    _call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_SIZE, shared)
    if leaves_shared:
        _call("cuFuncSetAttribute", function, PREFERRED_SHARED_CARVEOUT, 100)
    return function


def _tensor_map(descriptor: TensorDescriptor, swizzle: int, columns: int) -> Any:
    """The 128 aligned bytes that tell TMA a tensor's address, shape and block."""
    rank = len(descriptor.shape)
    size = descriptor.base.element_size()
    steps = getattr(descriptor, "steps", [1] * rank)[::-1]  # from `launch.stepping`
    block = [columns, *descriptor.block_shape[-2::-1]]
    block[-1] *= getattr(descriptor, "blocks", 1)  # from `launch.several`
    room = ctypes.create_string_buffer(256)
    tensor_map = (ctypes.c_char * 128).from_buffer(room, -ctypes.addressof(room) % 128)
    _call(
        "cuTensorMapEncodeTiled",
        tensor_map,
        UNSIGNED_OF_SIZE[size],
        rank,
        c_void_p(descriptor.base.data_ptr()),
        (c_uint64 * rank)(*descriptor.shape[::-1]),
        (c_uint64 * rank)(*(stride * size for stride in descriptor.strides[-2::-1])),
        (c_uint * rank)(*(side * step for side, step in zip(block, steps))),
        (c_uint * rank)(*steps),
        0,  # not interleaved
        swizzle,
        L2_PROMOTION_128B,
        0,  # zeros out of bounds
    )
    return tensor_map


def loaded(binary: Binary, device: torch.device) -> c_void_p:
    """The kernel's handle on the current device."""
    _call("cuCtxSetCurrent", _context(device.index))  # a new thread has none yet
    return _function(binary.cubin, binary.name, binary.shared, binary.leaves_shared, device.index)


def trim_graph_memory(device: torch.device) -> None:
    """Under cudaMallocAsync, the driver keeps the working memory of CUDA graphs that are gone."""
    torch.cuda.synchronize(device)
    _call("cuCtxSetCurrent", _context(device.index))
    _call("cuDeviceGraphMemTrim", device.index)


class Launch:
    """One call of a kernel on the current device. It can be started again, on other memory."""

    def __init__(self, binary: Binary, grid: Sequence[int], arguments: Mapping[str, Any], device: torch.device) -> None:
        self._device = device.index
        self._function = loaded(binary, device)
        block = (32 * binary.warps, 1, 1)
        early = binary.waits and _driver_version() >= DEPENDENT_LAUNCH_VERSION
        attributes = ctypes.addressof(DEPENDENT_LAUNCH)
        self._configuration = Configuration((*grid, 1, 1)[:3], block, binary.shared, None, attributes, early)
        self._values: list[Any] = []  # in C, as Triton lays the parameters out
        self.addresses: dict[int, int] = {}  # of each tensor, by its place among those
        for name, kind in binary.parameters.items():
            argument = arguments[name]
            if kind in SCALARS:
                self._values.append(SCALARS[kind](argument))
            elif name in binary.tensor_maps:
                self.addresses[len(self._values)] = argument.base.data_ptr()
                self._values.append(_tensor_map(argument, *binary.tensor_maps[name]))
                self._values += [*map(c_int, argument.shape), *map(c_int64, argument.strides)]
            else:
                self.addresses[len(self._values)] = argument.data_ptr()
                self._values.append(c_void_p(argument.data_ptr()))
        self._values += [c_void_p(), c_void_p()]  # Triton's scratch buffers, which our kernels do not use
        self._pointers = (c_void_p * len(self._values))(*map(ctypes.addressof, self._values))

    def move(self, place: int, address: int) -> None:
        if self.addresses[place] == address:
            return
        self.addresses[place] = address
        value = self._values[place]
        if isinstance(value, c_void_p):
            value.value = address
        else:
            _call("cuTensorMapReplaceAddress", value, c_void_p(address))

    def start(self) -> None:
        """Queue it on the current stream."""
        self._configuration.stream = torch._C._cuda_getCurrentRawStream(self._device)
        _call("cuLaunchKernelEx", byref(self._configuration), self._function, self._pointers, None)
