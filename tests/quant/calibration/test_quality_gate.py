import math
import re
from dataclasses import replace

import pytest
import torch

import onediff_sd as od
from onediff_sd.quant.calibration import sensitivity as ranking
from onediff_sd.quant.calibration.prompts import (
    CHECK_PROMPTS,
    DEMO_CHECK_PROMPTS,
    DEMO_PROMPTS,
    SHIPPED_PROMPTS,
    read_prompts,
)
from onediff_sd.quant.calibration.quality_gate import gate, retreats
from tests import models
from tests.quant.common import ATTENTION, CONV, int8_layers

QUICK = {"num_inference_steps": 2, "height": 32, "width": 32}
CHECKS = [{"prompt": "a ring", **QUICK}]


@pytest.fixture
def pipe(device):
    return models.sd_pipeline().to(device)


def spoiled(pipe, *names):
    """A calibration that fits the checks exactly, but in which one channel drowns the others of some layers."""
    layers = od.calibrate(pipe, **CHECKS[0], generator=torch.Generator().manual_seed(1)).layers
    for name in names:
        smoothing = layers[name].smoothing.copy()
        smoothing[0] /= 1000
        layers[name] = replace(layers[name], smoothing=smoothing)
    return od.Calibration(layers)


def test_a_layer_far_worse_than_the_rest_returns_to_16_bits(pipe):
    calibration, steps = spoiled(pipe, CONV), []
    before = {name: x.clone() for name, x in pipe.unet.state_dict().items()}
    counting = pipe.unet.register_forward_pre_hook(lambda *_: steps.append(None))
    verdict = gate(pipe, calibration, CHECKS, seed=1)
    counting.remove()
    assert (verdict.passed, verdict.returned) == (True, [CONV])
    assert set(verdict.calibration.layers) == set(calibration.layers) - {CONV}
    assert len(steps) == 3 + 2 + math.ceil(len(calibration.layers) / ranking.AT_ONCE) + 2  # float, the ranking, 8 bits
    assert 0.3 < verdict.weight_share < 0.9
    assert 0.3 < verdict.arithmetic_share < 0.9
    assert not int8_layers(pipe.unet)
    assert not any(module._forward_hooks for module in pipe.unet.modules())
    torch.testing.assert_close(pipe.unet.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", [CONV, "up_blocks.1.resnets.1.conv1"])
def test_harm_predicts_the_error_of_a_step(pipe, name):
    call, outputs = CHECKS[0] | {"num_inference_steps": 1}, []
    alone = od.Calibration({name: spoiled(pipe, CONV).layers[name]})
    harm = gate(pipe, alone, [call], seed=1).harms[name]
    pipe.unet.register_forward_hook(lambda _, args, output: outputs.append(output[0]))
    pipe(**call, generator=torch.Generator().manual_seed(1))
    od.quantize(pipe, alone)(**call, generator=torch.Generator().manual_seed(1))
    assert harm.size == pytest.approx(models.relative_error(outputs[1], outputs[0]), rel=0.2)


@pytest.mark.parametrize("build", [models.sd_pipeline, models.sdxl_pipeline])
def test_layers_ranked_in_one_step_do_not_disturb_each_other(build, monkeypatch):
    calibration = spoiled(pipe := build(), CONV)
    together = gate(pipe, calibration, CHECKS, seed=1).harms
    monkeypatch.setattr(ranking, "AT_ONCE", 1)
    alone = gate(pipe, calibration, CHECKS, seed=1).harms
    assert [harm.size for harm in together.values()] == pytest.approx([harm.size for harm in alone.values()], rel=0.1)


def test_images_are_generated_together_and_decoded_alone(pipe):
    decoded = []
    pipe.vae.decoder.register_forward_pre_hook(lambda _, args: decoded.append(len(args[0])))
    verdict = od.calibrate_and_check(pipe, prompt="a", check_prompts=["b", "c"], num_images_per_prompt=2, **QUICK)
    assert [pair.prompt for pair in verdict.pairs] == ["b", "b", "c", "c"]
    assert (decoded, pipe.vae.use_slicing) == ([1] * 8, False)


@pytest.mark.parametrize(
    "given",
    [
        {"prompt": ["a", "b"], "negative_prompt": ["c", "d"]},
        {"prompt": ["a", "b"], "negative_prompt": "c", "latents": torch.ones(1, 4, 4, 4)},
    ],
)
def test_the_checks_fit_the_calls_other_arguments(pipe, given):
    verdict = od.calibrate_and_check(pipe, check_prompts=["e"] * 3, **given, **QUICK)
    assert len({pair.psnr for pair in verdict.pairs}) == len(verdict.pairs) >= 3


def test_a_compiled_pipeline_is_checked_without_compiling(pipe):
    od.compile_pipe(pipe, ignores=["vae", "text_encoder"])
    verdict = od.calibrate_and_check(pipe, prompt="a", check_prompts="a ring", **QUICK)
    assert ([pair.prompt for pair in verdict.pairs], pipe.unet.graph_stats().captures) == (["a ring"], [])


def test_layers_return_until_the_images_are_close_enough(pipe):
    calibration = spoiled(pipe)
    first = gate(pipe, calibration, CHECKS, seed=1, fixed=[CONV])
    second = gate(pipe, calibration, CHECKS, seed=1, min_psnr=first.psnr + 2, fixed=[CONV])
    assert second.passed
    assert len(first.returned) < len(second.returned) <= len(calibration.layers) // 2 + 4
    assert CONV in second.calibration.layers
    assert len({f"{ATTENTION}.to_{part}" in second.returned for part in "qkv"}) == 1


def test_retreats_halve_the_squared_harm_and_stop_at_half():
    harms = {f"layer{n}": 1.0 for n in range(30)} | {"bad": 9.0, "worst": 10.0, "poor": 3.0}
    steps = list(retreats(harms))
    assert [len(names) for names in steps] == [0, 2, 14, 16]
    assert steps[1] == ["worst", "bad"]
    assert next(retreats(harms | {"poor": 2.0})) == ["worst", "bad"]


def test_a_failure_says_how_close_it_came_and_shows_it(pipe, tmp_path):
    report, prompt = tmp_path / "report.html", '<script>alert("&")</script>'
    with pytest.raises(od.CalibrationError, match=r"no closer .* than \d+\.\d dB.*asks for 200"):
        od.calibrate_and_check(pipe, prompt="a star", check_prompts=[prompt], min_psnr=200, report=report, **QUICK)
    page = report.read_text(encoding="utf-8")
    assert "Failed" in page
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert re.findall(r'(?:src|href)="(.{15})', page) == ["data:image/png;"] * 3
    assert page.count("<rect") == len(spoiled(pipe).layers)


def test_a_float_model_that_generates_nans(pipe):
    calibration = spoiled(pipe)
    pipe.vae.decoder.conv_out.bias.data.fill_(torch.nan)
    with pytest.raises(od.OneDiffError, match="float model generates NaNs"):
        gate(pipe, calibration, CHECKS, seed=1)


@pytest.mark.parametrize("files", [(SHIPPED_PROMPTS, CHECK_PROMPTS), (DEMO_PROMPTS, DEMO_CHECK_PROMPTS)])
def test_calibration_does_not_see_the_shipped_check_prompts(files):
    seen, unseen = map(read_prompts, files)
    assert set(seen).isdisjoint(unseen)
