"""Settings that change after compiling take effect, and a scale is an input."""

import diffusers
import numpy as np
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0

from tests import models
from tests.scenarios.twins import Twins, captures_of, generate, noise, step

SCALES = list(np.linspace(0.1, 1.5, 50, dtype=np.float32))


@pytest.fixture
def twins(device):
    return Twins(device, 16).compile()


def test_controlnet_scale(twins):
    twins.become(diffusers.StableDiffusionControlNetPipeline, controlnet=models.controlnet())
    twins.check(captures=2)
    for _ in twins.at_16_then_8_bits():
        twins.check()
        twins.follow(controlnet_conditioning_scale=0.4)
        twins.follow(controlnet_conditioning_scale=1.3, control_guidance_end=0.5)
    before = captures_of(twins.tested)
    for scale in SCALES:
        generate(twins.tested, controlnet_conditioning_scale=float(scale), num_inference_steps=1, output_type="latent")
    assert captures_of(twins.tested) == before


def test_the_scales_of_several_controlnets(twins):
    nets = diffusers.MultiControlNetModel([models.controlnet(0), models.controlnet(1)])
    twins.become(diffusers.StableDiffusionControlNetPipeline, controlnet=nets)
    images = [noise(1, 3, 64, 64, seed=seed) for seed in (0, 1)]
    twins.check(image=images, captures=3)
    for _ in twins.at_16_then_8_bits():
        twins.check(image=images, controlnet_conditioning_scale=[1.0, 0.0])
        twins.follow(image=images, controlnet_conditioning_scale=[0.2, 1.0])
        twins.check(image=images, height=72, width=40)


def test_ip_adapter_scale(twins):
    def scale(value):
        return lambda pipe: pipe.set_ip_adapter_scale(value)

    def off_in_mid_image(pipe, index, timestep, tensors):
        pipe.set_ip_adapter_scale(0.0 if index < 5 else 2.0)  # the last step puts it back for the next image
        return tensors

    image = {"ip_adapter_image_embeds": [noise(2, 1, 32).to(twins.device, twins.dtype)]}
    twins.change(lambda pipe: pipe.load_ip_adapter(models.ip_adapter(pipe.unet), "", "", image_encoder_folder=None))
    for _ in twins.at_16_then_8_bits():
        twins.check(captures=1, **image)
        twins.follow(scale(0.3), captures=1, **image)
        twins.follow(scale(2.0), **image)
        twins.check(num_inference_steps=6, fresh=False, **image)
        twins.follow(num_inference_steps=6, callback_on_step_end=off_in_mid_image, captures=1, **image)

    def sweep(pipe, index, timestep, tensors):
        pipe.set_ip_adapter_scale(SCALES[index])
        return tensors

    before = captures_of(twins.tested)
    generate(twins.tested, num_inference_steps=len(SCALES), callback_on_step_end=sweep, **image)
    assert captures_of(twins.tested) == before
    twins.follow(lambda pipe: pipe.unload_ip_adapter(), captures=1)


def test_freeu(twins):
    for _ in twins.at_16_then_8_bits():
        without = twins.check()
        twins.follow(lambda pipe: pipe.enable_freeu(s1=0.9, s2=0.2, b1=1.2, b2=1.4), captures=1)
        twins.follow(lambda pipe: pipe.enable_freeu(s1=0.5, s2=0.9, b1=1.1, b2=0.8), captures=1)
        twins.follow(lambda pipe: pipe.enable_freeu(s1=0.7, s2=0.3, b1=0.9, b2=1.3))
        assert torch.equal(twins.follow(lambda pipe: pipe.disable_freeu(), captures=1), without)
    assert captures_of(twins.tested)[0] == "up_blocks.0.s1 changed from absent to 0.9"


class Doubling(AttnProcessor):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return 2 * super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask)


def test_attention_processor(twins):
    for _ in twins.at_16_then_8_bits():
        usual = twins.check(step)
        twins.follow(lambda pipe: pipe.unet.set_attn_processor(Doubling()), run=step, captures=1)
        back = twins.follow(lambda pipe: pipe.unet.set_attn_processor(AttnProcessor2_0()), run=step, captures=1)
        assert torch.equal(back, usual)


def test_clip_skip(device, bits):
    twins = Twins(device, bits, models.sdxl_pipeline).compile()
    twins.check()
    twins.follow(clip_skip=1)
