"""The parts that `generate` and `batch` compile, and their graph files under OneDiff's names."""

from collections.abc import Collection
from operator import attrgetter
from pathlib import Path
from typing import Any

from onediff_sd.compiler import graph_file
from onediff_sd.compiler.options import OneflowCompileOptions
from onediff_sd.errors import log
from onediff_sd.pipeline.compiling import PARTS, compile_pipe
from onediff_sd.utils.files import check_writable

DENOISING = {"unet": "base_unet_compiled", "vae.decoder": "base_vae_compiled"}
TEXT = {"text_encoder": "base_text_encoder_compiled", "text_encoder_2": "base_text_encoder_2_compiled"}
FILES = DENOISING | TEXT
SDXL_ONLY = "text_encoder_2"


def chosen(*, denoising: bool, text: bool) -> list[str]:
    return [*(DENOISING if denoising else ()), *(TEXT if text else ())]


def check_loadable(folder: Path, parts: Collection[str], *, missing_ok: bool) -> None:
    """Find a missing or damaged file before the model is loaded."""
    for part in parts:
        if (folder / FILES[part]).exists() or not (missing_ok or part == SDXL_ONLY):
            graph_file.read(folder / FILES[part])


def check_savable(folder: Path, parts: Collection[str]) -> None:
    for part in parts:
        check_writable(folder / FILES[part])


def compile_parts(pipe: Any, parts: Collection[str], *, use_graph: bool, backend: str | None = None) -> dict[str, Any]:
    """Compile those of the parts that `pipe` has, and return them by the name of their graph file."""
    present = [part for part in parts if part != SDXL_ONLY or hasattr(pipe, part)]
    options = OneflowCompileOptions(use_graph=use_graph)
    compile_pipe(pipe, backend=backend, options=options, ignores=set(PARTS) - set(present))
    return {FILES[part]: attrgetter(part)(pipe) for part in present}


def load(compiled: dict[str, Any], folder: Path) -> None:
    for name, part in compiled.items():
        if (folder / name).exists():
            part.load_graph(folder / name)
        else:
            log.warning("There is no %s yet, so the first run compiles that part.", folder / name)


def save(compiled: dict[str, Any], folder: Path) -> None:
    """A part that has neither run nor been loaded has nothing to save."""
    for name, part in compiled.items():
        if part._runtime.captures:
            part.save_graph(folder / name)
