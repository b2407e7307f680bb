"""8-bit, compiled Stable Diffusion with OneDiff's interface."""

import importlib
from typing import TYPE_CHECKING, Any

from onediff_sd.errors import CalibrationError, CaptureError, GraphFileError, OneDiffError

if TYPE_CHECKING:
    from onediff_sd.compiler.options import OneflowCompileOptions
    from onediff_sd.generation.engine import Engine
    from onediff_sd.generation.loras import set_loras
    from onediff_sd.generation.loras.onediff import (
        delete_adapters,
        load_and_fuse_lora,
        set_and_fuse_adapters,
        unfuse_lora,
    )
    from onediff_sd.generation.onediff_quantize import quantize_pipe
    from onediff_sd.generation.quantizing import calibrate_and_check
    from onediff_sd.generation.request import Request
    from onediff_sd.pipeline.compiling import compile_pipe, load_pipe, oneflow_compile, save_pipe
    from onediff_sd.pipeline.loading import QuantPipeline, load_pipeline
    from onediff_sd.pipeline.step_cache import disable_step_cache, enable_step_cache
    from onediff_sd.quant.calibration.file import Calibration
    from onediff_sd.quant.calibration.statistics import calibrate
    from onediff_sd.quant.layers import enable_load_quantized_model, replace_sub_module_with_quantizable_module
    from onediff_sd.quant.parts import quantize
    from onediff_sd.regional.blocks import compile_blocks
    from onediff_sd.regional.trainer_flags import add_compile_arguments, apply_compile_arguments

__all__ = [
    "Calibration",
    "CalibrationError",
    "CaptureError",
    "Engine",
    "GraphFileError",
    "OneDiffError",
    "OneflowCompileOptions",
    "QuantPipeline",
    "Request",
    "add_compile_arguments",
    "apply_compile_arguments",
    "calibrate",
    "calibrate_and_check",
    "compile_blocks",
    "compile_pipe",
    "delete_adapters",
    "disable_step_cache",
    "enable_load_quantized_model",
    "enable_step_cache",
    "load_and_fuse_lora",
    "load_pipe",
    "load_pipeline",
    "oneflow_compile",
    "quantize",
    "quantize_pipe",
    "replace_sub_module_with_quantizable_module",
    "save_pipe",
    "set_and_fuse_adapters",
    "set_loras",
    "unfuse_lora",
]

# Imported on first use, so that the command line answers before PyTorch has loaded.
_HOMES = {
    "compiler.options": ["OneflowCompileOptions"],
    "regional.blocks": ["compile_blocks"],
    "pipeline.compiling": ["compile_pipe", "load_pipe", "oneflow_compile", "save_pipe"],
    "pipeline.loading": ["QuantPipeline", "load_pipeline"],
    "pipeline.step_cache": ["disable_step_cache", "enable_step_cache"],
    "generation.engine": ["Engine"],
    "generation.request": ["Request"],
    "generation.onediff_quantize": ["quantize_pipe"],
    "generation.quantizing": ["calibrate_and_check"],
    "generation.loras": ["set_loras"],
    "generation.loras.onediff": ["delete_adapters", "load_and_fuse_lora", "set_and_fuse_adapters", "unfuse_lora"],
    "regional.trainer_flags": ["add_compile_arguments", "apply_compile_arguments"],
    "quant.calibration.statistics": ["calibrate"],
    "quant.calibration.file": ["Calibration"],
    "quant.layers": ["enable_load_quantized_model", "replace_sub_module_with_quantizable_module"],
    "quant.parts": ["quantize"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
