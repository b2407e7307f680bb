"""The demo model as one checkpoint in the original layout, through the commands."""

import shutil
from pathlib import Path

import pytest

import onediff_sd as od
from onediff_sd.pipeline.models import DEMO, OWN_CALIBRATION
from tests.cli.common import assert_red_shape_on_snow, pixels
from tests.single_files import save_configs, save_single_file

GENERATE = ("generate", "--prompt", "a red star on snow", "--steps", 8, "--warmup", 0, "--compile", "false")


@pytest.fixture
def offline(in_an_empty_folder, monkeypatch, tmp_path):
    """Writes `one.safetensors`. Its configs are in the folder `configs`, and nowhere else."""
    pipe = od.load_pipeline("demo", bits=16, device="cpu")
    save_single_file(pipe, "one.safetensors")
    save_configs(pipe, "configs")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))


def test_it_generates_the_folders_image_at_8_bits(offline, command):
    for model, image in ((["demo"], "folder.png"), (["one.safetensors", "--config", "configs"], "file.png")):
        done = command(*GENERATE, "--model", *model, "--calibration", DEMO / OWN_CALIBRATION, "--saved_image", image)
        assert done.returncode == 0, done.stderr
    assert_red_shape_on_snow(pixels("file.png"))
    assert (pixels("file.png") == pixels("folder.png")).all()


def test_offline_it_is_quantized_and_run_with_a_config(offline, command):
    model = ("--model", "one.safetensors", "--config", "configs")
    Path("prompts.txt").write_text("a red star on snow")
    prompts = ("--prompts", "prompts.txt")
    for job in (
        ("quantize", *prompts, "--check_prompts", "prompts.txt", "--steps", 4, "--min_psnr", 10),
        (*GENERATE, "--saved_image", "a.png"),
        ("batch", *prompts, "--steps", 8, "--compile", "false", "--output", "batch"),
    ):
        done = command(*job, *model)
        assert done.returncode == 0, done.stderr
    assert_red_shape_on_snow(pixels("a.png"))
    assert (pixels("a.png") == pixels(next(Path("batch").rglob("*.png")))).all()


def test_a_batch_knows_its_config_by_its_contents(offline, command):
    Path("prompts.txt").write_text("a red star on snow")
    job = ("batch", "--model", "one.safetensors", "--bits", 16, "--prompts", "prompts.txt", "--output", "batch")
    job += ("--steps", 1, "--compile", "false")
    assert command(*job, "--config", "configs").returncode == 0
    shutil.copytree("configs", "copy")
    scheduler = Path("configs/scheduler/scheduler_config.json")
    scheduler.write_text(scheduler.read_text().replace("epsilon", "v_prediction"))
    assert "another config" in command(*job, "--config", "configs").stderr
    assert "1 already there" in command(*job, "--config", "copy").stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "could not be fetched from the hub. Name a diffusers folder of the same architecture with --config"),
        (["--config", "./nowhere"], "./nowhere is not a diffusers folder"),
        (["--config", "configs/unet"], "configs/unet is not a diffusers folder"),
        (["--config", "configs", "--model", "demo"], "demo has its own configs"),
    ],
)
def test_a_missing_or_needless_config(offline, command, flags, cause):
    done = command(*GENERATE, "--model", "one.safetensors", "--bits", 16, "--saved_image", "a.png", *flags)
    assert done.returncode == 1
    assert cause in done.stderr
