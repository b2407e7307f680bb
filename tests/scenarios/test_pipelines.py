"""Other kinds of pipeline, through their own calls."""

import diffusers
import pytest
import torch

from tests import models
from tests.scenarios.twins import Twins, generate, noise

MODELS = [models.sd21_pipeline, models.lcm_pipeline, models.inpainting_pipeline, models.refiner_pipeline]


@pytest.mark.parametrize("build", MODELS)
def test_other_models(device, bits, build):
    Twins(device, bits, build).compile().check(num_inference_steps=4, num_images_per_prompt=2)


def test_bfloat16(device, bits):
    Twins(device, bits, dtype=torch.bfloat16).compile().check()


def test_from_pipe_shares_the_compiled_parts(twins):
    text_to_image = twins.tested
    image = generate(twins.tested)
    twins.become(diffusers.StableDiffusionImg2ImgPipeline)
    assert twins.tested.unet is text_to_image.unet
    twins.check(captures=1)  # of the VAE's encoder
    twins.check(image=noise(1, 3, 72, 40), num_inference_steps=4)
    twins.become(diffusers.StableDiffusionInpaintPipeline)
    twins.check()
    assert torch.equal(generate(text_to_image), image)


def test_other_schedulers(twins):
    """Their timesteps are integers or floats, and some take two calls a step."""
    config = twins.plain.scheduler.config
    for name in ("DDIM", "DPMSolverMultistep", "EulerAncestralDiscrete", "HeunDiscrete", "LCM"):
        for pipe in (twins.tested, twins.plain):
            pipe.scheduler = getattr(diffusers, f"{name}Scheduler").from_config(config)
        twins.check(fresh=name == "DDIM")


def test_a_t2i_adapter(twins):
    adapter = diffusers.T2IAdapter(channels=[16], num_res_blocks=1, downscale_factor=16)
    twins.become(diffusers.StableDiffusionAdapterPipeline, adapter=adapter)
    twins.check(captures=1, output_type="latent")
    twins.follow(adapter_conditioning_scale=3.0, output_type="latent")


def test_compiling_again_keeps_the_options(device):
    twins = Twins(device, 16).compile(max_cached_graph_size=2)
    twins.become(diffusers.StableDiffusionImg2ImgPipeline)
    assert twins.tested.unet._compiled.compiler.options.max_cached_graph_size == 2
