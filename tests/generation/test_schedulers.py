import pytest
import torch

from onediff_sd.generation.model_options import ModelOptions
from onediff_sd.generation.schedulers import set_scheduler, without_waits
from tests import models


@pytest.mark.parametrize("name", ["ddim", "lcm", "pndm"])
def test_timesteps_on_the_cpu_give_the_same_image(device, name):
    def image():
        return pipe("a star", num_inference_steps=4, generator=torch.manual_seed(0), output_type="pt").images

    pipe = models.sd_pipeline().to(device)
    set_scheduler(pipe, name)
    expected, pipe.scheduler = image(), without_waits(pipe.scheduler)
    torch.testing.assert_close(image(), expected, rtol=0, atol=1e-3 if device.type == "cuda" else 0)
    pipe.scheduler.set_timesteps(4, device="meta")
    assert pipe.scheduler.timesteps.device.type == "cpu"


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ddim", "dpm++", "euler", "euler_a", "lcm", "pndm"])
def test_nothing_between_two_steps_waits_for_the_gpu(name):
    def forbid_waits(pipe, index, timestep, tensors):
        torch.cuda.set_sync_debug_mode("error" if index in (1, 2) else "default")
        return tensors

    options = ModelOptions("demo", scheduler=name)
    pipe, _ = options.load()
    options.compile_parts(pipe)
    try:
        assert pipe("a star", num_inference_steps=5, callback_on_step_end=forbid_waits).images
    finally:
        torch.cuda.set_sync_debug_mode("default")
