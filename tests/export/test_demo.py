"""The command with its defaults, on the demo model."""

import re
from pathlib import Path

import diffusers
import numpy as np
import onnx_ir as ir
import pytest
import torch
import transformers
from skimage.metrics import peak_signal_noise_ratio

import onediff_sd as od
from onediff_sd.export.folder import write_part
from onediff_sd.export.parts import parts_of
from tests.cli.common import python
from tests.export.common import assert_suits_tensorrt, graph, nodes, session
from tests.models import DEMO, relative_error

PARTS = ("text_encoder", "unet", "vae_decoder")
SIZES = [(1, 16, 16), (3, 13, 22)]


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "a folder" / "demo"
    return folder, python("-m", "onediff_sd", "export", "--model", "demo", "--output", folder).stderr


@pytest.fixture
def exported(command):
    return command[0]


@pytest.fixture(scope="module")
def pipe():
    return od.load_pipeline("demo", device="cpu", ignores=["vae"])  # the exported decoder is float


def generate(folder, prompt, latents, steps=20, guidance=7.5):
    """From the exported files alone."""
    text_encoder, unet, vae_decoder = (session(folder / name) for name in PARTS)
    tokenizer = transformers.CLIPTokenizer.from_pretrained(folder / "tokenizer")
    scheduler = diffusers.EulerDiscreteScheduler.from_pretrained(folder / "scheduler")
    ids = tokenizer(["", prompt], padding="max_length", return_tensors="pt").input_ids
    text = text_encoder(input_ids=ids)["last_hidden_state"]
    scheduler.set_timesteps(steps)
    latents = latents * scheduler.init_noise_sigma
    for step in scheduler.timesteps:
        sample = scheduler.scale_model_input(latents, step).repeat(2, 1, 1, 1)
        plain, prompted = unet(sample=sample, timestep=step, encoder_hidden_states=text)["out_sample"].float().chunk(2)
        latents = scheduler.step(plain + guidance * (prompted - plain), step, latents).prev_sample
    scaling = diffusers.AutoencoderKL.load_config(folder / "vae_decoder")["scaling_factor"]
    image = vae_decoder(latent_sample=latents / scaling)["sample"][0].float()
    return (image / 2 + 0.5).clamp(0, 1).permute(1, 2, 0).numpy()


def test_the_files_alone_generate_the_image(exported, pipe):
    latents = torch.randn(1, 4, 16, 16)
    image = generate(exported, "a red star on snow", latents)
    expected = pipe("a red star on snow", latents=latents, num_inference_steps=20, output_type="np").images[0]
    assert peak_signal_noise_ratio(expected, image, data_range=1) > 30
    red, green, blue = np.moveaxis(image, 2, 0)
    assert 0.02 < ((red > 0.6) & (green < 0.4) & (blue < 0.4)).mean() < 0.4
    assert (image.min(2) > 0.6).mean() > 0.3


@pytest.mark.parametrize(("batch", "height", "width"), SIZES)
@torch.no_grad()
def test_each_model_matches_ours(exported, pipe, batch, height, width):
    text_encoder, unet, vae_decoder = (session(exported / name) for name in PARTS)
    ids = pipe.tokenizer(["a blue ring on sand"] * batch, padding="max_length", return_tensors="pt").input_ids
    text = pipe.text_encoder(ids)
    actual = text_encoder(input_ids=ids)
    assert list(actual) == ["last_hidden_state", "pooler_output"]
    assert max(relative_error(actual[name], text[name]) for name in actual) < 0.01

    x = torch.randn(batch, 4, height, width)
    inputs = {"sample": x, "timestep": torch.tensor(946.4), "encoder_hidden_states": text.last_hidden_state}
    assert relative_error(unet(**inputs)["out_sample"], pipe.unet(**inputs).sample) < 0.03
    assert relative_error(vae_decoder(latent_sample=x)["sample"], pipe.vae.decode(x).sample) < 0.01


@torch.no_grad()
def test_the_unet_in_fp8_matches_ours(tmp_path):
    ours, halved = (
        od.load_pipeline("demo", format="fp8", device="cpu", dtype=dtype) for dtype in (torch.float32, torch.float16)
    )
    write_part("unet", parts_of(halved)["unet"], tmp_path)
    assert {node.outputs[0].dtype for node in nodes(tmp_path, "QuantizeLinear")} == {ir.DataType.FLOAT8E4M3FN}
    unet = session(tmp_path)
    for batch, height, width in SIZES:
        text, _ = ours.encode_prompt("a blue ring on sand", "cpu", batch, False)
        x = torch.randn(batch, 4, height, width)
        inputs = {"sample": x, "timestep": torch.tensor(946.4), "encoder_hidden_states": text}
        assert relative_error(unet(**inputs)["out_sample"], ours.unet(**inputs).sample) < 0.03


def test_every_calibrated_layer_is_int8_and_each_self_attention_has_one_pair(exported, pipe):
    layers = od.Calibration.load(DEMO / "calibrate_info.txt").layers
    weights = [
        node.inputs[0] for node in nodes(exported / "unet", "DequantizeLinear") if node.inputs[0].is_initializer()
    ]
    assert [weight.dtype for weight in weights] == [ir.DataType.INT8] * len(layers)
    blocks = sum(isinstance(module, diffusers.models.attention.BasicTransformerBlock) for module in pipe.unet.modules())
    readers = sorted(len(node.successors()[0].successors()) for node in nodes(exported / "unet", "QuantizeLinear"))
    assert readers == [1] * (len(layers) - 3 * blocks) + [3] * blocks


@pytest.mark.parametrize("part", PARTS)
def test_each_file_is_clean_and_counted(command, part):
    folder, printed = command
    assert_suits_tensorrt(folder / part)
    assert sorted(path.name for path in (folder / part).iterdir()) == ["config.json", "model.onnx"]
    before, after = map(int, re.search(rf"{part}/model.onnx: (\d+) nodes traced, (\d+) after", printed).groups())
    assert before > after == len(graph(folder / part))


def test_the_command_prints_only_its_progress(command):
    progress = ("Loading ", "Exporting the ", *(f"{part}/model.onnx: " for part in PARTS), "Saved ")
    assert [line for line in command[1].splitlines() if line.strip() and not line.startswith(progress)] == []


def test_no_file_names_a_path_of_this_machine(exported):
    places = [bytes(Path(package.__file__).parent) for package in (od, torch, diffusers)]
    files = filter(Path.is_file, exported.rglob("*"))
    assert [path for path in files if any(place in path.read_bytes() for place in places)] == []


def test_nothing_else_is_left(exported):
    assert list(exported.parent.iterdir()) == [exported]
    assert {path.name for path in exported.iterdir()} == {*PARTS, "model_index.json", "scheduler", "tokenizer"}
