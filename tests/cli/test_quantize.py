from pathlib import Path

import diffusers
import pytest

import onediff_sd as od
from onediff_sd.pipeline.models import DEMO, calibration_path
from onediff_sd.quant.calibration import LayerCalibration
from tests import models
from tests.quant.common import calibration, step, store_as_integers

QUICK = ["--steps", 1, "--height", 32, "--width", 32, "--prompts", "prompts.txt"]


@pytest.fixture(autouse=True)
def prompts(in_an_empty_folder):
    Path("prompts.txt").write_text("a red star on snow\n")


@pytest.mark.parametrize("build", [models.sd_pipeline, models.sdxl_pipeline])
def test_generate_finds_the_file(command, build):
    build().save_pretrained("model")
    done = command("quantize", "--model", "model", *QUICK)
    assert (done.returncode, f"Wrote {calibration_path('model')}" in done.stdout) == (0, True)
    done = command("generate", "--model", "model", "--saved_image", "a.png", "--compile", "no", *QUICK[:6])
    assert (done.returncode, str(calibration_path("model")) in done.stderr) == (0, True)


def test_the_demos_own_file_stays_and_wins(command):
    shipped = (DEMO / "calibrate_info.txt").read_bytes()
    done = command("quantize", "--model", "demo", *QUICK[:4], *QUICK[6:])
    assert f"wins, unless `generate` is given --calibration {calibration_path('demo')}" in done.stdout
    assert (DEMO / "calibrate_info.txt").read_bytes() == shipped
    written, own = (od.Calibration.load(path) for path in (calibration_path("demo"), DEMO / "calibrate_info.txt"))
    assert set(own.layers) <= set(written.layers)


def test_integers_keep_their_scales(command):
    # No row reaches 127, so scales computed afresh would differ.
    coarse = {name: LayerCalibration(0, 0, entry.weight_scales * 1.5) for name, entry in calibration().layers.items()}
    pipe, own = models.sd_pipeline(), od.Calibration(coarse)
    store_as_integers(pipe.unet, own.layers)
    pipe.save_pretrained("model")
    own.save(path := "model/calibrate_info.txt")
    assert "finds it" in command("quantize", "--model", "model", "--calibration", path, *QUICK).stdout
    assert all(entry.smoothing is not None for entry in od.Calibration.load(path).layers.values())
    assert models.relative_error(step(od.load_pipeline("model", bits=16).unet).cpu(), step(models.unet())) < 0.03


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "nowhere"], "There is no model nowhere"),
        (["--model", "demo", "--calibration", "prompts.txt/below"], "Cannot write"),
        (["--model", "demo", "--prompts", "missing"], "Cannot read the prompts"),
        (["--model", "demo", "--steps", 5000], "fewer steps"),
    ],
)
def test_errors_come_before_the_work(command, flags, cause):
    done = command("quantize", *flags)
    assert (done.returncode, cause in done.stderr, "Calibrating" in done.stderr) == (1, True, False)
    assert not Path("calibration").exists()


def test_a_pipeline_that_needs_a_picture(command):
    diffusers.StableDiffusionImg2ImgPipeline.from_pipe(models.sd_pipeline()).save_pretrained("model")
    assert "calibrate(pipe, image=...)" in command("quantize", "--model", "model").stderr
