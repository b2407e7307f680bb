from types import SimpleNamespace

import diffusers
import pytest

from onediff_sd.compiler.step_forecast import POLICY
from onediff_sd.compiler.step_schedule import full_steps
from onediff_sd.pipeline.noise_levels import USUAL_RANGE, noise_levels

SD = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
LEADING = SD | {"timestep_spacing": "leading"}


def pipe_with(scheduler, steps=30, **attributes):
    scheduler.set_timesteps(steps)
    return SimpleNamespace(scheduler=scheduler, **attributes)


def eulers():
    return pipe_with(diffusers.EulerDiscreteScheduler(**LEADING)).scheduler.sigmas[:-1].tolist()


@pytest.mark.parametrize(
    "scheduler",
    [
        diffusers.DDIMScheduler(**LEADING),
        diffusers.HeunDiscreteScheduler(**LEADING),
        diffusers.PNDMScheduler(**LEADING, skip_prk_steps=True),
    ],
    ids=["ddim", "heun", "pndm"],
)
def test_schedulers_with_the_same_timesteps_have_the_same_levels(scheduler):
    assert noise_levels(pipe_with(scheduler), 30) == pytest.approx(eulers(), rel=1e-4)


def test_a_shorter_loop_starts_midway_or_ends_there():
    scheduler = diffusers.EulerDiscreteScheduler(**LEADING)
    assert list(noise_levels(pipe_with(scheduler), 9)) == eulers()[-9:]
    assert list(noise_levels(pipe_with(scheduler, denoising_end=0.8), 24)) == eulers()[:24]


def test_a_flow_model():
    levels = noise_levels(pipe_with(diffusers.FlowMatchEulerDiscreteScheduler(), 5), 5)
    assert levels == pytest.approx([1000, 3, 1, 1 / 3, 0], abs=0.005)


@pytest.mark.parametrize("kind", [diffusers.DPMSolverMultistepScheduler, diffusers.UniPCMultistepScheduler])
def test_a_solver_with_flow_sigmas(kind):
    scheduler = kind(use_flow_sigmas=True, prediction_type="flow_prediction")
    assert noise_levels(pipe_with(scheduler, 4), 4) == pytest.approx([1000, 3, 1, 1 / 3], rel=0.01)


def test_a_flow_model_that_starts_midway():
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    scheduler.set_timesteps(sigmas=[0.75, 0.5, 0.2])
    assert noise_levels(SimpleNamespace(scheduler=scheduler), 3) == pytest.approx([3, 1, 0.25])


@pytest.mark.parametrize("kind", ["EulerDiscreteScheduler", "DPMSolverMultistepScheduler", "LCMScheduler"])
def test_low_timesteps_are_not_taken_for_a_flow_models(kind):
    scheduler = getattr(diffusers, kind)(**SD)
    scheduler.set_timesteps(timesteps=[299, 199, 99])
    assert noise_levels(SimpleNamespace(scheduler=scheduler), 3) == pytest.approx([0.83, 0.57, 0.34], abs=0.005)


def test_a_low_range_of_sigmas_is_not_taken_for_a_flow_models():
    scheduler = diffusers.EDMEulerScheduler(sigma_min=0.1, sigma_max=0.9, rho=1)
    assert noise_levels(pipe_with(scheduler, 3), 3) == pytest.approx([0.9, 0.5, 0.1])


@pytest.mark.parametrize(
    "pipe",
    [
        SimpleNamespace(),
        SimpleNamespace(scheduler=diffusers.AmusedScheduler(mask_token_id=0)),
        pipe_with(diffusers.FlowMatchEulerDiscreteScheduler(invert_sigmas=True)),
        pipe_with(diffusers.EulerDiscreteScheduler(), steps=4),
    ],
    ids=["none", "no noise", "rising", "too few"],
)
def test_a_scheduler_that_does_not_tell_gets_the_usual_levels(pipe):
    levels = noise_levels(pipe, 12)
    assert len(levels) == 12
    assert (levels[0], levels[-1]) == pytest.approx(USUAL_RANGE)


def test_karrass_tiny_last_steps_get_fewer_full_ones():
    def late_full_steps(scheduler):
        full = full_steps(noise_levels(pipe_with(scheduler), 30), 2, POLICY.knee, POLICY.power)
        return [index for index in full if index >= 24]

    evenly = late_full_steps(diffusers.EulerDiscreteScheduler(**LEADING))
    karras = late_full_steps(diffusers.DPMSolverMultistepScheduler(**SD, use_karras_sigmas=True))
    assert len(karras) < len(evenly)
