"""One loaded model that generates rows. It is the same in this process and on Ray, and it writes no file."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from onediff_sd.batch import fingerprints
from onediff_sd.batch.rows import Outcome, Row
from onediff_sd.errors import OneDiffError, notice_once
from onediff_sd.generation import image_files, sampling
from onediff_sd.generation.loras import set_loras
from onediff_sd.generation.model_options import ModelOptions
from onediff_sd.generation.schedulers import check_steps
from onediff_sd.pipeline import graph_folder

# What a size, a step count or a LoRA can make PyTorch and diffusers raise.
ROW_FAULTS = (OneDiffError, LookupError, MemoryError, RuntimeError, ValueError)


class Model(NamedTuple):
    """What only the loaded model can tell."""

    settings: dict[str, Any]  # all that decides an image, apart from its row
    height: int
    width: int
    bad_steps: dict[int, str]


class Worker:
    def __init__(self, options: ModelOptions) -> None:
        self.options = options
        self._pipe, recorded = options.load()
        self._pipe.set_progress_bar_config(disable=True)
        own = sampling.request(self._pipe, height=None, width=None, guidance_scale=options.guidance_scale)
        self._recorded = recorded | own
        self._lora: Sequence[tuple[Path, float]] = ()
        self._lora_fault = ""
        self.compiled = options.compile_parts(self._pipe)
        if options.load_graph:
            graph_folder.load(self.compiled, options.graph_dir)

    def describe(self, steps: Collection[int]) -> Model:
        bad_steps = {}
        for count in steps:
            try:
                check_steps(self._pipe.scheduler, count)
            except OneDiffError as error:
                bad_steps[count] = str(error)
        calibration = self._recorded["calibration"]
        settings: dict[str, Any] = self._recorded | {
            "model": fingerprints.of_model(self.options.model),
            "config": self.options.config and fingerprints.of_model(self.options.config),
            "calibration": calibration and fingerprints.of_files([calibration]),
            "lora": [[fingerprints.of_lora(path), weight] for path, weight in self.options.lora],
            "device": self._pipe.device.type,
            "dtype": str(self._recorded["dtype"]),
        }
        height, width = settings.pop("height"), settings.pop("width")
        return Model(settings, height, width, bad_steps)

    def generate(self, rows: list[Row]) -> list[Image.Image | str]:
        """For each row of a batch, its image or why it has none."""
        self._use(rows[0].lora)
        if self._lora_fault:
            return [self._lora_fault] * len(rows)
        try:
            return [*self._generate_together(rows)]
        except torch.AcceleratorError as error:  # after one of these, no call on the GPU works
            raise OneDiffError(f"The GPU failed at line {rows[0].line}: {error}") from error
        except ROW_FAULTS as error:
            fault = str(error) or type(error).__name__
        if len(rows) == 1:
            return [fault]
        notice_once(f"A batch failed, so its rows are generated one by one: {fault}")
        return [result for row in rows for result in self.generate([row])]

    def encode(self, row: Row, generated: Image.Image | str) -> Outcome:
        """Any thread may call this while another generates."""
        if isinstance(generated, str):
            return Outcome(row.number, error=generated)
        own = {name: getattr(row, name) for name in ("prompt", "negative_prompt", "seed", "height", "width")}
        own |= {"num_inference_steps": row.steps, "lora": [*self.options.lora, *row.lora]}
        return Outcome(row.number, image_files.encoded(generated, self._recorded | own))

    def _generate_together(self, rows: list[Row]) -> list[Image.Image]:
        first = rows[0]
        return sampling.generate(
            self._pipe,
            [row.seed for row in rows],
            prompt=[row.prompt for row in rows],
            negative_prompt=None if first.negative_prompt is None else [row.negative_prompt for row in rows],
            height=first.height,
            width=first.width,
            num_inference_steps=first.steps,
            guidance_scale=self._recorded["guidance_scale"],
        )

    def _use(self, lora: Sequence[tuple[Path, float]]) -> None:
        if lora == self._lora:
            return
        self._lora, self._lora_fault = lora, ""
        set_loras(self._pipe, [])
        if weighted := [*self.options.lora, *lora]:
            try:
                set_loras(self._pipe, weighted)
            except OneDiffError as error:
                self._lora_fault = str(error)
