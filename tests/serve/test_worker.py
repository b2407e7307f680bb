"""A worker in this process: on the GPU where there is one, and with models that have more parts."""

import asyncio
import contextlib

import pytest
import transformers
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
from PIL import Image

import onediff_sd as od
from onediff_sd.serve.body import Body
from onediff_sd.serve.config import Config
from onediff_sd.serve.errors import ApiError
from onediff_sd.serve.warmup import warmup_requests
from onediff_sd.serve.worker import Worker
from tests import models
from tests.serve.common import decoded, distance, file_of


def engine_of(pipe, folder, device="cpu", **options):
    pipe.save_pretrained(folder / "model")
    return od.Engine(folder / "model", bits=16, device=str(device), compile=False, **options)


def generate(engine, fields, **config):
    worker = Worker(engine, Config("model", batch_size=1, defaults={"steps": 2}, **config), pytest.fail)
    with contextlib.closing(worker):
        return decoded(asyncio.run(worker.generate(Body(fields))).images[0].b64_json)


def test_a_control_image_is_an_upload(tmp_path, device):
    models.controlnet().save_pretrained(tmp_path / "net")
    engine = engine_of(models.sd_pipeline(sample_size=8), tmp_path, device, controlnet=tmp_path / "net")
    edges = Image.radial_gradient("L")
    fields = {"prompt": "a", "steps": 5, "width": 64}
    image = generate(engine, fields | {"control_image": (file_of(edges),)})
    assert distance(image, engine.generate(**fields, control_image=edges)[0]) == 0


def test_an_inpainting_model_is_warmed_up_on_inpainting(tmp_path):
    requests = warmup_requests(engine_of(models.inpainting_pipeline(), tmp_path), Config("model", batch_size=3))
    assert [request.num_images for request in requests if request.mask] == [3, 2, 1]


@pytest.mark.parametrize("threshold", [2, -2])  # of a cosine: never passed, and always
def test_the_safety_checker_refuses_what_it_flags(tmp_path, device, threshold):
    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    checker = StableDiffusionSafetyChecker(transformers.CLIPConfig(vision_config=small, projection_dim=8))
    checker.concept_embeds_weights.fill_(threshold)
    pipe = models.sd_pipeline(sample_size=8)
    pipe.register_modules(safety_checker=checker, feature_extractor=transformers.CLIPImageProcessor())
    engine = engine_of(pipe, tmp_path, device)
    fields = {"prompt": "a", "steps": 1}
    unchecked = generate(engine, fields)
    if threshold > 1:
        assert distance(generate(engine, fields, safety_checker=True), unchecked) == 0
    else:
        with pytest.raises(ApiError, match="safety checker blocked"):
            generate(engine, fields, safety_checker=True)
