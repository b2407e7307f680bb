import inspect

import diffusers
import pytest
import torch

from onediff_sd.generation.schedulers import SCHEDULERS, scheduler_for
from onediff_sd.pipeline.host_scheduler import scheduler_members
from onediff_sd.pipeline.overriding import override
from tests import models
from tests.pipeline.simulated_gpu import DEVICE, OnDevice, SimulatedGpu, Wait, waits_forbidden

EDM = {"sigma_min": 0.002, "sigma_max": 80}
OTHERS = {
    "ddpm": (diffusers.DDPMScheduler, {}),
    "deis": (diffusers.DEISMultistepScheduler, {}),
    "dpm++_singlestep": (diffusers.DPMSolverSinglestepScheduler, {"lower_order_final": True}),
    "dpm2": (diffusers.KDPM2DiscreteScheduler, {}),
    "dpm2_a": (diffusers.KDPM2AncestralDiscreteScheduler, {}),
    "edm_dpm++": (diffusers.EDMDPMSolverMultistepScheduler, EDM),
    "edm_euler": (diffusers.EDMEulerScheduler, EDM),
    "lms": (diffusers.LMSDiscreteScheduler, {}),
    "sa_solver": (diffusers.SASolverScheduler, {}),
    "unipc_3": (diffusers.UniPCMultistepScheduler, {"solver_order": 3, "prediction_type": "v_prediction"}),
}
STEPS = 6


def build(name, on_the_host):
    own = diffusers.EulerDiscreteScheduler.from_pretrained(str(models.DEMO / "scheduler"))
    if name in SCHEDULERS:
        scheduler = scheduler_for(own, name, STEPS)
    else:
        kind, settings = OTHERS[name]
        scheduler = kind.from_config(own.config, **settings)
    if on_the_host:
        override(scheduler, scheduler_members)
    return scheduler


def inpaint(scheduler, image, noise, seed=0):
    """The calls that an inpainting pipeline makes, with a sine for its UNet."""
    takes_generator = "generator" in inspect.signature(scheduler.step).parameters
    options = {"generator": torch.Generator().manual_seed(seed)} if takes_generator else {}
    scheduler.set_timesteps(STEPS, device=image.device)
    timesteps = scheduler.timesteps
    latents = scheduler.add_noise(image, noise, timesteps[:1].repeat(len(image)))
    for index, timestep in enumerate(timesteps):
        prediction = scheduler.scale_model_input(latents, timestep).sin()
        latents = scheduler.step(prediction, timestep, latents, **options, return_dict=False)[0]
        if index + 1 < len(timesteps):
            latents = (latents + scheduler.add_noise(image, noise, torch.tensor([timesteps[index + 1]]))) / 2
    return latents


def samples():
    return torch.randn(2, 2, 4, 8, 8).unbind()


@pytest.mark.parametrize("name", [*SCHEDULERS, *OTHERS])
def test_no_step_waits_and_the_result_is_the_same(name):
    plain = build(name, on_the_host=False)
    scheduler = build(name, on_the_host=True)
    for seed in range(3):  # the first image's steps are traced, and the others' replayed
        inputs = samples()
        with SimulatedGpu():
            actual = inpaint(scheduler, *map(OnDevice, inputs), seed)
        assert torch.equal(actual.host, inpaint(plain, *inputs, seed))


@pytest.mark.parametrize("name", ["ddim", "euler", "unipc"])
def test_the_simulation_catches_diffusers_own_waits(name):
    scheduler = build(name, on_the_host=False)
    inputs = samples()
    with pytest.raises(Wait), SimulatedGpu():
        inpaint(scheduler, *map(OnDevice, inputs))


def test_a_patch_of_a_tensors_method_applies_once(monkeypatch):
    own = torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", lambda x, *a, **k: own(x, *a, **k) / 2 if x.ndim == 4 else own(x, *a, **k))
    sample = samples()[0]

    def first_step(scheduler, sample):
        scheduler.set_timesteps(STEPS, device=sample.device)
        return scheduler.step(sample, scheduler.timesteps[0], sample).prev_sample

    with SimulatedGpu():
        actual = first_step(build("euler", on_the_host=True), OnDevice(sample))
    assert torch.equal(actual.host, first_step(build("euler", on_the_host=False), sample))


def test_a_patch_of_interpolate_applies_once(monkeypatch):
    own = torch.nn.functional.interpolate
    monkeypatch.setattr(torch.nn.functional, "interpolate", lambda *a, **k: own(*a, **k) / 2)
    sample = samples()[0]
    plain, scheduler = (diffusers.FlowMatchLCMScheduler(scale_factors=[2.0]) for _ in range(2))
    override(scheduler, scheduler_members)

    def first_step(scheduler, sample):
        scheduler.set_timesteps(2)
        scheduler.sigmas[1] = 0  # no noise
        return scheduler.step(sample.sin(), scheduler.timesteps[0], sample).prev_sample

    with SimulatedGpu():
        actual = first_step(scheduler, OnDevice(sample))
    assert torch.equal(actual.host, first_step(plain, sample))


def test_a_new_scheduler_is_of_the_same_class_as_the_pipelines():
    for on_the_host in (True, False):
        own = build("euler", on_the_host)
        assert type(scheduler_for(own, None, STEPS)) is type(own)


def test_unipc_leaves_its_coefficients_off_the_device():
    scheduler = build("unipc", on_the_host=True)
    sample = OnDevice(samples()[0])
    scheduler.set_timesteps(20, DEVICE)
    with SimulatedGpu() as gpu:
        for timestep in scheduler.timesteps:
            scheduler.step(sample, timestep, sample)
    assert gpu.operations / 20 < 40


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*SCHEDULERS, *OTHERS])
def test_no_step_waits_on_cuda(name):
    inputs = samples()
    expected = inpaint(build(name, on_the_host=False), *inputs)
    scheduler = build(name, on_the_host=True)
    inputs = [tensor.cuda() for tensor in inputs]
    with waits_forbidden(inputs[0].device):
        images = [inpaint(scheduler, *inputs) for _ in range(3)]
    assert models.relative_error(images[0].cpu(), expected) < 1e-3
    assert torch.equal(images[0], images[2])
