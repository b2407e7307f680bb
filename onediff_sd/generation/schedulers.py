"""diffusers' schedulers under short names. This module imports without torch, since `--help` lists them."""

from __future__ import annotations

import copy
import functools
import json
from typing import TYPE_CHECKING

from onediff_sd.errors import OneDiffError
from onediff_sd.utils.signatures import parameters_of
from onediff_sd.utils.types import Kwargs

if TYPE_CHECKING:
    from diffusers import SchedulerMixin

Choices = dict[str, tuple[str, Kwargs]]  # a name's class in diffusers, and its settings

DPM = {"algorithm_type": "dpmsolver++"}
DPM_SDE = {"algorithm_type": "sde-dpmsolver++"}
SINGLESTEP_SDE = DPM_SDE | {"lower_order_final": True}
SCHEDULERS: Choices = {
    "ddim": ("DDIMScheduler", {"clip_sample": False}),
    "dpm++": ("DPMSolverMultistepScheduler", DPM | {"use_karras_sigmas": False}),
    "dpm++_karras": ("DPMSolverMultistepScheduler", DPM | {"use_karras_sigmas": True}),
    "dpm++_sde": ("DPMSolverSinglestepScheduler", SINGLESTEP_SDE | {"use_karras_sigmas": False}),
    "dpm++_sde_karras": ("DPMSolverSinglestepScheduler", SINGLESTEP_SDE | {"use_karras_sigmas": True}),
    "dpm++_2m_sde": ("DPMSolverMultistepScheduler", DPM_SDE | {"use_karras_sigmas": False}),
    "dpm++_2m_sde_karras": ("DPMSolverMultistepScheduler", DPM_SDE | {"use_karras_sigmas": True}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler_a": ("EulerAncestralDiscreteScheduler", {}),
    "heun": ("HeunDiscreteScheduler", {"clip_sample": False}),
    "lcm": ("LCMScheduler", {"clip_sample": False}),
    "pndm": ("PNDMScheduler", {"skip_prk_steps": True}),
    "tcd": ("TCDScheduler", {"clip_sample": False}),
    "unipc": ("UniPCMultistepScheduler", {}),
}
EDM_SCHEDULERS: Choices = {
    "dpm++": ("EDMDPMSolverMultistepScheduler", DPM),
    "dpm++_karras": ("EDMDPMSolverMultistepScheduler", DPM | {"sigma_schedule": "karras"}),
    "dpm++_2m_sde": ("EDMDPMSolverMultistepScheduler", DPM_SDE),
    "dpm++_2m_sde_karras": ("EDMDPMSolverMultistepScheduler", DPM_SDE | {"sigma_schedule": "karras"}),
    "euler": ("EDMEulerScheduler", {}),
}
FLOW_SCHEDULERS: Choices = {"euler": ("FlowMatchEulerDiscreteScheduler", {})}
FLOW_SOLVERS: Choices = {  # which share `use_flow_sigmas`
    name: choice for name, choice in SCHEDULERS.items() if choice[0].endswith("MultistepScheduler")
}
# Heun and PNDM extrapolate the predicted noise, which says nothing about the image at an SNR of zero.
# diffusers' single-step DPM++ has no setting for it.
ZERO_SNR_SCHEDULERS: Choices = {
    name: choice for name, choice in SCHEDULERS.items() if name not in ("heun", "pndm", "dpm++_sde", "dpm++_sde_karras")
}

SPACINGS = ("leading", "linspace", "trailing")
FEW_STEPS = 8  # up to here the first step must be at full noise, which is where Turbo and Lightning were trained
ALWAYS_TRAILING = ("LCMScheduler", "TCDScheduler", "DPMSolverSinglestepScheduler")
# What the model was trained with. `from_config` would drop those that are the old class's defaults.
TRAINING = ("num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "prediction_type")


def scheduler_for(
    own_scheduler: SchedulerMixin, name: str | None, steps: int, timestep_spacing: str | None = None
) -> SchedulerMixin:
    """A new scheduler for one image, with the noise schedule and prediction type of the model's own."""
    from torch import Tensor

    scheduler = copy.copy(checked_scheduler(own_scheduler, name, steps, timestep_spacing))
    for attribute, value in vars(scheduler).items():  # `deepcopy` would take as long as a text encoder
        if isinstance(value, Tensor):
            setattr(scheduler, attribute, value.clone())
        elif attribute != "_internal_dict":  # the config, which is frozen
            setattr(scheduler, attribute, copy.deepcopy(value))
    return scheduler


def checked_scheduler(
    own_scheduler: SchedulerMixin, name: str | None, steps: int, timestep_spacing: str | None
) -> SchedulerMixin:
    """The one that `scheduler_for` copies, so it must not be used. Refuses one that cannot serve."""
    import diffusers

    kind: type = type(own_scheduler)
    config = dict(own_scheduler.config)
    settings = {key: config[key] for key in TRAINING if key in config}
    # SD 1.x comes with PNDM, which extrapolates from four steps and overshoots when they are long.
    if name is None and kind.__name__ == "PNDMScheduler" and steps <= FEW_STEPS:
        name = "euler" if timestep_spacing in (None, "trailing") else None
    if name is not None:
        class_name, own_settings = _choose(own_scheduler, name)
        kind = getattr(diffusers, class_name)
        settings |= own_settings
    settings |= _spacing(kind, steps, timestep_spacing)
    arguments = json.dumps([config, settings], default=lambda array: array.tolist())
    return _new_scheduler(kind, arguments, steps)


def _choose(own_scheduler: SchedulerMixin, name: str) -> tuple[str, Kwargs]:
    if name not in SCHEDULERS:
        raise OneDiffError(f"There is no scheduler {name!r}. Choose one of {', '.join(SCHEDULERS)}.")
    family, choices = _family(own_scheduler)
    if name not in choices:
        others = f", or choose {', '.join(choices)}" if choices else ""
        raise OneDiffError(
            f"This model was trained with {family}, which {name} cannot follow. Leave the scheduler out{others}."
        )
    return choices[name]


def _family(scheduler: SchedulerMixin) -> tuple[str, Choices]:
    from onediff_sd.pipeline.noise_levels import is_flow

    if is_flow(scheduler):
        if "use_flow_sigmas" in parameters_of(type(scheduler).__init__):
            return "flow matching", FLOW_SOLVERS
        if type(scheduler).__name__.startswith("FlowMatch"):
            return "flow matching", FLOW_SCHEDULERS
        return f"{type(scheduler).__name__}'s own noise schedule", {}
    if "sigma_data" in scheduler.config:
        return "an EDM noise schedule", EDM_SCHEDULERS
    if scheduler.config.get("rescale_betas_zero_snr"):
        return "zero terminal SNR", ZERO_SNR_SCHEDULERS
    return "a DDPM noise schedule", SCHEDULERS


def _spacing(kind: type[SchedulerMixin], steps: int, asked: str | None) -> dict[str, str]:
    if asked is not None and asked not in SPACINGS:
        raise OneDiffError(f"There is no timestep spacing {asked!r}. Choose one of {', '.join(SPACINGS)}.")
    if kind.__name__ in ALWAYS_TRAILING and asked in (None, "trailing"):
        return {}
    if kind.__name__ in ALWAYS_TRAILING or "timestep_spacing" not in parameters_of(kind.__init__):
        if asked is not None:
            raise OneDiffError(f"{kind.__name__} spaces its timesteps in its own way. Leave out timestep_spacing.")
        return {}
    if asked is None and steps > FEW_STEPS:
        return {}
    return {"timestep_spacing": asked or "trailing"}


@functools.lru_cache(maxsize=64, typed=True)  # a compiled pipeline's class equals diffusers' own
def _new_scheduler(kind: type[SchedulerMixin], arguments: str, steps: int) -> SchedulerMixin:
    """Cached, because `from_config` takes as long as a step of a small model."""
    config, settings = json.loads(arguments)
    scheduler = kind.from_config(config, **settings)
    levels = scheduler.config.num_train_timesteps
    if not 0 < steps < levels:
        raise OneDiffError(f"The model knows {levels} levels of noise, so it takes 1 to {levels - 1} steps.")
    if not scheduler.config.get("use_dynamic_shifting"):  # that needs the image's size, and takes any count
        try:
            copy.deepcopy(scheduler).set_timesteps(steps)
        except ValueError as error:
            raise OneDiffError(f"{kind.__name__} cannot take {steps} steps: {error}") from error
    return scheduler
