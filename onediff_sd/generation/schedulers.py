"""diffusers' schedulers under short names, and without needless waits for the GPU."""

import copy
from typing import Any

from onediff_sd.errors import OneDiffError

SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {
    "ddim": ("DDIMScheduler", {"clip_sample": False}),
    "dpm++": ("DPMSolverMultistepScheduler", {"algorithm_type": "dpmsolver++", "use_karras_sigmas": False}),
    "dpm++_karras": ("DPMSolverMultistepScheduler", {"algorithm_type": "dpmsolver++", "use_karras_sigmas": True}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler_a": ("EulerAncestralDiscreteScheduler", {}),
    "heun": ("HeunDiscreteScheduler", {}),
    "lcm": ("LCMScheduler", {}),
    "pndm": ("PNDMScheduler", {"skip_prk_steps": True}),
    "unipc": ("UniPCMultistepScheduler", {}),
}

LOOKING_UP = ("DDIMScheduler", "LCMScheduler", "PNDMScheduler")  # they index a table on the CPU by the timestep


def set_scheduler(pipe: Any, name: str) -> None:
    """The new scheduler keeps the model's noise schedule and prediction type."""
    import diffusers  # here, because `--help` reads the names above

    kind, settings = SCHEDULERS[name]
    pipe.scheduler = getattr(diffusers, kind).from_config(pipe.scheduler.config, **settings)


class _TimestepsOnTheCpu:
    def set_timesteps(self, *args: Any, device: Any = None, **kwargs: Any) -> None:
        super().set_timesteps(*args, device="cpu", **kwargs)  # type: ignore[misc]


def without_waits(scheduler: Any) -> Any:
    """The same scheduler. Reading a timestep that is on the GPU would wait for the whole step before it."""
    kind = type(scheduler)
    if kind.__name__ not in LOOKING_UP:
        return scheduler
    on_the_cpu: Any = type(kind.__name__, (_TimestepsOnTheCpu, kind), {})
    return on_the_cpu.from_config(scheduler.config)


def check_steps(scheduler: Any, steps: int) -> None:
    name = type(scheduler).__name__
    if steps >= (levels := scheduler.config.num_train_timesteps):
        raise OneDiffError(f"The model knows {levels} levels of noise, so it needs fewer steps than that.")
    try:
        copy.deepcopy(scheduler).set_timesteps(steps)
    except ValueError as error:
        raise OneDiffError(f"{name} cannot take {steps} steps: {error}") from error
