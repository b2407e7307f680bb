"""Loads and launches compiled kernels through the CUDA driver.

Triton's own launcher is C source that it compiles on first use. Going to the driver lets a graph file's kernels run at
once, on a machine with no C compiler and no Triton cache.
"""

import base64
import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_int64, c_uint, c_uint64, c_void_p
from dataclasses import dataclass, replace
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

MAX_DYNAMIC_SHARED_SIZE = 8  # CUfunction_attribute
UNSIGNED_OF_SIZE = {1: 0, 2: 1, 4: 2}  # CUtensorMapDataType; a plain copy cares only for the size
L2_PROMOTION_128B = 2  # CUtensorMapL2promotion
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

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"cubin": base64.b64encode(self.cubin).decode()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Binary":
        return replace(cls(**fields), cubin=base64.b64decode(fields["cubin"]))


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"{name} failed with CUDA error {status}: {(text.value or b'').decode()}")


@functools.cache
def _context(index: int) -> c_void_p:
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), index)
    return context


@functools.cache
def _function(cubin: bytes, name: str, shared: int, index: int) -> c_void_p:
    module, function = c_void_p(), c_void_p()
    _call("cuModuleLoadData", byref(module), cubin)
    _call("cuModuleGetFunction", byref(function), module, name.encode())
    _call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_SIZE, shared)
    return function


def _tensor_map(descriptor: TensorDescriptor, swizzle: int, columns: int) -> Any:
    rank, size = len(descriptor.shape), descriptor.base.element_size()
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
        (c_uint * rank)(columns, *descriptor.block_shape[-2::-1]),
        (c_uint * rank)(*[1] * rank),
        0,  # not interleaved
        swizzle,
        L2_PROMOTION_128B,
        0,  # zeros out of bounds
    )
    return tensor_map


def pack(binary: Binary, arguments: dict[str, Any]) -> list[Any]:
    """The C values of a kernel's parameters, as Triton lays them out."""
    values: list[Any] = []
    for name, kind in binary.parameters.items():
        value = arguments[name]
        if name in binary.tensor_maps:
            values.append(_tensor_map(value, *binary.tensor_maps[name]))
            values += [*map(c_int, value.shape), *map(c_int64, value.strides)]
        else:
            values.append(SCALARS[kind](value) if kind in SCALARS else c_void_p(value.data_ptr()))
    return [*values, c_void_p(), c_void_p()]  # Triton's two scratch buffers, which our kernels do not use


def loaded(binary: Binary, device: torch.device) -> c_void_p:
    """The kernel's handle on the current device."""
    _call("cuCtxSetCurrent", _context(device.index))  # a new thread has none yet
    return _function(binary.cubin, binary.name, binary.shared, device.index)


def start(binary: Binary, grid: Sequence[int], arguments: dict[str, Any], device: torch.device) -> None:
    """Queue the kernel on the device's current stream."""
    with torch.cuda.device(device):
        function, values = loaded(binary, device), pack(binary, arguments)
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        stream, block = c_void_p(torch.cuda.current_stream(device).cuda_stream), (32 * binary.warps, 1, 1)
        _call("cuLaunchKernel", function, *(*grid, 1, 1)[:3], *block, binary.shared, stream, pointers, None)
