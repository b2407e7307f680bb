"""Running a pipeline to measure it, without changing it."""

import copy
import inspect
from typing import Any

import torch
from torch import nn

from onediff_sd.quant.prompts import SHIPPED_PROMPTS, read_prompts
from onediff_sd.quant.selection import denoiser_name

STEPS = 20
UNPROMPTED_BATCH = 16


def twin_of(pipe: Any, denoiser: nn.Module | None = None) -> Any:
    """A pipeline with the same models or another denoiser, no safety checker, and a scheduler of its own to advance."""
    twin = copy.copy(pipe)
    twin.scheduler = copy.deepcopy(pipe.scheduler)
    twin.set_progress_bar_config(leave=False)
    if getattr(pipe, "safety_checker", None) is not None:
        twin.safety_checker = None
    if denoiser is not None:
        setattr(twin, denoiser_name(pipe), denoiser)
    return twin


def accepts(pipe: Any, argument: str) -> bool:
    return argument in inspect.signature(pipe.__call__).parameters


def calls_for(pipe: Any, given: dict[str, Any]) -> list[dict[str, Any]]:
    """The arguments of each call. Prompts run one at a time, unless another argument is a list too."""
    defaults = {
        "generator": torch.Generator().manual_seed(0),
        "num_inference_steps": STEPS,
        "batch_size": UNPROMPTED_BATCH,
        "output_type": "latent",
    }
    arguments = {name: value for name, value in defaults.items() if accepts(pipe, name)} | given
    prompts = arguments.get("prompt")
    if prompts is None and accepts(pipe, "prompt") and arguments.get("prompt_embeds") is None:
        prompts = read_prompts(SHIPPED_PROMPTS)
    elif not isinstance(prompts, list) or sum(isinstance(value, list) for value in arguments.values()) > 1:
        return [arguments]
    return [arguments | {"prompt": prompt} for prompt in prompts]
