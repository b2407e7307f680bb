"""8-bit, compiled Stable Diffusion with OneDiff's interface."""

import importlib
from typing import TYPE_CHECKING, Any

from onediff_sd.errors import CalibrationError, CaptureError, GraphFileError, OneDiffError

if TYPE_CHECKING:
    from onediff_sd.compiler.options import OneflowCompileOptions
    from onediff_sd.pipeline.compiling import compile_pipe, load_pipe, oneflow_compile, save_pipe

__all__ = [
    "CalibrationError",
    "CaptureError",
    "GraphFileError",
    "OneDiffError",
    "OneflowCompileOptions",
    "compile_pipe",
    "load_pipe",
    "oneflow_compile",
    "save_pipe",
]

# Imported on first use, so that the command line answers before PyTorch has loaded.
_HOMES = {
    "compiler.options": ["OneflowCompileOptions"],
    "pipeline.compiling": ["compile_pipe", "load_pipe", "oneflow_compile", "save_pipe"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
