import diffusers
import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image

import onediff_sd as od
from onediff_sd.quant.calibration.decoder_gate import gate_decoder
from onediff_sd.quant.layers import quantized_copy
from tests import models
from tests.quant.common import int8_layers


@pytest.fixture
def vae(device):
    return diffusers.AutoencoderKL.from_pretrained(str(models.DEMO / "vae"), dtype=torch.float32).to(device)


@torch.no_grad()
def latents(vae, *names):
    """As the decoder gets them."""
    pixels = np.stack([Image.fromarray(getattr(skimage.data, name)()).resize((32, 32)) for name in names])
    images = torch.tensor(pixels, device=vae.device).permute(0, 3, 1, 2) / 127.5 - 1
    return vae.post_quant_conv(vae.encode(images).latent_dist.mean).split(1)


@torch.no_grad()
def psnr(decoder, calibration, latent):
    expected, actual = (d(latent).clamp(-1, 1) / 2 for d in (decoder, quantized_copy(decoder, calibration)))
    return -10 * (actual - expected).square().mean().log10().item()


def test_layers_return_until_the_worst_check_image_holds(vae):
    fitted = latents(vae, "astronaut", "rocket")
    checks = latents(vae, "coffee", "chelsea")
    lenient = gate_decoder(vae, fitted, checks, min_psnr=0)
    assert lenient.returned == []
    target = lenient.worst_psnr + 5
    strict = gate_decoder(vae, fitted, checks, min_psnr=target)
    assert strict.returned
    assert 0.1 < strict.arithmetic_share < lenient.arithmetic_share
    measured = [psnr(vae.decoder, strict.calibration, latent) for latent in checks]
    assert min(measured) >= target
    assert [pair.psnr for pair in strict.pairs] == pytest.approx(measured, abs=0.1)
    assert not int8_layers(vae)


def test_an_unreachable_target_leaves_no_layer(vae):
    [fitted, check] = latents(vae, "rocket", "coffee")
    verdict = gate_decoder(vae, [fitted], [check], min_psnr=200)
    assert (verdict.calibration.layers, verdict.arithmetic_share) == ({}, 0)


@pytest.mark.filterwarnings("ignore:`upcast_vae`")
def test_sdxls_decoder_is_judged_upcast_as_it_runs(device):
    pipe = models.sdxl_pipeline().to(device, torch.float16)
    pipe.vae.decoder.conv_in.weight.data *= 3e5  # so that float16 overflows
    verdict = od.calibrate_and_check(pipe, prompt="a", check_prompts="b", num_inference_steps=1, height=32, width=32)
    part = verdict.parts["vae_decoder"]
    assert 45 <= part.worst_psnr < np.inf
    assert [pair.prompt for pair in part.pairs] == ["b"]
    assert set(int8_layers(od.quantize(pipe, verdict.calibration).vae.decoder)) == set(part.calibration.layers)
    assert pipe.vae.dtype == torch.float16
