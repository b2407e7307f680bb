"""Which model `generate` and `batch` generate with, and how they load and compile it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onediff_sd.backends import backend_class
from onediff_sd.compiler.options import OneflowCompileOptions
from onediff_sd.errors import log
from onediff_sd.generation import sampling
from onediff_sd.generation.loras import check_lora, set_loras
from onediff_sd.generation.schedulers import set_scheduler, without_waits
from onediff_sd.pipeline import graph_folder, loading, models

# Written into each PNG. The options left out say how fast an image is generated, not what it shows.
RECORDED = ("model", "config", "bits", "format", "lora", "scheduler", "compile", "compile_text_encoder", "backend")


@dataclass(frozen=True)
class ModelOptions:
    """Each field is the flag of the same name."""

    model: str
    config: str | None = None
    bits: int = 8
    format: str | None = None
    calibration: Path | None = None
    lora: Sequence[tuple[Path, float]] = ()
    device: str | None = None
    dtype: str | None = None
    scheduler: str | None = None
    guidance_scale: float | None = None
    compile: bool = True
    compile_text_encoder: bool = False
    backend: str = "fused"
    graph: bool = True
    save_graph: bool = False
    load_graph: bool = False
    graph_dir: Path = Path("graphs")

    def check_files(self) -> None:
        """Find what is missing or damaged before the model is loaded."""
        if self.load_graph:
            graph_folder.check_loadable(self.graph_dir, self._parts(), missing_ok=self.save_graph)
        if self.save_graph:
            graph_folder.check_savable(self.graph_dir, self._parts())
        for path, _ in self.lora:
            check_lora(path)
        models.check_model(self.model, config=self.config)

    def load(self) -> tuple[Any, dict[str, Any]]:
        """The pipeline, not yet compiled, and what its images should record of it."""
        if self._parts():
            backend_class(self.backend)(OneflowCompileOptions())  # refuses one that cannot work here
        calibration = self.calibration or (models.find_calibration(self.model) if self.bits == 8 else None)
        if calibration:
            log.info("Using the calibration file %s", calibration)
        pipe = loading.load_pipeline(
            self.model,
            config=self.config,
            bits=self.bits,
            format=self.format,
            calibration=calibration,
            device=self.device,
            dtype=self.dtype,
            safety_checker=None,
        )
        sampling.request(pipe)  # refuses a model that is not text-to-image
        if self.scheduler:
            set_scheduler(pipe, self.scheduler)
        pipe.scheduler = without_waits(pipe.scheduler)
        if self.lora:
            set_loras(pipe, self.lora)
        found = {"calibration": calibration, "device": pipe.device, "dtype": pipe.unet.dtype}
        return pipe, {name: getattr(self, name) for name in RECORDED} | found

    def compile_parts(self, pipe: Any) -> dict[str, Any]:
        """The compiled parts, by the names of their graph files."""
        return graph_folder.compile_parts(pipe, self._parts(), use_graph=self.graph, backend=self.backend)

    def _parts(self) -> list[str]:
        return graph_folder.chosen(denoising=self.compile, text=self.compile_text_encoder)
