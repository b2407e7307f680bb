"""Running a pipeline to measure it, without changing it."""

from __future__ import annotations

import copy
import inspect
import itertools
from typing import TYPE_CHECKING

import torch
from torch import nn

from onediff_sd.quant.calibration.prompts import SHIPPED_PROMPTS, listed, read_prompts
from onediff_sd.quant.selection import denoiser_name
from onediff_sd.utils.types import Kwargs

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

Arguments = Kwargs  # of one call of a pipeline

STEPS = 20
PROMPTS_A_CALL = 4  # with fewer, a GPU waits for Python; these still take less memory than decoding one image
UNPROMPTED_BATCH = 16


def twin_of(pipe: DiffusionPipeline, denoiser: nn.Module | None = None) -> DiffusionPipeline:
    """A pipeline with the same models or another denoiser, no safety checker, and a scheduler of its own to advance."""
    twin = copy.copy(pipe)
    twin.scheduler = copy.deepcopy(pipe.scheduler)
    twin.set_progress_bar_config(leave=False)
    if getattr(pipe, "safety_checker", None) is not None:
        twin.safety_checker = None
    if hasattr(getattr(pipe, "vae", None), "use_slicing"):  # decoding is a pipeline's peak of memory
        twin.vae = copy.copy(pipe.vae)
        twin.vae.enable_slicing()
    if denoiser is not None:
        setattr(twin, denoiser_name(pipe), denoiser)
    return twin


def accepts(pipe: DiffusionPipeline, argument: str) -> bool:
    return argument in inspect.signature(pipe.__call__).parameters


def takes_prompts(pipe: DiffusionPipeline, given: Arguments) -> bool:
    return accepts(pipe, "prompt") and given.get("prompt_embeds") is None


def calls_for(pipe: DiffusionPipeline, given: Arguments, instead: list[str] | None = None) -> list[Arguments]:
    """The arguments of each call: for the given prompts, else the shipped ones, or for others `instead` of them."""
    defaults = {
        "generator": torch.Generator().manual_seed(0),
        "num_inference_steps": STEPS,
        "batch_size": UNPROMPTED_BATCH,
        "output_type": "latent",
    }
    arguments = {name: value for name, value in defaults.items() if accepts(pipe, name)} | given
    if not takes_prompts(pipe, given):
        return [arguments]
    own = given.get("prompt")
    prompts = instead or (read_prompts(SHIPPED_PROMPTS) if own is None else listed(own))
    return [arguments | {"prompt": batch} for batch in _batches(pipe, prompts, given)]


def _batches(pipe: DiffusionPipeline, prompts: list[str], given: Arguments) -> list[list[str]] | list[str]:
    own = given.get("prompt")
    others = [value for name, value in given.items() if name not in ("prompt", "output_type") and value is not None]
    if all(isinstance(value, int | float | torch.Generator) for value in others):
        size = 1 if accepts(pipe, "num_frames") else PROMPTS_A_CALL  # one video fills a GPU
        return [prompts[start : start + size] for start in range(0, len(prompts), size)]
    if isinstance(own, list) and any(isinstance(value, list) and len(value) == len(own) for value in others):
        endless = itertools.cycle(prompts)  # that list has an entry for each prompt, so every call needs as many
        return [list(itertools.islice(endless, len(own))) for _ in range(0, len(prompts), len(own))]
    return prompts  # an image, a negative prompt or latents may fit only one
