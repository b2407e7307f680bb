"""Text-to-image with Flux, SD3 and Qwen-Image, against their own pipelines."""

import functools

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import onediff_sd as od
from onediff_sd import cli
from onediff_sd.generation import jobs
from onediff_sd.pipeline.placement import default_dtype
from tests import models
from tests.transformer_pipelines import flux, qwen_image_edit

PROMPT = "a red star on snow"
SIZE = {"width": 32, "height": 48}


def sd3():
    sdxl = models.sdxl_pipeline()
    t5 = transformers.T5Config(vocab_size=len(sdxl.tokenizer), d_model=64, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    widths = {"joint_attention_dim": 64, "caption_projection_dim": 16, "pooled_projection_dim": 64}
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=16, num_layers=2, attention_head_dim=8, num_attention_heads=2, **widths
    )
    return diffusers.StableDiffusion3Pipeline(
        transformer.eval(),
        diffusers.FlowMatchEulerDiscreteScheduler(),
        flux().vae,
        *[sdxl.text_encoder_2, sdxl.tokenizer] * 2,
        transformers.T5EncoderModel(t5).eval(),
        sdxl.tokenizer,
    )


def qwen_image():
    edit = qwen_image_edit()
    tokenizer = models.sd_pipeline().tokenizer
    edit.text_encoder.resize_token_embeddings(len(tokenizer))
    edit.text_encoder.config.image_token_id = len(tokenizer)
    return diffusers.QwenImagePipeline(edit.scheduler, edit.vae, edit.text_encoder, tokenizer, edit.transformer)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @functools.cache
    def saved(make):
        folder = tmp_path_factory.mktemp(make.__name__)
        make().save_pretrained(folder)
        return folder

    return saved


@pytest.mark.parametrize(
    ("make", "fields", "arguments"),
    [
        (flux, {"guidance_scale": 2}, {"guidance_scale": 2}),
        (sd3, {"negative_prompt": "blue"}, {"negative_prompt": "blue"}),
        (qwen_image, {"guidance_scale": 3}, {"true_cfg_scale": 3, "negative_prompt": ""}),
    ],
)
@pytest.mark.parametrize("options", [{"compile": False}, {"offload": True}], ids=["plain", "compiled and offloaded"])
def test_it_equals_the_models_own_pipeline(folders, device, make, fields, arguments, options):
    pipe = diffusers.DiffusionPipeline.from_pretrained(folders(make)).to(device)
    generator = torch.Generator(device).manual_seed(2)
    expected = pipe(PROMPT, num_inference_steps=2, generator=generator, **SIZE, **arguments).images[0]
    engine = od.Engine(folders(make), bits=16, device=device.type, dtype="float32", **options)
    images = engine.generate(PROMPT, steps=2, seed=1, num_images=2, **SIZE, **fields)
    assert abs(np.asarray(images[1], int) - expected).mean() < 0.5
    assert abs(np.asarray(images[0], int) - expected).mean() > 2


@pytest.mark.parametrize(
    ("make", "fields", "message"),
    [
        (flux, {"negative_prompt": "blue"}, "takes no negative prompt"),
        (flux, {"clip_skip": 1}, "no clip_skip"),
        (flux, {"image": Image.new("RGB", (32, 32))}, "Img2Img is for SD"),
        (qwen_image, {"width": 24}, "multiples of 16"),
    ],
)
def test_what_a_transformer_does_not_take_is_refused(folders, make, fields, message):
    with pytest.raises(od.OneDiffError, match=message):
        od.Engine(folders(make), bits=16, device="cpu", compile=False).generate(PROMPT, **fields)


@pytest.mark.parametrize("make", [flux, sd3, qwen_image])
def test_after_quantize_it_runs_at_8_bits_in_its_default_dtype(folders, device, make, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text(PROMPT)
    calibration = tmp_path / "calibration.txt"
    flags = {"model": folders(make), "device": device.type, "calibration": calibration, "steps": 1, "min_psnr": 0}
    flags |= SIZE | {"prompts": prompts, "check_prompts": prompts}
    assert cli.main(["quantize", *(f"--{name}={value}" for name, value in flags.items())]) == 0

    engine = od.Engine(folders(make), device=device.type, calibration=calibration, compile=device.type == "cuda")
    floats = od.Engine(folders(make), device=device.type, bits=16, compile=False)
    (image,), (expected,) = (each.generate(PROMPT, steps=2, **SIZE) for each in (engine, floats))
    assert 0 < abs(np.asarray(image, int) - expected).mean() < 3
    assert engine.dtype == (torch.bfloat16 if device.type == "cuda" else torch.float32)
    assert default_dtype(str(folders(make)), torch.device("cuda")) == torch.bfloat16


def test_another_kind_of_transformer_is_refused_by_name():
    parts = flux()
    sizes = {"num_attention_heads": 1, "attention_head_dim": 8, "cross_attention_dim": 8, "num_layers": 1}
    transformer = diffusers.PixArtTransformer2DModel(**sizes, sample_size=8, caption_channels=48)
    pipe = diffusers.PixArtSigmaPipeline(parts.tokenizer, parts.text_encoder_2, parts.vae, transformer, parts.scheduler)
    with pytest.raises(od.OneDiffError, match="is a PixArtSigmaPipeline"):
        jobs.check_model(pipe)
