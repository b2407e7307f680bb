"""A worker in this process: on the GPU where there is one, and with models that have more parts."""

import asyncio
import contextlib
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
from PIL import Image
from safetensors.torch import save_file

import onediff_sd as od
from onediff_sd.generation import start_images
from onediff_sd.serve.body import Body
from onediff_sd.serve.config import Config
from onediff_sd.serve.errors import ApiError
from onediff_sd.serve.warmup import warmup_requests
from onediff_sd.serve.worker import DECODING_THREADS, Worker
from tests import models
from tests.generation.test_engine import save_image_encoder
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


def test_an_ip_adapters_image_waits_at_the_encoders_size_and_gives_the_same_image(tmp_path, device):
    pipe = models.sd_pipeline(sample_size=8)
    adapter = models.ip_adapter(pipe.unet)
    save_file(
        {f"{part}.{name}": x for part in adapter for name, x in adapter[part].items()}, tmp_path / "ip.safetensors"
    )
    save_image_encoder(tmp_path / "image_encoder")
    engine = engine_of(pipe, tmp_path, device, ip_adapter=tmp_path / "ip.safetensors")
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (301, 500, 3), np.uint8))
    fields = {"prompt": "a", "steps": 1}
    (expected,) = engine.generate(**fields, ip_adapter_image=photo)

    with mock.patch.object(engine, "generate_batch", wraps=engine.generate_batch) as generate_batch:
        assert distance(generate(engine, fields | {"ip_adapter_image": file_of(photo)}), expected) == 0
    (queued,) = generate_batch.call_args.args[0]
    assert queued.ip_adapter_image.height == engine.pipe.image_encoder.config.image_size < photo.height
    with pytest.raises(ApiError, match="16 times as long"):
        generate(engine, fields | {"ip_adapter_image": file_of(Image.new("1", (100_000, 1)))})


def test_a_request_without_uploads_does_not_wait_for_those_of_others(tmp_path):
    engine = engine_of(models.sd_pipeline(sample_size=8), tmp_path)
    fields = {"prompt": "a", "steps": 1}
    edit = Body(fields | {"image": file_of(Image.new("RGB", (64, 64)))})
    may_decode = threading.Event()

    def slow_upright(image):
        may_decode.wait()
        return image

    async def generate_beside_edits(worker):
        edits = [asyncio.create_task(worker.generate(edit)) for _ in range(DECODING_THREADS)]
        await asyncio.sleep(0)
        try:
            await asyncio.wait_for(worker.generate(Body(fields)), 30)
        finally:
            may_decode.set()
            await asyncio.gather(*edits)

    worker = Worker(engine, Config("model", batch_size=1, defaults={"steps": 1}), pytest.fail)
    with contextlib.closing(worker), mock.patch.object(start_images, "upright", slow_upright):
        asyncio.run(generate_beside_edits(worker))


@pytest.mark.parametrize("kind", [RuntimeError, torch.AcceleratorError])
def test_a_failed_warm_up_tells_its_cause(tmp_path, kind):
    engine = engine_of(models.sd_pipeline(sample_size=8), tmp_path)
    engine.generate_batch = mock.Mock(side_effect=kind("CUBLAS_STATUS_ALLOC_FAILED"))
    with pytest.raises(od.OneDiffError, match=f"warm-up failed. {kind.__name__} at .*: CUBLAS_STATUS_ALLOC_FAILED"):
        Worker(engine, Config("model"), lambda: None)


def test_the_batch_size_is_lowered_to_what_the_warm_up_had_memory_for(tmp_path):
    engine = engine_of(models.sd_pipeline(sample_size=8), tmp_path)
    sizes = []

    def generate_batch(requests, on_step):
        sizes.append(len(requests))
        if len(requests) > 2:
            raise od.OneDiffError("The GPU ran out of memory.")
        return [[Image.new("RGB", (64, 64))] for _ in requests]

    engine.generate_batch = generate_batch
    with contextlib.closing(Worker(engine, Config("model", batch_size=4), pytest.fail)) as worker:
        sizes.clear()
        asyncio.run(worker.generate(Body({"prompt": "a", "num_images": 5})))
    assert sizes == [2, 2, 1]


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
