"""Each job against diffusers' own pipeline for it, and many jobs on one Engine."""

import functools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import onediff_sd as od
from onediff_sd.generation import sampling
from tests import models

PROMPT = "a red star on snow"
FAMILIES = {"StableDiffusion": models.sd_pipeline, "StableDiffusionXL": models.sdxl_pipeline}
QUICK = {"steps": 2, "seed": 3, "timestep_spacing": "leading"}


def noise(seed, size=(48, 32)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


PHOTO = noise(0)
EDGES = [noise(1), noise(2)]
MASK = Image.new("L", PHOTO.size)
MASK.paste(255, (8, 8, 32, 24))


def controlnet(unet, seed):
    torch.manual_seed(seed)
    net = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(16,) * 4).eval()
    for layer in net.modules():
        if isinstance(layer, torch.nn.Conv2d) and not layer.weight.any():
            layer.reset_parameters()
    return net


def save_image_encoder(folder, projection_dim=32):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPVisionConfig(**sizes, image_size=16, patch_size=8, projection_dim=projection_dim)
    transformers.CLIPVisionModelWithProjection(config).save_pretrained(folder)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A family's folder, with a model, two ControlNets, two LoRAs and an IP-Adapter."""

    @functools.cache
    def of_family(family="StableDiffusion"):
        folder = tmp_path_factory.mktemp(family)
        pipe = FAMILIES[family](sample_size=4)
        pipe.save_pretrained(folder / "model")
        for seed in (0, 1):
            controlnet(pipe.unet, seed).save_pretrained(folder / f"net{seed}")
            save_file(models.lora(pipe.unet, ("to_v",), size=3, seed=seed), folder / f"lora{seed}.safetensors")
        adapter = models.ip_adapter(pipe.unet)
        weights = {f"{part}.{name}": tensor for part in adapter for name, tensor in adapter[part].items()}
        save_file(weights, folder / "ip.safetensors")
        save_image_encoder(folder / "image_encoder")
        return folder

    return of_family


@pytest.fixture(scope="module")
def engines(files):
    @functools.cache
    def engine(family="StableDiffusion", nets=2, device="cpu", compile=False, **options):
        folder = files(family)
        adapters = {"controlnet": [folder / f"net{i}" for i in range(nets)], "ip_adapter": folder / "ip.safetensors"}
        return od.Engine(folder / "model", bits=16, device=device, compile=compile, **adapters, **options)

    return engine


def from_diffusers(pipe, **arguments):
    pipe.set_progress_bar_config(disable=True)
    generator = torch.Generator(pipe.device).manual_seed(QUICK["seed"])
    return pipe(PROMPT, num_inference_steps=QUICK["steps"], generator=generator, **arguments).images[0]


def difference(first, second):
    assert first.size == second.size
    return abs(np.asarray(first, int) - np.asarray(second, int))


SIZE = {"width": 48, "height": 32}
START = {"image": PHOTO, "strength": 0.5}
# The pipeline's kind, the number of ControlNets, our fields, and diffusers' arguments.
JOBS = {
    "text": ("", 0, {"negative_prompt": "blue"}, {"negative_prompt": "blue"}),
    "img2img": ("Img2Img", 0, START, START),
    "odd size": ("Img2Img", 0, START | {"image": noise(0, (53, 39))}, START | {"image": noise(0, (53, 39))}),
    "inpainting": ("Inpaint", 0, {"image": PHOTO, "mask": MASK}, {"image": PHOTO, "mask_image": MASK, **SIZE}),
    "one ControlNet": ("ControlNet", 1, {"control_image": EDGES[0]}, {"image": EDGES[0]}),
    "two ControlNets": (
        "ControlNet",
        2,
        {"control_image": EDGES, "control_scale": [0.5, 2]},
        {"image": EDGES, "controlnet_conditioning_scale": [0.5, 2.0]},
    ),
    "ControlNet img2img": ("ControlNetImg2Img", 2, START | {"control_image": EDGES}, START | {"control_image": EDGES}),
    "ControlNet inpainting": (
        "ControlNetInpaint",
        1,
        {"image": PHOTO, "mask": MASK, "control_image": EDGES[0]},
        {"image": PHOTO, "mask_image": MASK, "control_image": EDGES[0]},
    ),
    "IP-Adapter": ("", 0, {"ip_adapter_image": PHOTO, "ip_adapter_scale": 0.7}, {"ip_adapter_image": PHOTO}),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("job", JOBS)
def test_a_job_equals_diffusers_own_pipeline_for_it(files, engines, family, job):
    """The Engine also holds ControlNets and an IP-Adapter that the job does not use."""
    kind, count, fields, arguments = JOBS[job]
    folder = files(family)
    nets = [diffusers.ControlNetModel.from_pretrained(folder / f"net{index}") for index in range(count)]
    parts = {"controlnet": nets if count > 1 else nets[0]} if nets else {}
    pipe = getattr(diffusers, f"{family}{kind}Pipeline").from_pretrained(folder / "model", **parts)
    if "ip_adapter_image" in fields:
        pipe.load_ip_adapter(str(folder), subfolder="", weight_name="ip.safetensors")
        pipe.set_ip_adapter_scale(0.7)
    (image,) = engines(family, count or 2).generate(PROMPT, **QUICK, **fields)
    assert difference(image, from_diffusers(pipe, **arguments)).max() <= 1


def test_clip_skip_is_diffusers(files, engines):
    pipe = diffusers.StableDiffusionXLPipeline.from_pretrained(files("StableDiffusionXL") / "model")
    (image,) = engines("StableDiffusionXL", 2).generate(PROMPT, clip_skip=1, **QUICK)
    assert (
        difference(image, from_diffusers(pipe, clip_skip=1)).max() <= 1 < difference(image, from_diffusers(pipe)).max()
    )


@pytest.mark.parametrize(
    ("make", "fields", "arguments", "needs"),
    [
        (models.inpainting_pipeline, *JOBS["inpainting"][2:], "an image and a mask"),
        (models.refiner_pipeline, START, START, "an image to start from"),
    ],
)
def test_a_model_that_starts_from_an_image(tmp_path, make, fields, arguments, needs):
    pipe = make()
    pipe.save_pretrained(tmp_path)
    engine = od.Engine(tmp_path, bits=16, device="cpu", compile=False)
    assert difference(engine.generate(PROMPT, **QUICK, **fields)[0], from_diffusers(pipe, **arguments)).max() <= 1
    with pytest.raises(od.OneDiffError, match=needs):
        engine.generate(PROMPT)


def varied_requests(folder):
    first, second = (folder / f"lora{seed}.safetensors" for seed in (0, 1))
    return [
        od.Request(PROMPT, steps=2, seed=seed, **fields)
        for seed, fields in enumerate(
            [
                {},
                {"loras": [(first, 1)], "scheduler": "euler_a"},
                {"loras": [(second, 1)], "width": 48},
                {"loras": [(first, 0.5), (second, 0.5)], **START},
                {"image": PHOTO, "mask": MASK, "scheduler": "dpm++"},
                {"loras": [(second, 1)], "control_image": EDGES},
                {"ip_adapter_image": PHOTO, "guidance_scale": 0},
                {"loras": [(first, 1)], "height": 16, "num_images": 2},
            ]
        )
    ]


def test_eight_threads_each_get_the_image_that_they_would_get_alone(files, engines, device):
    engine = engines(device=device.type, compile=True)
    requests = varied_requests(files())
    alone = [engine.generate(request) for request in reversed(requests)][::-1]
    start = threading.Barrier(len(requests))

    def generate(request):
        start.wait()
        return engine.generate(request)

    with ThreadPoolExecutor(len(requests)) as threads:
        together = list(threads.map(generate, requests))
    for request, images, expected in zip(requests, together, alone):
        assert np.array_equal(images, expected)
        assert difference(images[0], engines(device=device.type).generate(request)[0]).mean() < 2


def test_offloading_changes_no_image_and_leaves_nothing_on_the_gpu(files, engines, device):
    offloaded = engines(device=device.type, compile=device.type == "cuda", offload=True)
    for request in varied_requests(files())[3:7]:
        expected = engines(device=device.type).generate(request)[0]
        assert difference(offloaded.generate(request)[0], expected).mean() < (2 if device.type == "cuda" else 0.01)
        parts = (offloaded.pipe.unet, offloaded.pipe.vae, offloaded.pipe.text_encoder, offloaded.pipe.controlnet)
        assert {weight.device.type for part in parts for weight in part.parameters()} == {"cpu"}


def test_offloaded_at_8_bits_the_first_request_with_a_lora_is_like_any_other(device, tmp_path):
    engine = od.Engine("demo", device=device.type, compile=device.type == "cuda", offload=True)
    assert engine.pipe._execution_device.type == device.type
    assert hasattr(engine.pipe.unet, "_hf_hook")
    save_file(models.lora(od.load_pipeline("demo", bits=16).unet, ("to_v",)), tmp_path / "a.safetensors")
    request = od.Request(PROMPT, steps=1, width=32, height=32)
    adapted = {"loras": tmp_path / "a.safetensors"}
    first, bare, again = (engine.generate(request, **fields) for fields in (adapted, {}, adapted))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, bare)


def test_another_vae_and_an_embedding_are_used_as_diffusers_uses_them(files, tmp_path):
    folder = files() / "model"
    pipe = diffusers.StableDiffusionPipeline.from_pretrained(folder)
    pipe.vae = diffusers.AutoencoderKL.from_config(pipe.vae.config).eval()
    pipe.vae.save_pretrained(tmp_path / "vae")
    save_file({"<ink>": torch.randn(2, 32)}, tmp_path / "ink.safetensors")
    pipe.load_textual_inversion(str(tmp_path), weight_name="ink.safetensors")
    options = {"vae": tmp_path / "vae", "embeddings": tmp_path / "ink.safetensors"}
    engine = od.Engine(folder, bits=16, device="cpu", compile=False, **options)
    (image,) = engine.generate(PROMPT, negative_prompt="<ink>", **QUICK)
    assert difference(image, from_diffusers(pipe, negative_prompt="<ink>")).max() <= 1


def test_an_ip_adapter_that_reads_each_patch(files, tmp_path):
    pipe = diffusers.StableDiffusionPipeline.from_pretrained(files() / "model")
    without = from_diffusers(pipe)
    layers = torch.nn.Sequential(
        torch.nn.Linear(16, 16), torch.nn.GELU(), torch.nn.Linear(16, 32), torch.nn.LayerNorm(32)
    )
    projection = torch.nn.ModuleDict({"proj": layers}).state_dict()
    torch.save(models.ip_adapter(pipe.unet) | {"image_proj": projection}, tmp_path / "full.bin")
    save_image_encoder(tmp_path / "image_encoder")
    pipe.load_ip_adapter(str(tmp_path), subfolder="", weight_name="full.bin")
    engine = od.Engine(files() / "model", bits=16, device="cpu", compile=False, ip_adapter=tmp_path / "full.bin")
    (image,) = engine.generate(PROMPT, ip_adapter_image=PHOTO, **QUICK)
    assert difference(image, from_diffusers(pipe, ip_adapter_image=PHOTO)).max() <= 1
    assert difference(engine.generate(PROMPT, **QUICK)[0], without).max() <= 1 < difference(image, without).max()


def test_vae_tiling_equals_diffusers_tiling(files):
    folder = files() / "model"
    pipe = diffusers.StableDiffusionPipeline.from_pretrained(folder)
    whole = from_diffusers(pipe, width=160, height=32)
    pipe.vae.enable_tiling()
    (image,) = od.Engine(folder, bits=16, device="cpu", compile=False, vae_tiling=True).generate(
        PROMPT, **QUICK, width=160
    )
    assert difference(image, from_diffusers(pipe, width=160, height=32)).max() <= 1 < difference(image, whole).max()


@pytest.mark.parametrize("job", [{}, {"mask": MASK, "control_image": EDGES, "ip_adapter_image": PHOTO}])
def test_requests_that_fit_run_as_one_batch_and_each_gets_its_own_image(engines, monkeypatch, job):
    engine = engines()
    shared = {"steps": 2, "scheduler": "euler_a", **job}
    requests = [
        od.Request(PROMPT, seed=1, num_images=2, image=PHOTO, **shared),
        od.Request(PROMPT * 30, seed=5, image=PHOTO, **shared),
        od.Request("a ring", "blue", seed=9, image=noise(7), **shared),
    ]
    batches = []
    generate = sampling.generate
    monkeypatch.setattr(
        sampling,
        "generate",
        lambda pipe, seeds, *rest, **more: batches.append(seeds) or generate(pipe, seeds, *rest, **more),
    )
    results = engine.generate_batch(requests)

    assert batches == [[1, 2, 9], [5]]
    for request, images in zip(requests, results):
        for single, image in zip(request.one_for_each_image(), images, strict=True):
            assert difference(image, engine.generate(single)[0]).max() <= 1
            assert json.loads(image.info["settings"])["seed"] == single.seed


def test_a_callback_sees_each_step_and_can_cancel(engines):
    engine = engines()
    seen = []
    before = engine.generate(PROMPT, image=PHOTO, steps=4, strength=0.5, on_step=lambda *step: seen.append(step))
    assert seen == [(1, 2), (2, 2)]

    def cancel(done, total):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        engine.generate(PROMPT, ip_adapter_image=PHOTO, scheduler="unipc", on_step=cancel)
    assert np.array_equal(engine.generate(PROMPT, image=PHOTO, steps=4, strength=0.5), before)


def test_a_failure_while_sdxl_has_its_vae_widened_leaves_it_narrow(files, monkeypatch):
    engine = od.Engine(files("StableDiffusionXL") / "model", bits=16, device="cpu", dtype="float16", compile=False)

    def fail(*_, **__):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(od.OneDiffError, match="GPU ran out of memory"):
        patch.setattr(engine.pipe.vae.decoder, "forward", fail)
        engine.generate(PROMPT, steps=1)
    assert engine.pipe.vae.dtype == torch.float16


@pytest.mark.parametrize(
    ("image_size", "fields", "size"),
    [
        ((53, 39), {}, (48, 32)),
        ((3, 3), {}, (8, 8)),
        ((4000, 1000), {}, (128, 32)),  # four times the model's 32x32
        ((400, 100), {"width": 256}, (256, 64)),
        ((400, 100), {"height": 16}, (64, 16)),
        ((400, 100), {"width": 16, "height": 16}, (16, 16)),
    ],
)
def test_the_size_follows_the_image(engines, image_size, fields, size):
    request = engines().resolve(od.Request(PROMPT, image=Image.new("L", image_size), **fields))
    assert (request.width, request.height) == size


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"image": PHOTO, "strength": 0.2, "steps": 4}, "none of 4 steps would run"),
        ({"image": PHOTO, "mask": MASK.transpose(Image.Transpose.ROTATE_90)}, "another shape"),
        ({"control_image": EDGES[0]}, "one control_image for each --controlnet"),
    ],
)
def test_a_request_that_the_model_cannot_do_is_refused(engines, fields, message):
    with pytest.raises(od.OneDiffError, match=message):
        engines().generate(PROMPT, **fields)


def test_adapters_of_another_model_are_refused(files, tmp_path):
    save_image_encoder(tmp_path, projection_dim=24)
    sd = files()
    sdxl = files("StableDiffusionXL")
    for options, message in [
        ({"controlnet": sdxl / "net0"}, "does not fit the model"),
        ({"ip_adapter": sdxl / "ip.safetensors"}, "as an IP-Adapter for this model"),
        ({"ip_adapter": sd / "ip.safetensors", "image_encoder": tmp_path}, "another image encoder"),
        ({"ip_adapter": sd / "nowhere.safetensors"}, "There is no"),
    ]:
        with pytest.raises(od.OneDiffError, match=message):
            od.Engine(sd / "model", bits=16, device="cpu", compile=False, **options)


def test_an_engine_saves_its_graphs_and_the_next_loads_them(files, tmp_path):
    options = {"bits": 16, "device": "cpu", "compile": False, "compile_text_encoder": True, "graph_dir": str(tmp_path)}
    od.Engine(files() / "model", save_graph=True, **options).generate(PROMPT, steps=1)
    engine = od.Engine(files() / "model", load_graph=True, **options)
    engine.generate(PROMPT, steps=1)
    assert engine.pipe.text_encoder.graph_stats().captures == []


def test_a_cache_interval_holds_for_its_request_alone(files, engines):
    engine = engines(nets=0, compile=True)
    plain = od.Request(PROMPT, steps=12, seed=3)
    requests = [od.Request(PROMPT, steps=12, seed=3, cache_interval=interval) for interval in (2, 1)]
    (cached,), (uncached,) = engine.generate_batch(requests)
    assert requests[1] == plain
    assert json.loads(cached.info["settings"])["cache_interval"] == 2
    assert "cache_interval" not in json.loads(uncached.info["settings"])
    assert difference(cached, uncached).any()
    pipe = diffusers.DiffusionPipeline.from_pretrained(files() / "model")
    expected = pipe(PROMPT, num_inference_steps=12, generator=torch.Generator().manual_seed(3)).images[0]
    assert difference(uncached, expected).max() <= 1
    with pytest.raises(od.OneDiffError, match="not compiled"):
        engines().resolve(requests[0])
