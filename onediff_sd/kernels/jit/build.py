"""Compiles Triton kernels for a GPU, which need not be present."""

import hashlib
import json
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend, parse
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.cache import CacheManager, get_cache_manager

from onediff_sd.kernels.jit.driver import Binary
from onediff_sd.kernels.jit.main_loop import drop_barriers, overlap_steps
from onediff_sd.kernels.jit.padded_heads import skip_padding
from onediff_sd.kernels.jit.prologue import LEAVES_SHARED, WAIT, with_prologue
from onediff_sd.kernels.jit.variant import Kernel, Variant, groups_of, parameters_of, toolchain
from onediff_sd.kernels.jit.wide_products import join_products
from onediff_sd.utils.types import JsonObject

CACHED = "binary.json"
# These name our source files by their folder, which a graph file must not carry.
DEBUG_INFO = re.compile(r"^\s*\.(loc|file)\s[^\n]*\n|^\s*\.section\s+\.debug_\w+\s*\{.*?\}\s*?\n", re.M | re.S)

_builders = ThreadPoolExecutor(min(32, os.cpu_count() or 1), "onediff_sd-build")
# Triton's front end is Python, so threads would only slow each other, and it swaps warning filters.
_front_end = threading.Lock()


class Lowered(NamedTuple):
    outputs: dict[str, Any]  # of each of Triton's stages, such as "ptx"
    metadata: JsonObject


def build(kernel: Kernel, variant: Variant, rewrite: bool = True) -> Future[Binary]:
    """Compile a variant, or take it from Triton's cache. All but the front end runs on another thread."""
    if rewrite and (path := _cache(variant).get_file(CACHED)):
        return _builders.submit(Binary.from_json, json.loads(Path(path).read_bytes()))
    stages = lower(kernel, variant, rewrite)
    next(stages)
    return _builders.submit(_finish, kernel, variant, stages)


def is_cached(variant: Variant) -> bool:
    try:
        return _cache(variant).get_file(CACHED) is not None
    except OSError:  # `build` raises it too
        return False


def remember(variant: Variant, binary: Binary) -> None:
    _cache(variant).put(json.dumps(binary.to_json()), CACHED, binary=False)


def lower(kernel: Kernel, variant: Variant, rewrite: bool = True) -> Iterator[Lowered]:
    """Yields after Triton's front end, and again after its last stage.

    `triton.compile` has no place for a pass of ours.
    """
    source = _source(kernel, variant)
    is_gluon = kernel.is_gluon()  # which places its own waits and barriers
    target = GPUTarget("cuda", variant.capability, 32)
    backend = make_backend(target)
    options = backend.parse_options(
        {
            "num_warps": variant.warps,
            "num_stages": variant.stages,
            "maxnreg": variant.registers,
            "enable_fp_fusion": True,  # Triton's default varies by release, and decides the last bits
        }
    )
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    codegen = backend.get_codegen_implementation(options)
    with _front_end:
        code = source.make_ir(target, options, codegen, backend.get_module_map(), context)
    lowered = Lowered({}, dict(vars(options)))
    yield lowered

    for name, stage in stages.items():
        code = stage(code, lowered.metadata)
        if name == "ttgir" and rewrite and not is_gluon:
            code = _with_overlapped_steps(code, context)
        if name == "ptx":
            code = DEBUG_INFO.sub("", code)
            if rewrite:
                code = skip_padding(join_products(code)) if is_gluon else drop_barriers(code)
            if variant.capability == 90:
                code = with_prologue(code)
        lowered.outputs[name] = code
    yield lowered


def _source(kernel: Kernel, variant: Variant) -> ASTSource:
    kinds: dict[str, list[str]] = {name: [] for name in kernel.arg_names}
    constants = {}
    attributes = {}
    for parameter, (kind, value) in zip(parameters_of(kernel), variant.parameters, strict=True):
        kinds[kernel.arg_names[parameter.path[0]]].append(kind)
        if kind == "constexpr":
            constants[parameter.path] = value
        elif value:
            attributes[parameter.path] = [["tt.divisibility", 16]]
    groups = groups_of(kernel)
    signature = {name: groups[name](*kind) if name in groups else kind[0] for name, kind in kinds.items()}
    return (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, attributes)


def _with_overlapped_steps(module: Any, context: Any) -> Any:
    text = str(module)
    rewritten = overlap_steps(text)
    if rewritten == text:
        return module
    with tempfile.TemporaryDirectory() as folder:  # Triton parses only files
        path = Path(folder, "kernel.ttgir")
        path.write_text(rewritten, encoding="utf-8")
        return parse(str(path), "ttgir", context)


def _finish(kernel: Kernel, variant: Variant, stages: Iterator[Lowered]) -> Binary:
    outputs, metadata = next(stages)
    kinds = {parameter.name: kind for parameter, (kind, _) in zip(parameters_of(kernel), variant.parameters)}
    descriptors = [name for name, kind in kinds.items() if kind.startswith("tensordesc")]
    layouts = [[layout["swizzle"], layout["block_size"][-1]] for layout in metadata["tensordesc_meta"] or []]
    binary = Binary(
        name=metadata["name"],
        cubin=outputs["cubin"],
        warps=metadata["num_warps"],
        shared=metadata["shared"],
        parameters={name: kind for name, kind in kinds.items() if kind != "constexpr"},
        tensor_maps=dict(zip(descriptors, layouts, strict=True)),
        waits=WAIT in outputs["ptx"],
        leaves_shared=WAIT in outputs["ptx"] and LEAVES_SHARED in outputs["ptx"],
    )
    remember(variant, binary)
    return binary


def _cache(variant: Variant) -> CacheManager:
    return get_cache_manager(hashlib.sha256(f"{toolchain()}{variant}".encode()).hexdigest())
