"""Which machine code a launch needs.

A kernel's parameter that is annotated with a NamedTuple stands for its fields, which go by dotted
names such as `epilogue.bias`.
"""

import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from onediff_sd.kernels.jit.gpu import triton_version
from onediff_sd.kernels.jit.language import TensorDescriptor
from onediff_sd.utils.files import source_digest
from onediff_sd.utils.types import Kwargs

if TYPE_CHECKING:
    from triton import JITFunction

Kernel: TypeAlias = "JITFunction"
Result = TypeVar("Result")

ELEMENTS = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int8: "i8",
    torch.float8_e4m3fn: "fp8e4nv",
}


class Variant(NamedTuple):
    """All that a kernel's machine code depends on, besides its source."""

    kernel: str
    capability: int
    warps: int
    stages: int
    registers: int | None  # the most that a thread may use
    # For each parameter: ("constexpr", its value), or (its Triton type, whether it is a multiple of 16).
    parameters: tuple[tuple[str, Any], ...]

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Variant":
        *options, parameters = fields
        return cls._make([*options, tuple(map(tuple, parameters))])


class Parameter(NamedTuple):
    name: str
    path: tuple[int, ...]  # its place in the signature, and then in its group
    is_constexpr: bool
    is_specialized: bool  # whether a multiple of 16 gets code of its own


def _once_for_each(function: Callable[[Kernel], Result]) -> Callable[[Kernel], Result]:
    """`functools.cache` would hash a kernel, for which Triton walks all of its source."""
    results: dict[object, Result] = {}

    @functools.wraps(function)
    def cached(kernel: Kernel) -> Result:
        if kernel.fn not in results:
            results[kernel.fn] = function(kernel)
        return results[kernel.fn]

    return cached


@_once_for_each
def groups_of(kernel: Kernel) -> dict[str, Any]:
    """The NamedTuple class of each parameter that has one."""
    annotations = kernel.fn.__annotations__
    kinds = {name: kernel.fn.__globals__.get(annotations.get(name)) for name in kernel.arg_names}
    return {name: kind for name, kind in kinds.items() if hasattr(kind, "_fields")}


@_once_for_each
def parameters_of(kernel: Kernel) -> list[Parameter]:
    parameters = []
    for index, declared in enumerate(kernel.params):
        paths: dict[str, tuple[int, ...]] = {declared.name: (index,)}
        if group := groups_of(kernel).get(declared.name):
            paths = {f"{declared.name}.{field}": (index, at) for at, field in enumerate(group._fields)}
        for name, path in paths.items():
            specialized = name not in kernel.do_not_specialize
            parameters.append(Parameter(name, path, declared.is_constexpr, specialized))
    return parameters


def flattened(kernel: Kernel, arguments: Mapping[str, Any]) -> Kwargs:
    values: list[object] = []
    for name in kernel.arg_names:
        values += arguments[name] if name in groups_of(kernel) else [arguments[name]]
    return {parameter.name: value for parameter, value in zip(parameters_of(kernel), values, strict=True)}


def specialize(parameter: Parameter, value: Any) -> tuple[str, Any]:
    if value is None or parameter.is_constexpr:
        return "constexpr", value
    if isinstance(value, Tensor):
        return f"*{ELEMENTS[value.dtype]}", value.data_ptr() % 16 == 0
    if isinstance(value, int):
        return "i32" if value < 2**31 else "i64", parameter.is_specialized and value % 16 == 0
    if isinstance(value, float):
        return "fp32", False
    # A block lands in shared memory as a matrix whatever its shape. Told so, Triton hands it to
    # the tensor cores from there; told of a patch, it would reshape it through registers.
    *rows, columns = value.block_shape
    block = [1] * (len(rows) - 1) + [math.prod(rows), columns]
    layout = "" if isinstance(value, TensorDescriptor) else f",{value.layout!r}"  # Gluon's names it
    return f"tensordesc<{ELEMENTS[value.base.dtype]}{block}{layout}>", False


@functools.cache
def toolchain() -> str:
    """Changes whenever a stored binary may no longer be what a build would give."""
    return f"Triton {triton_version()}, kernels {source_digest(Path(__file__).parents[1])}"
