"""Reads from a pipeline's scheduler how much noise is left at each step of its denoising loop."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

from onediff_sd.compiler.step_schedule import Levels, levels_of

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline, SchedulerMixin

USUAL_RANGE = (15, 0.1)  # for a scheduler that does not tell


def noise_levels(pipe: DiffusionPipeline, steps: int) -> Levels:
    """Once the timesteps are set. A loop of fewer steps than those starts midway, unless it is told to end there."""
    levels = _levels(getattr(pipe, "scheduler", None))
    if len(levels) < steps or not levels[0] > levels[-1]:
        return tuple(np.geomspace(*USUAL_RANGE, steps).tolist())
    return levels[:steps] if getattr(pipe, "denoising_end", None) else levels[-steps:]


def _levels(scheduler: SchedulerMixin | None) -> Levels:
    """One for each step, also where Heun's method or PNDM repeats a timestep."""
    members = getattr(scheduler, "__dict__", {})  # a scheduler's own lookup would also search its config
    if members.get("timesteps") is None:
        return ()
    timesteps = torch.as_tensor(members["timesteps"])
    if members.get("sigmas") is not None:
        sigmas = torch.as_tensor(members["sigmas"])[: len(timesteps)]
    elif "alphas_cumprod" in members:
        signal = members["alphas_cumprod"].cpu()[timesteps.cpu().long()]
        sigmas = ((1 - signal) / signal).sqrt()
    else:
        return ()
    return levels_of(sigmas.cpu().unique_consecutive().tolist(), is_flow=is_flow(scheduler))


def is_flow(scheduler: SchedulerMixin) -> bool:
    """Flow schedulers share no base class. But any other has betas, or a range of sigmas among its settings."""
    config = getattr(scheduler, "config", {})
    is_diffusion = "alphas_cumprod" in vars(scheduler) or "sigma_max" in config
    return not is_diffusion or bool(config.get("use_flow_sigmas"))
