"""Compiles Triton kernels for a GPU, which need not be present."""

import functools
import hashlib
import json
import math
import os
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend, parse
from triton.runtime.cache import get_cache_manager
from triton.tools.tensor_descriptor import TensorDescriptor

from onediff_sd.kernels.jit.driver import Binary
from onediff_sd.kernels.jit.main_loop import drop_barriers, overlap_steps
from onediff_sd.utils.files import source_digest

KERNELS = Path(__file__).parents[1]
ELEMENTS = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int32: "i32",
    torch.int8: "i8",
    torch.float8_e4m3fn: "fp8e4nv",
}

_builders = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "onediff_sd-build")
_front_end = threading.Lock()  # it is Python, so threads would only slow each other, and it swaps warning filters


class Variant(NamedTuple):
    """All that a kernel's machine code depends on, besides its source."""

    kernel: str
    capability: int
    warps: int
    stages: int
    registers: int | None  # the most that a thread may use
    # For each parameter: ("constexpr", its value), or (its Triton type, whether it is a multiple of 16).
    parameters: tuple[tuple[str, Any], ...]


def variant_of(kernel: Any, arguments: dict[str, Any], *options: Any) -> Variant:
    parameters = tuple(_specialize(parameter, arguments[parameter.name]) for parameter in kernel.params)
    return Variant._make([kernel.__name__, *options, parameters])


def _specialize(parameter: Any, value: Any) -> tuple[str, Any]:
    if value is None or parameter.is_constexpr:
        return "constexpr", value
    if isinstance(value, int):
        return "i32" if value < 2**31 else "i64", value % 16 == 0 and not parameter.do_not_specialize
    if isinstance(value, float):
        return "fp32", False
    if isinstance(value, TensorDescriptor):
        # A block lands in shared memory as a matrix whatever its shape. Told so, Triton hands it to the tensor cores
        # from there; told of a patch, it would reshape it through registers.
        *rows, columns = value.block_shape
        block = [1] * (len(rows) - 1) + [math.prod(rows), columns]
        return f"tensordesc<{ELEMENTS[value.base.dtype]}{block}>", False
    return f"*{ELEMENTS[value.dtype]}", value.data_ptr() % 16 == 0


def lower(kernel: Any, variant: Variant) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """The output of Triton's stages so far, and its metadata: after the front end, and then after them all.

    `triton.compile` has no place for a pass of ours.
    """
    described = dict(zip(kernel.arg_names, variant.parameters))
    source = ASTSource(
        kernel,
        signature={name: kind for name, (kind, _) in described.items()},
        constexprs={name: value for name, (kind, value) in described.items() if kind == "constexpr"},
        attrs={
            (index,): [["tt.divisibility", 16]]
            for index, (kind, aligned) in enumerate(variant.parameters)
            if kind != "constexpr" and aligned
        },
    )
    target = GPUTarget("cuda", variant.capability, 32)
    backend, context = make_backend(target), ir.context()
    options = backend.parse_options(
        {"num_warps": variant.warps, "num_stages": variant.stages, "maxnreg": variant.registers}
    )
    ir.load_dialects(context)
    backend.load_dialects(context)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    codegen, modules = backend.get_codegen_implementation(options), backend.get_module_map()
    with _front_end:
        code = source.make_ir(target, options, codegen, modules, context)
    outputs, metadata = dict[str, Any](), dict(vars(options))
    yield outputs, metadata
    for name, stage in stages.items():
        code = outputs[name] = stage(code, metadata)
        if name == "ptx":
            code = outputs[name] = drop_barriers(code)
        if name == "ttgir" and (rewritten := overlap_steps(str(code))) != str(code):
            with tempfile.NamedTemporaryFile("w", suffix=".ttgir") as file:
                print(rewritten, file=file, flush=True)
                code = parse(file.name, name, context)
    yield outputs, metadata


def build(kernel: Any, variant: Variant) -> Future[Binary]:
    """Compile a variant, or take it from Triton's cache folder. All but the front end runs on another thread."""
    cache = get_cache_manager(hashlib.sha256(f"{toolchain()}{variant}".encode()).hexdigest())
    if path := cache.get_file("binary.json"):
        return _builders.submit(Binary.from_json, json.loads(Path(path).read_bytes()))
    next(stages := lower(kernel, variant))
    return _builders.submit(_finish, kernel, variant, stages, cache)


def _finish(kernel: Any, variant: Variant, stages: Iterator[Any], cache: Any) -> Binary:
    outputs, metadata = next(stages)
    parameters = {name: kind for name, (kind, _) in zip(kernel.arg_names, variant.parameters) if kind != "constexpr"}
    descriptors = [name for name, kind in parameters.items() if kind.startswith("tensordesc")]
    layouts = metadata["tensordesc_meta"] or []
    binary = Binary(
        name=metadata["name"],
        cubin=outputs["cubin"],
        warps=metadata["num_warps"],
        shared=metadata["shared"],
        parameters=parameters,
        tensor_maps={name: [m["swizzle"], m["block_size"][-1]] for name, m in zip(descriptors, layouts, strict=True)},
    )
    cache.put(json.dumps(binary.to_json()), "binary.json", binary=False)
    return binary


@functools.cache
def toolchain() -> str:
    """Changes whenever a stored binary may no longer be what `build` would give."""
    return f"Triton {triton.__version__}, kernels {source_digest(KERNELS)}"
