from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import onediff_sd as od
from onediff_sd.pipeline.calibration_files import calibration_path
from onediff_sd.pipeline.models import DEMO
from onediff_sd.quant.calibration.file import LayerCalibration
from tests import models
from tests.cli.common import pixels
from tests.quant.common import CONV, calibration, int8_layers, step, store_as_integers

QUICK = ["--steps", 1, "--height", 32, "--width", 32, "--prompts", "prompts.txt", "--check_prompts", "checks.txt"]


@pytest.fixture(autouse=True)
def prompts(in_an_empty_folder):
    Path("prompts.txt").write_text("a red star on snow\n")
    Path("checks.txt").write_text("a red ring on snow\n")


@pytest.mark.parametrize("build", [models.sd_pipeline, models.sdxl_pipeline])
def test_generate_finds_the_file(command, build):
    build().save_pretrained("model")
    done = command("quantize", "--model", Path("model").resolve(), *QUICK)
    assert "<title>model in int8</title>" in calibration_path("model").with_suffix(".html").read_text(encoding="utf-8")
    assert (done.returncode, f"Wrote {calibration_path('model')}" in done.stdout) == (0, True)
    done = command("generate", "--model", "model", "--saved_image", "a.png", "--compile", "no", *QUICK[:6])
    assert (done.returncode, str(calibration_path("model")) in done.stderr) == (0, True)


def test_the_file_is_found_from_another_folder_for_a_moved_model(command, monkeypatch):
    models.sd_pipeline().save_pretrained("model")
    assert command("quantize", "--model", "model", *QUICK).returncode == 0
    expected = od.load_pipeline("model", device="cpu")
    Path("elsewhere").mkdir()
    Path("model").rename("elsewhere/moved")
    monkeypatch.chdir("elsewhere")
    found = od.load_pipeline("moved", device="cpu")
    assert int8_layers(found.unet) == int8_layers(expected.unet) != []
    assert int8_layers(found.vae) == int8_layers(expected.vae) != []


def test_controlnets_and_the_decoder_are_calibrated_found_and_packed(command):
    models.sd_pipeline().save_pretrained("model")
    for seed, name in enumerate("ab"):
        models.controlnet(seed).save_pretrained(name)
    Image.effect_mandelbrot((32, 32), (-2, -1, 1, 1), 20).save("edges.png")
    outputs = ["--calibration", "c.txt", "--quantized_model", "packed", "--device", "cpu"]
    done = command("quantize", "--model", "model", "--controlnet", "a", "--controlnet", "b", *outputs, *QUICK)
    assert "--controlnet packed/controlnet_2" in done.stdout, done.stderr
    parts = od.Calibration.load("c.txt").parts
    assert set(parts) == {"controlnet", "controlnet_2", "vae_decoder"}

    options = {"compile": False, "device": "cpu"}
    swapped = od.Engine("model", calibration="c.txt", controlnet=["b", "a"], **options)
    packed = od.Engine("packed", controlnet=["packed/controlnet_2", "packed/controlnet"], **options)
    for engine in (swapped, packed):
        assert set(int8_layers(engine.pipe.vae.decoder)) == set(parts["vae_decoder"].layers)
        for net, part in zip(engine.pipe.controlnet.nets, (parts["controlnet_2"], parts["controlnet"])):
            assert set(int8_layers(net)) == set(part.layers)
            assert np.allclose(1 / net.get_submodule(CONV).weight.int8.gain, part.layers[CONV].smoothing)
    request = od.Request("a star", steps=1, seed=1, control_image=["edges.png"] * 2)
    assert swapped.generate(request)[0].tobytes() == packed.generate(request)[0].tobytes()

    floats = od.Engine("model", bits=16, vae="packed", controlnet="packed/controlnet", **options).pipe
    assert int8_layers(floats.vae) == int8_layers(floats.controlnet) == []


def test_a_controlnet_is_calibrated_on_the_control_image_given(command):
    def record(module, args):
        if type(module).__name__ == "ControlNetConditioningEmbedding":
            levels.update(args[0].unique().tolist())

    levels = set()
    models.sd_pipeline().save_pretrained("model")
    models.controlnet().save_pretrained("net")
    Image.new("RGB", (50, 50), (51, 51, 51)).save("depth.png")
    usage = ["--controlnet", "net", "--control_image", "depth.png", "--vae_bits", 16, "--dtype", "float32"]
    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        assert command("quantize", "--model", "model", *usage, *QUICK).returncode == 0
    assert list(levels) == [pytest.approx(0.2)]
    assert list(od.Calibration.load(calibration_path("model")).parts) == ["controlnet"]


def test_the_demos_own_file_stays_and_wins(command):
    shipped = (DEMO / "calibrate_info.txt").read_bytes()
    done = command("quantize", "--model", "demo", *QUICK[:4], *QUICK[6:], "--min_psnr", 0)
    assert f"wins, unless `generate` is given --calibration {calibration_path('demo')}" in done.stdout
    assert (DEMO / "calibrate_info.txt").read_bytes() == shipped
    written, own = (od.Calibration.load(path) for path in (calibration_path("demo"), DEMO / "calibrate_info.txt"))
    assert set(written.layers) <= set(own.layers)


def test_packs_a_model_that_generate_opens(command):
    models.sdxl_pipeline().save_pretrained("model")
    options = ["--format", "fp8", "--device", "cpu"]
    assert command("quantize", "--model", "model", "--quantized_model", "packed", *options, *QUICK).returncode == 0
    assert "a red ring on snow" in calibration_path("model").with_suffix(".html").read_text(encoding="utf-8")
    for model, given in (("model", options), ("packed", options[2:])):
        command("generate", "--model", model, "--saved_image", f"{model}.png", "--compile", "no", *given, *QUICK[:6])
    assert (pixels("model.png") == pixels("packed.png")).all()
    assert "already packed" in command("quantize", "--model", "packed").stderr


def test_it_runs_the_scheduler_spacing_and_guidance_given(command):
    def record(module, args):
        if isinstance(module, diffusers.UNet2DConditionModel):
            calls.append((len(args[0]), int(args[1])))

    calls = []
    models.sd_pipeline().save_pretrained("model")
    usage = ["--steps", 2, "--scheduler", "dpm++", "--timestep_spacing", "leading", "--guidance_scale", 0]
    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        assert command("quantize", "--model", "model", *QUICK, *usage).returncode == 0
    assert calls[:2] == [(1, 667), (1, 334)]  # guidance would double the batch, and Euler would start at 501
    assert {timestep for _, timestep in calls} == {667, 334}


def test_a_lora_shapes_the_input_ranges_but_is_not_stored(command):
    pipe = models.sd_pipeline()
    pipe.save_pretrained("model")
    save_file(models.lora(pipe.unet, ("to_q", "to_v", "conv1"), size=1), "ink.safetensors")
    for name, usage in (("bare", []), ("inked", ["--lora", "ink.safetensors:0.8", "--scheduler", "euler_a"])):
        outputs = ["--calibration", f"{name}.txt", "--quantized_model", name, "--min_psnr", 0]
        done = command("quantize", "--model", "model", *outputs, *QUICK, *usage)
        assert done.returncode == 0, done.stderr
    bare, inked = (od.Calibration.load(f"{name}.txt").layers for name in ("bare", "inked"))
    shared = bare.keys() & inked.keys()
    assert CONV in shared
    assert any(abs(bare[name].input_scale - inked[name].input_scale) > 0.1 * bare[name].input_scale for name in shared)
    assert all(np.array_equal(bare[name].weight_scales, inked[name].weight_scales) for name in shared)
    packed = od.load_pipeline("inked", bits=16, device="cpu")
    assert isinstance(packed.scheduler, diffusers.EulerDiscreteScheduler)
    assert models.relative_error(step(packed.unet), step(pipe.unet)) < 0.03


def test_a_failed_gate_writes_only_its_report(command):
    models.sd_pipeline().save_pretrained("model")
    done = command("quantize", "--model", "model", "--min_psnr", 200, "--quantized_model", "packed", *QUICK)
    assert (done.returncode, "came no closer" in done.stderr, Path("packed").exists()) == (1, True, False)
    assert [path.suffix for path in Path("calibration").iterdir()] == [".html"]


def test_integers_keep_their_scales(command):
    # No row reaches 127, so scales computed afresh would differ.
    coarse = {name: LayerCalibration(0, 0, entry.weight_scales * 1.5) for name, entry in calibration().layers.items()}
    pipe = models.sd_pipeline()
    own = od.Calibration(coarse)
    store_as_integers(pipe.unet, own.layers)
    pipe.save_pretrained("model")
    own.save(path := "model/calibrate_info.txt")
    flags = ("--calibration", path, "--format", "fp8", "--quantized_model", "packed")
    printed = command("quantize", "--model", "model", *flags, *QUICK).stdout
    assert "finds it" in printed
    assert "int8 against float" in printed  # FP8 would round them again
    packed = od.load_pipeline("packed", format="int8", device="cpu").unet
    for name in own.layers:
        assert (packed.get_submodule(name).weight.int8.values == pipe.unet.get_submodule(name).weight).all()
    assert all(entry.smoothing is not None for entry in od.Calibration.load(path).layers.values())
    assert models.relative_error(step(od.load_pipeline("model", bits=16).unet).cpu(), step(models.unet())) < 0.03


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "nowhere"], "There is no model nowhere"),
        (["--model", "demo", "--calibration", "prompts.txt/below"], "Cannot write"),
        (["--model", "demo", "--prompts", "missing"], "Cannot read the prompts"),
        (["--model", "demo", "--calibration", "a.html"], "cannot be both"),
        (["--model", "demo", "--quantized_model", "prompts.txt"], "Cannot write"),
        (["--model", "demo", "--quantized_model", "calibration"], "written whole"),
        (["--model", "demo", "--steps", 5000], "1 to 999 steps"),
        (["--model", "demo", "--scheduler", "lcm", "--steps", 51], "cannot take 51 steps"),
        (["--model", "demo", "--control_image", "a.png"], "for each --controlnet"),
        (["--model", "demo", "--lora", "missing:0.5"], "missing"),
    ],
)
def test_errors_come_before_the_work(command, flags, cause):
    done = command("quantize", *flags)
    assert (done.returncode, cause in done.stderr, "Calibrating" in done.stderr) == (1, True, False)
    assert not Path("calibration").exists()


@pytest.mark.parametrize("build", [models.inpainting_pipeline, models.refiner_pipeline])
def test_a_model_that_starts_from_an_image_gets_photographs(command, build):
    build().save_pretrained("model")
    done = command("quantize", "--model", "model", "--quantized_model", "packed", *QUICK[:2], *QUICK[6:])
    assert done.returncode == 0, done.stderr
    assert CONV in int8_layers(od.load_pipeline("packed").unet)


def test_a_pipeline_that_needs_another_kind_of_image(command):
    pipe = diffusers.StableDiffusionControlNetPipeline.from_pipe(models.sd_pipeline(), controlnet=models.controlnet())
    pipe.save_pretrained("model")
    assert "calibrate(pipe, image=...)" in command("quantize", "--model", "model").stderr


def test_a_packed_model_has_the_vae_given(command):
    pipe = models.sd_pipeline()
    pipe.save_pretrained("model")
    pipe.vae.load_state_dict(models.fine_tuned(pipe.vae))
    pipe.vae.save_pretrained("other")
    outputs = ["--quantized_model", "packed", "--vae_bits", 16]
    done = command("quantize", "--model", "model", "--vae", "other", *outputs, *QUICK)
    assert done.returncode == 0, done.stderr
    packed = od.load_pipeline("packed", device="cpu")
    torch.testing.assert_close(packed.vae.state_dict(), pipe.vae.state_dict(), rtol=0, atol=2e-3)
