"""What users stored with a released version still opens.

`files/` was written by commit cb89639 and is never regenerated: the demo's five-column calibration, a packed model of
format 1, a graph file of format 3 for that model's UNet, half of a batch, and one step of each UNet.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import onediff_sd as od
from onediff_sd import cli
from onediff_sd.batch import first_release
from onediff_sd.batch.in_process import InProcess
from tests.cli.common import pixels
from tests.models import relative_error

FILES = Path(__file__).parent / "files"
STEPS = load_file(FILES / "steps.safetensors")
BATCH = "batch --model demo --prompts prompts.txt --output batch --steps 4 --batch_size 2"


@torch.no_grad()
def step(unet, text="text"):
    return unet(STEPS["sample"], 500, STEPS[text]).sample


def test_a_calibration_file_is_as_close_to_float_as_it_was():
    floats = step(od.load_pipeline("demo", bits=16, device="cpu").unet, "demo_text")
    pipe = od.load_pipeline("demo", calibration=FILES / "calibrate_info.txt", device="cpu")
    assert 0 < relative_error(step(pipe.unet, "demo_text"), floats) < 1.1 * relative_error(STEPS["demo"], floats)


def test_a_packed_model_has_the_weights_it_had():
    pipe = od.load_pipeline(FILES / "packed", bits=16, device="cpu")
    torch.testing.assert_close(step(pipe.unet), STEPS["packed_at_16_bits"], rtol=1e-4, atol=1e-4)


def test_a_packed_model_is_as_close_to_float_as_it_was():
    pipe = od.load_pipeline(FILES / "packed", device="cpu")
    floats = STEPS["packed_at_16_bits"]
    assert 0 < relative_error(step(pipe.unet), floats) < 1.1 * relative_error(STEPS["packed"], floats)


def test_a_graph_file_is_used_or_rebuilt():
    unet = od.oneflow_compile(od.load_pipeline(FILES / "packed", bits=16, device="cpu").unet)
    unet.load_graph(FILES / "unet.graph")
    torch.testing.assert_close(step(unet), STEPS["packed_at_16_bits"], rtol=1e-4, atol=1e-4)


@pytest.fixture
def half_a_batch(tmp_path, monkeypatch):
    shutil.copytree(FILES / "batch", tmp_path / "batch")
    shutil.copy(FILES / "prompts.txt", tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "batch"


def test_a_batch_resumes_and_keeps_its_images(half_a_batch, capsys):
    assert cli.main([*BATCH.split(), "--device", "cpu"]) == 0
    notice = capsys.readouterr().err
    assert "trailing spacing" in notice
    assert "text encoders are now compiled" in notice
    assert "77 tokens" not in notice
    images = sorted(half_a_batch.glob("*.png"))
    assert [pixels(image).shape for image in images] == [(128, 128, 3)] * 4
    assert [image.read_bytes() for image in images[:2]] == [(FILES / "batch" / x.name).read_bytes() for x in images[:2]]
    assert len((half_a_batch / "manifest.jsonl").read_text().splitlines()) == 4


def test_a_batch_resumes_with_the_old_spacing_long_prompts_and_a_new_demo_calibration(
    half_a_batch, capsys, monkeypatch
):
    plan = half_a_batch / ".batch.json"
    plan.write_text(plan.read_text().replace(first_release.DEMO_CALIBRATION, "older"))
    monkeypatch.setattr(first_release, "DEMO_CALIBRATION", "older")
    monkeypatch.setattr(InProcess, "generate_all", lambda *_: None)
    with Path("prompts.txt").open("a") as prompts:
        prompts.write("a red star on snow, " * 20)
    assert cli.main([*BATCH.split(), "--device", "cpu", "--timestep_spacing", "leading"]) == 0
    notice = capsys.readouterr().err
    assert "new calibration" in notice
    assert "77 tokens" in notice
    assert "trailing" not in notice


def test_a_batch_is_still_refused_under_another_command(half_a_batch, capsys):
    assert cli.main([*BATCH.split(), "--device", "cpu", "--guidance_scale", "3"]) == 1
    assert "guidance_scale 7.5, not 3.0" in capsys.readouterr().err
