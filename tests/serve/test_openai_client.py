"""OpenAI's own client against `onediff-sd serve --model demo`, at 8 bits and compiled."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from diffusers import UNet2DConditionModel
from PIL import Image
from safetensors.torch import save_file

import onediff_sd as od
from onediff_sd.cli import main
from tests import models
from tests.serve.common import decoded, distance, file_of, started

openai = pytest.importorskip("openai")

PROMPT = "a red star on snow"
STEPS = 2


@pytest.fixture(autouse=True, scope="module")
def as_many_threads_as_the_server():
    """A CPU's sums round by how they are split."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    unet = UNet2DConditionModel.from_pretrained(models.DEMO / "unet")
    for seed, name in enumerate(["ink", "oil"]):
        save_file(models.lora(unet, ("attn2.to_v",), seed=seed), folder / f"{name}.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--model", "demo", "--steps", STEPS, "--batch_size", 2, "--lora_dir", folder, "--save_graph"]
    with started(folder, *flags, key="secret") as server:
        assert server.call("/health").status == 503
        assert server.generate().headers["Retry-After"]
        server.wait_until_ready()
        assert server.call("/health").status == 200
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="secret", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def engine(server, folder):
    return od.Engine("demo", graph_dir=folder / "graphs", load_graph=True)


def test_a_lone_request_gets_the_image_of_generate_bit_for_bit(client, folder):
    reply = client.images.generate(model="demo", prompt=PROMPT, extra_body={"seed": 7})
    flags = ["--prompt", PROMPT, "--seed", 7, "--steps", STEPS, "--warmup", 0, "--saved_image", folder / "a.png"]
    assert main(["generate", "--model", "demo", *map(str, flags)]) == 0
    image = decoded(reply.data[0].b64_json)
    assert distance(image, Image.open(folder / "a.png")) == 0
    assert (reply.data[0].seed, reply.size, reply.output_format) == (7, f"{image.width}x{image.height}", "png")
    assert PROMPT not in json.dumps(image.info)


def test_the_warm_up_leaves_nothing_to_capture(client, server):
    image = ("a.png", file_of(Image.new("RGB", (128, 128), "white")))
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda count: client.images.generate(prompt=PROMPT, n=count), [1, 2, 1]))
    client.images.edit(prompt=PROMPT, image=image)
    client.images.edit(prompt=PROMPT, image=image, mask=image)
    assert server.metric("onediff_batch_size_count") >= 6
    assert server.metric("onediff_captures_total") == 0
    client.images.generate(prompt=PROMPT, extra_body={"clip_skip": 1})
    assert server.metric("onediff_captures_total") == 1


def test_every_field_reaches_the_engine(client, engine, folder):
    fields = {"seed": 3, "guidance_scale": 4.5, "negative_prompt": "blue", "scheduler": "ddim"}
    extra = {**fields, "num_inference_steps": 3, "loras": [{"name": "ink", "scale": 0.8}, {"name": "oil"}]}
    reply = client.images.generate(prompt=PROMPT, n=2, size="96x64", quality="high", user="me", extra_body=extra)
    loras = [(folder / "ink.safetensors", 0.8), (folder / "oil.safetensors", 1)]
    expected = engine.generate(PROMPT, **fields, steps=3, loras=loras, num_images=2, width=96, height=64)
    assert [entry.seed for entry in reply.data] == [3, 4]
    assert [distance(decoded(entry.b64_json), image) for entry, image in zip(reply.data, expected)] == [0, 0]


def test_without_a_seed_each_image_is_new_and_can_be_repeated(client):
    first, second = (client.images.generate(prompt=PROMPT, size="64x64").data[0] for _ in range(2))
    again = client.images.generate(prompt=PROMPT, size="64x64", extra_body={"seed": first.seed}).data[0]
    assert second.b64_json != first.b64_json == again.b64_json


@pytest.mark.parametrize("kind", ["jpeg", "webp"])
def test_other_formats(client, kind):
    replies = [
        client.images.generate(prompt=PROMPT, size="64x64", extra_body={"seed": 1}, output_format=kind, **options)
        for options in ({}, {"output_compression": 20})
    ]
    best, small = (reply.data[0].b64_json for reply in replies)
    assert decoded(best).format == kind.upper()
    assert len(small) < len(best) / 2


def test_an_edit_is_img2img_on_the_upright_photo(client, engine, folder):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = folder / "photo.jpg"
    Image.radial_gradient("L").crop((0, 0, 100, 70)).save(photo, exif=exif)
    loras = [{"name": "ink", "scale": 0.5}, {"name": "oil", "scale": -0.5}]
    reply = client.images.edit(prompt=PROMPT, image=[photo], extra_body={"seed": 1, "strength": 0.6, "loras": loras})
    files = [(folder / f"{lora['name']}.safetensors", lora["scale"]) for lora in loras]
    (expected,) = engine.generate(PROMPT, steps=STEPS, image=photo, strength=0.6, loras=files)
    assert reply.size == "64x96"
    assert distance(decoded(reply.data[0].b64_json), expected) == 0


@pytest.mark.parametrize("colour", ["white", "black", "red", None])
def test_a_mask_is_transparent_where_to_repaint_or_else_white(client, engine, colour):
    start = Image.radial_gradient("L").resize((64, 64))
    hole = np.zeros((64, 64), np.uint8)
    hole[:32, 16:] = 255
    mask = Image.fromarray(hole)
    if colour:
        mask = Image.new("RGB", (64, 64), colour)
        mask.putalpha(Image.fromarray(255 - hole))
    files = {"image": ("a.png", file_of(start)), "mask": ("b.png", file_of(mask))}
    reply = client.images.edit(prompt=PROMPT, **files, extra_body={"seed": 1, "strength": 1})
    (expected,) = engine.generate(PROMPT, steps=STEPS, image=start, mask=Image.fromarray(hole), strength=1)
    assert distance(decoded(reply.data[0].b64_json), expected) == 0


def test_an_image_may_be_a_data_url_beside_a_mask_that_is_a_file(client):
    image = file_of(Image.radial_gradient("L").resize((64, 64)))
    url = f"data:image/png;base64,{base64.b64encode(image).decode()}"
    rest = {"prompt": PROMPT, "mask": ("a.png", image), "extra_body": {"seed": 1}}
    as_url = client.images.edit(images=[{"image_url": url}], **rest)
    assert as_url.data == client.images.edit(image=("a.png", image), **rest).data


def test_the_list_of_models_names_the_loras(client):
    (model,) = client.models.list()
    assert (model.id, model.loras) == ("demo", ["ink", "oil"])
    assert client.models.retrieve("demo") == model


def test_errors_come_as_the_clients_own(client, server):
    with pytest.raises(openai.BadRequestError, match="multiple of 8") as caught:
        client.images.generate(prompt=PROMPT, size="100x100")
    assert (caught.value.param, caught.value.type) == ("size", "invalid_request_error")
    with pytest.raises(openai.NotFoundError, match="only model is demo"):
        client.images.generate(prompt=PROMPT, model="dall-e-3")
    stranger = client.with_options(api_key="guess")
    with pytest.raises(openai.AuthenticationError):
        stranger.images.generate(prompt=PROMPT)
    with pytest.raises(openai.AuthenticationError):
        stranger.models.list()
    assert server.call("/metrics", headers={"Authorization": ""}).status == 401
    assert server.call("/health", headers={"Authorization": ""}).status == 200


def test_the_log_says_that_no_checker_runs_and_names_no_folder(server, folder):
    log = server.log.read_text()
    assert "No safety checker runs." in log
    assert "calibrate_info.txt" in log
    assert [text for text in (str(models.DEMO), str(folder), PROMPT, "secret") if text in log] == []
