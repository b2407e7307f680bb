"""What is timed: a transformer with random weights, or the one in a whole pipeline."""

import contextlib
import copy
import inspect
import itertools
import json
from dataclasses import replace
from typing import Any

import diffusers
import torch
from PIL import Image

from onediff_sd.bench.contenders import PROMPT
from onediff_sd.bench.transformer_architectures import ARCHITECTURES, Size, name_of, step_arguments, transformer
from onediff_sd.bench.transformers import gguf_weights
from onediff_sd.bench.transformers.plan import GGUF_AURAFLOW, Plan
from onediff_sd.errors import OneDiffError
from onediff_sd.pipeline.loading import load_as_stored, load_pipeline
from onediff_sd.pipeline.models import location, model_file

TINY = {"height": 128, "width": 192, "text": 16}
Call = tuple[tuple[Any, ...], dict[str, Any]]


class RandomWeights:
    def __init__(self, model: str, plan: Plan, device: torch.device, dtype: torch.dtype) -> None:
        self.name = "auraflow" if model == GGUF_AURAFLOW else model
        self.transformer = transformer(self.name, device, dtype, depth=plan.depth, tiny=plan.tiny)
        if model == GGUF_AURAFLOW:
            self.transformer = gguf_weights.as_q8_0(self.transformer)
        size = ARCHITECTURES[self.name].size
        tiny = TINY | {"frames": min(size.frames, 9)} if plan.tiny else {}
        self.size = replace(size, **tiny | plan.size)
        if size.frames == 1:
            self.size = replace(self.size, frames=1)

    def step(self, size: Size) -> Call:
        return (), step_arguments(self.name, self.transformer, size)

    def calibration_run(self) -> None:
        """On other noise and timesteps than the timed step has."""
        for seed in (1, 2, 3):
            self.transformer(**step_arguments(self.name, self.transformer, self.size, seed=seed, timestep=300.0 * seed))


class _Reached(Exception):
    """Ends a pipeline's call at its first step."""


class WholePipeline:
    def __init__(self, model: str, plan: Plan, device: torch.device, dtype: torch.dtype) -> None:
        if plan.gguf:
            model_class = getattr(diffusers, transformer_class(model) or "")
            where = {"config": location(model), "subfolder": "transformer"}
            quantized = gguf_weights.load(model_class, plan.gguf, dtype, **where)
            self.pipe = load_as_stored(model, device=device, dtype=dtype, transformer=quantized)
        else:
            self.pipe = load_pipeline(model, bits=16, device=device, dtype=dtype)
        self.pipe.set_progress_bar_config(disable=True)
        self.defaults = {name: p.default for name, p in inspect.signature(self.pipe.__call__).parameters.items()}
        name = name_of(self.transformer)
        size = ARCHITECTURES[name].size if name else Size(1024, 1024, 256)
        self.size = replace(size, **{"text": self.defaults.get("max_sequence_length") or size.text} | plan.size)
        if "num_frames" not in self.defaults:
            self.size = replace(self.size, frames=1)

    @property
    def transformer(self) -> Any:
        return self.pipe.transformer

    @transformer.setter
    def transformer(self, compiled: Any) -> None:
        self.pipe.transformer = compiled

    def run(self, size: Size, steps: int, seed: int = 0) -> None:
        offered = {
            "prompt": " ".join(itertools.islice(itertools.cycle(PROMPT.split()), max(1, size.text // 16))),
            "image": Image.radial_gradient("L").convert("RGB").resize((size.width, size.height)),
            "height": size.height,
            "width": size.width,
            "num_frames": size.frames,
            "max_sequence_length": size.text,
            "num_inference_steps": steps,
            "generator": torch.Generator().manual_seed(seed),
        }
        try:
            self.pipe(**{name: value for name, value in offered.items() if name in self.defaults})
        except ValueError as error:
            raise OneDiffError(f"The {type(self.pipe).__name__} refuses {size}: {error}") from error

    def step(self, size: Size) -> Call:
        """The pipeline's first call of its transformer."""
        calls = []

        def record(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            calls.append((args, copy.copy(kwargs)))
            raise _Reached

        with self.transformer.register_forward_pre_hook(record, with_kwargs=True), contextlib.suppress(_Reached):
            self.run(size, steps=4)
        return calls[0]

    def calibration_run(self) -> None:
        self.run(self.size, steps=4, seed=1)


def transformer_class(model: str) -> str | None:
    """The name in a pipeline's index, if it has a transformer."""
    index = model_file(model, "model_index.json")
    try:
        return json.loads(index.read_bytes()).get("transformer", [None])[-1] if index else None
    except ValueError as error:
        raise OneDiffError(f"{index} is damaged: {error}") from error


def other_sizes(size: Size) -> list[Size]:
    """A smaller image with a shorter text, and a taller one with a shorter text still."""
    less, more = (32 * max(1, size.height // 128), 32 * max(1, size.height // 256))
    return [
        replace(size, height=size.height - less, text=size.text * 3 // 4),
        replace(size, height=size.height + more, text=size.text // 2 + 1),
    ]
