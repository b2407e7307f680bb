import diffusers
import pytest
import torch

from onediff_sd.errors import OneDiffError
from onediff_sd.generation.schedulers import EDM_SCHEDULERS, SCHEDULERS, ZERO_SNR_SCHEDULERS, scheduler_for
from tests import models


@pytest.fixture(scope="module")
def own():
    return diffusers.EulerDiscreteScheduler.from_pretrained(str(models.DEMO / "scheduler"))


def timesteps(own, name, steps, spacing=None):
    scheduler = scheduler_for(own, name, steps, spacing)
    scheduler.set_timesteps(steps)
    return scheduler.timesteps.tolist()


@pytest.mark.parametrize("name", [None, *SCHEDULERS])
@pytest.mark.parametrize("steps", [1, 4, 8])
def test_few_steps_start_at_full_noise(own, name, steps):
    assert timesteps(own, name, steps)[0] == 999


def test_spacing(own):
    assert timesteps(own, None, 4) == [999, 749, 499, 249]
    assert timesteps(own, None, 4, "leading") == [751, 501, 251, 1]
    assert timesteps(own, None, 10)[0] == 901
    assert timesteps(own, "ddim", 10, "trailing")[0] == 999
    assert own.config.timestep_spacing == "leading"


def test_a_model_that_comes_with_pndm_takes_few_steps_with_euler(own):
    own = scheduler_for(own, "pndm", 20)
    assert type(scheduler_for(own, None, 8)) is diffusers.EulerDiscreteScheduler
    assert timesteps(own, None, 4) == [999, 749, 499, 249]
    for arguments in [(None, 9), (None, 4, "leading"), ("pndm", 4)]:
        assert type(scheduler_for(own, *arguments)) is diffusers.PNDMScheduler


def test_dpm_sde_is_the_single_step_sampler_that_turbo_models_ask_for(own):
    scheduler = scheduler_for(own, "dpm++_sde_karras", 6, "trailing")
    assert type(scheduler) is diffusers.DPMSolverSinglestepScheduler
    assert scheduler.config.algorithm_type == "sde-dpmsolver++"


def test_each_call_gives_a_scheduler_of_its_own(own):
    scheduler_for(own, "pndm", 4).ets.append("state")
    assert scheduler_for(own, "pndm", 4).ets == []


def test_a_noise_schedule_left_at_its_class_default_is_kept():
    own = diffusers.LCMScheduler()
    assert torch.equal(scheduler_for(own, "euler", 4).betas, own.betas)


@pytest.mark.parametrize("name", ZERO_SNR_SCHEDULERS)
def test_zero_snr_is_kept(own, name):
    own = type(own).from_config(own.config, rescale_betas_zero_snr=True, prediction_type="v_prediction")
    scheduler = scheduler_for(own, name, 20)
    assert scheduler.alphas_cumprod[-1] < 1e-7
    assert scheduler.config.prediction_type == "v_prediction"


@pytest.mark.parametrize("name", EDM_SCHEDULERS)
def test_an_edm_schedule_is_kept(name):
    own = diffusers.EDMEulerScheduler(sigma_max=120, sigma_data=1, prediction_type="v_prediction")
    scheduler = scheduler_for(own, name, 4)
    scheduler.set_timesteps(4)
    assert scheduler.sigmas[0] == pytest.approx(120)
    assert (scheduler.config.sigma_data, scheduler.config.prediction_type) == (1, "v_prediction")


def test_a_solver_with_flow_sigmas_is_replaced_only_by_another():
    own = diffusers.UniPCMultistepScheduler(use_flow_sigmas=True, flow_shift=3.0, prediction_type="flow_prediction")
    other = scheduler_for(own, "dpm++", 20)
    for scheduler in (own, other):
        scheduler.set_timesteps(20)
    torch.testing.assert_close(other.sigmas, own.sigmas, rtol=0, atol=0.01)
    assert other.config.prediction_type == "flow_prediction"
    with pytest.raises(OneDiffError, match="trained with flow matching, which euler cannot follow"):
        scheduler_for(own, "euler", 20)
    euler = diffusers.FlowMatchEulerDiscreteScheduler.from_config(own.config)  # which keeps the solver's settings
    assert type(scheduler_for(euler, "euler", 20)) is type(euler)


def test_flow_matching_is_kept():
    own = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, max_shift=0.9)
    assert scheduler_for(own, "euler", 4).config.max_shift == 0.9


@pytest.mark.parametrize(
    ("own", "arguments", "message"),
    [
        (diffusers.DDIMScheduler(rescale_betas_zero_snr=True), ("heun", 20), "zero terminal SNR"),
        (diffusers.DDIMScheduler(rescale_betas_zero_snr=True), ("pndm", 20), "zero terminal SNR"),
        (diffusers.EDMEulerScheduler(), ("ddim", 20), "EDM.*choose dpm"),
        (diffusers.FlowMatchEulerDiscreteScheduler(), ("lcm", 4), "flow matching"),
        (diffusers.SCMScheduler(), ("euler", 2), r"SCMScheduler's own.*Leave the scheduler out\."),
        (diffusers.EDMEulerScheduler(), (None, 4, "trailing"), "its own way"),
        (diffusers.DDIMScheduler(), ("lcm", 4, "leading"), "its own way"),
        (diffusers.DDIMScheduler(), ("lcm", 51), "cannot take 51 steps"),
        (diffusers.DDIMScheduler(), (None, 1000), "1000 levels of noise"),
        (diffusers.DDIMScheduler(), ("Euler", 4), "no scheduler 'Euler'"),
        (diffusers.DDIMScheduler(), (None, 4, "even"), "no timestep spacing"),
    ],
)
def test_refusals(own, arguments, message):
    with pytest.raises(OneDiffError, match=message):
        scheduler_for(own, *arguments)
