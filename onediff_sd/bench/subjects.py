"""What is timed: a denoiser, with its pipeline if it has one."""

import abc
import contextlib
import inspect
import itertools
import json
from dataclasses import replace
from typing import NamedTuple

import diffusers
import torch
from diffusers import DiffusionPipeline, ModelMixin
from PIL import Image
from torch import Tensor, nn

from onediff_sd.bench import architectures, gguf_weights, transformer_architectures
from onediff_sd.bench.plan import ARCHITECTURES, GGUF_AURAFLOW, TRANSFORMERS, UNETS, Plan, Size
from onediff_sd.errors import OneDiffError
from onediff_sd.pipeline.loading import load_as_stored, load_pipeline
from onediff_sd.pipeline.models import check_model, location, model_file
from onediff_sd.utils.types import Args, Kwargs

PROMPT = "a photo of an astronaut riding a horse on mars"
TINY_SIZE = {"height": 128, "width": 192, "text": 16}


class Call(NamedTuple):
    args: Args
    kwargs: Kwargs


class Subject(abc.ABC):
    denoiser: ModelMixin
    size: Size

    @abc.abstractmethod
    def call(self, size: Size, seed: int = 0, timestep: float = 500.0) -> Call:
        """The arguments of one step."""

    def step(self, call: Call) -> Tensor:
        return self.denoiser(*call.args, **call.kwargs)[0]

    def calibration_run(self) -> None:
        """On other noise and timesteps than the timed step has."""
        for seed in (1, 2, 3):
            self.step(self.call(self.size, seed, 300.0 * seed))


class UnetPipeline(Subject):
    def __init__(self, model: str, plan: Plan) -> None:
        if model in UNETS:
            self.pipe = architectures.pipeline(model, device(), _dtype(torch.float16), tiny=plan.tiny)
        else:
            self.pipe = load_pipeline(model, bits=16, safety_checker=None)
        self.pipe.scheduler = diffusers.EulerDiscreteScheduler.from_config(self.pipe.scheduler.config)
        self.pipe.set_progress_bar_config(disable=True)
        self.denoiser = self.pipe.unet
        side = self.denoiser.config.sample_size
        sides = (side, side) if isinstance(side, int) else side
        height, width = (side * self.pipe.vae_scale_factor for side in sides)
        self.size = replace(Size(height, width, text=77, batch=2), **plan.size | {"frames": 1})

    def call(self, size: Size, seed: int = 0, timestep: float = 500.0) -> Call:
        scale = self.pipe.vae_scale_factor
        sides = (size.height // scale, size.width // scale)
        arguments = architectures.step_arguments(self.denoiser, size.batch or 2, seed, timestep, sides, size.text)
        # Two by position, as in a pipeline: torch.compile would compile again for the other form.
        positional = (arguments.pop("sample"), arguments.pop("timestep"))
        return Call(positional, arguments)


class RandomTransformer(Subject):
    def __init__(self, model: str, plan: Plan) -> None:
        self.name = "auraflow" if model == GGUF_AURAFLOW else model
        self.denoiser = transformer_architectures.transformer(
            self.name, device(), _dtype(torch.bfloat16), depth=plan.depth, tiny=plan.tiny
        )
        if model == GGUF_AURAFLOW:
            self.denoiser = gguf_weights.as_q8_0(self.denoiser)
        own = transformer_architectures.ARCHITECTURES[self.name].size
        tiny = TINY_SIZE | {"frames": 9} if plan.tiny else {}
        still = {"frames": 1} if own.frames == 1 else {}
        self.size = replace(own, **tiny | plan.size | still)

    def call(self, size: Size, seed: int = 0, timestep: float = 500.0) -> Call:
        arguments = transformer_architectures.step_arguments(
            self.name, self.denoiser, size, batch=size.batch, seed=seed, timestep=timestep
        )
        return Call((), arguments)


class _Reached(Exception):
    """Ends a pipeline's call at its first step."""


class TransformerPipeline(Subject):
    def __init__(self, model: str, plan: Plan) -> None:
        self.pipe = _load_transformer_pipeline(model, plan.gguf)
        self.pipe.set_progress_bar_config(disable=True)
        self.denoiser = self.pipe.transformer
        parameters = inspect.signature(self.pipe.__call__).parameters
        self.defaults = {name: parameter.default for name, parameter in parameters.items()}
        name = transformer_architectures.name_of(self.denoiser)
        own = transformer_architectures.ARCHITECTURES[name].size if name else Size(1024, 1024, 256)
        text = {"text": self.defaults.get("max_sequence_length") or own.text}
        still = {} if "num_frames" in self.defaults else {"frames": 1}
        self.size = replace(own, **text | plan.size | still)

    def generate(self, size: Size, steps: int, seed: int = 0) -> None:
        words = itertools.islice(itertools.cycle(PROMPT.split()), max(1, size.text // 16))
        offered = {
            "prompt": " ".join(words),
            "image": gradient(size),
            "height": size.height,
            "width": size.width,
            "num_frames": size.frames,
            "max_sequence_length": size.text,
            "num_inference_steps": steps,
            "generator": torch.Generator().manual_seed(seed),
        }
        self.pipe.transformer = self.denoiser
        try:
            self.pipe(**{name: value for name, value in offered.items() if name in self.defaults})
        except ValueError as error:
            raise OneDiffError(f"The {type(self.pipe).__name__} refuses {size}: {error}") from error

    def call(self, size: Size, seed: int = 0, timestep: float = 500.0) -> Call:
        """The pipeline's first call of its transformer, whatever the timestep."""
        calls = []

        def record(_: nn.Module, args: Args, kwargs: Kwargs) -> None:
            calls.append(Call(args, dict(kwargs)))
            raise _Reached

        hook = self.denoiser.register_forward_pre_hook(record, with_kwargs=True)
        with hook, contextlib.suppress(_Reached):
            self.generate(size, steps=4, seed=seed)
        return calls[0]

    def calibration_run(self) -> None:
        self.generate(self.size, steps=4, seed=1)


def _load_transformer_pipeline(model: str, gguf: str | None) -> DiffusionPipeline:
    dtype = _dtype(torch.bfloat16)
    if not gguf:
        return load_pipeline(model, bits=16, device=device(), dtype=dtype)
    model_class = getattr(diffusers, _transformer_class(model) or "")
    quantized = gguf_weights.load(model_class, gguf, dtype, config=location(model), subfolder="transformer")
    return load_as_stored(model, device=device(), dtype=dtype, transformer=quantized)


def subject_class(model: str) -> type[UnetPipeline | RandomTransformer | TransformerPipeline]:
    """Refuses a model that is not there."""
    if model in ARCHITECTURES:
        return RandomTransformer if model in TRANSFORMERS else UnetPipeline
    check_model(model)
    return TransformerPipeline if _transformer_class(model) else UnetPipeline


def _transformer_class(model: str) -> str | None:
    """The name in a pipeline's index, if it has a transformer."""
    index = model_file(model, "model_index.json")
    try:
        return json.loads(index.read_bytes()).get("transformer", [None])[-1] if index else None
    except ValueError as error:
        raise OneDiffError(f"{index} is damaged: {error}") from error


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _dtype(on_a_gpu: torch.dtype) -> torch.dtype:
    return on_a_gpu if device().type == "cuda" else torch.float32


def gradient(size: Size) -> Image.Image:
    """For a pipeline that starts from an image."""
    return Image.radial_gradient("L").convert("RGB").resize((size.width, size.height))


def other_sizes(size: Size) -> list[Size]:
    """A smaller image with a shorter text, and a taller one with a shorter text still."""
    less = 32 * max(1, size.height // 128)
    more = 32 * max(1, size.height // 256)
    return [
        replace(size, height=size.height - less, text=size.text * 3 // 4),
        replace(size, height=size.height + more, text=size.text // 2 + 1),
    ]
