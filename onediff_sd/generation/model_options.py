"""Which model an `Engine` holds, and how it is placed and compiled."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onediff_sd.backends import backend_class
from onediff_sd.compiler.options import OneflowCompileOptions
from onediff_sd.errors import OneDiffError
from onediff_sd.pipeline import graph_folder, models
from onediff_sd.quant.layers import check_bits

# The options that decide what an image shows, by whether they name files. The rest decide only how fast it comes.
FILE_OPTIONS = ("model", "config", "calibration", "vae", "controlnet", "embeddings", "ip_adapter", "image_encoder")
OTHER_OPTIONS = ("bits", "vae_bits", "format", "vae_tiling", "compile", "compile_text_encoder", "backend")


@dataclass(frozen=True)
class ModelOptions:
    """Each field is the flag of the same name; `embeddings` is `--embedding`."""

    model: str
    config: str | None = None
    bits: int = 8
    format: str | None = None
    calibration: Path | None = None
    vae: str | None = None
    vae_bits: int = 8
    controlnet: Sequence[str] = ()
    embeddings: Sequence[str] = ()
    ip_adapter: str | None = None
    image_encoder: str | None = None
    device: str | None = None
    dtype: str | None = None
    offload: bool = False
    vae_tiling: bool = False
    compile: bool = True
    compile_text_encoder: bool | None = None  # None follows `compile`
    backend: str = "fused"
    graph: bool = True
    save_graph: bool = False
    load_graph: bool = False
    graph_dir: Path = Path("graphs")

    def __post_init__(self) -> None:
        """From Python, a path may be text or a `Path`, and one file may stand for a list of one."""
        if self.compile_text_encoder is None:
            object.__setattr__(self, "compile_text_encoder", self.compile)
        for name in (*FILE_OPTIONS, "graph_dir"):
            value = getattr(self, name)
            if name in ("controlnet", "embeddings"):
                files = [value] if isinstance(value, str | os.PathLike) else value or ()
                value = tuple(os.fspath(file) for file in files)
            elif value is not None:
                value = Path(value) if name in ("calibration", "graph_dir") else os.fspath(value)
            object.__setattr__(self, name, value)

    @property
    def compiled_parts(self) -> list[str]:
        return graph_folder.chosen_parts(denoising=self.compile, text=bool(self.compile_text_encoder))

    @property
    def parts_left_in_float(self) -> list[str]:
        return ["vae"] if self.vae_bits == 16 else []

    def check(self) -> None:
        """Find what is contradictory, missing or damaged before the model is loaded."""
        check_bits(self.vae_bits)
        if (self.save_graph or self.load_graph) and not self.compiled_parts:
            raise OneDiffError("With --compile false there are no graphs to save or load: leave out one of the flags.")
        if self.image_encoder and not self.ip_adapter:
            raise OneDiffError("--image_encoder is for an --ip_adapter: give both, or neither.")
        if self.load_graph:
            graph_folder.check_loadable(self.graph_dir, self.compiled_parts, missing_ok=self.save_graph)
        if self.save_graph:
            graph_folder.check_savable(self.graph_dir, self.compiled_parts)
        if self.compiled_parts:
            backend_class(self.backend)(OneflowCompileOptions())  # refuses one that cannot work here
        models.check_model(self.model, config=self.config)
