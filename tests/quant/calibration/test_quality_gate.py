import copy
import math
import re
from dataclasses import replace

import diffusers
import pytest
import torch

import onediff_sd as od
from onediff_sd.bench.transformer_architectures import transformer
from onediff_sd.pipeline.packing import pack
from onediff_sd.quant.calibration import quality_gate, sensitivity
from onediff_sd.quant.calibration.prompts import (
    CHECK_PROMPTS,
    DEMO_CHECK_PROMPTS,
    DEMO_PROMPTS,
    SHIPPED_PROMPTS,
    read_prompts,
)
from onediff_sd.quant.calibration.quality_gate import QualityGate, retreats
from onediff_sd.quant.calibration.report import write_report
from onediff_sd.quant.calibration.statistics import measure
from tests import models
from tests.quant.common import ATTENTION, CONV, int8_layers

QUICK = {"num_inference_steps": 2, "height": 32, "width": 32}
CHECKS = [{"prompt": "a ring", **QUICK}]


@pytest.fixture
def pipe(device):
    return models.sd_pipeline().to(device)


def gate(pipe, calibration, calls, seed, **options):
    return QualityGate(pipe, calibration, calls, seed).judge(**options)


def spoiled(pipe, *names):
    """A calibration that fits the checks exactly, but in which one channel drowns the others of some layers."""
    layers = od.calibrate(pipe, **CHECKS[0], generator=torch.Generator().manual_seed(1)).layers
    for name in names:
        smoothing = layers[name].smoothing.copy()
        smoothing[0] /= 1000
        layers[name] = replace(layers[name], smoothing=smoothing)
    return od.Calibration(layers)


def test_a_layer_far_worse_than_the_rest_returns_to_16_bits(pipe):
    calibration = spoiled(pipe, CONV)
    steps = []
    before = {name: x.clone() for name, x in pipe.unet.state_dict().items()}
    counting = pipe.unet.register_forward_pre_hook(lambda *_: steps.append(None))
    verdict = gate(pipe, calibration, CHECKS, seed=1)
    counting.remove()
    assert (verdict.passed, verdict.returned) == (True, [CONV])
    assert set(verdict.calibration.layers) == set(calibration.layers) - {CONV}
    ranking_steps = 2 + math.ceil(len(calibration.layers) / sensitivity.AT_ONCE)
    assert len(steps) == 3 + ranking_steps + 2  # in float, and at 8 bits
    assert 0.3 < verdict.weight_share < 0.9
    assert 0.3 < verdict.arithmetic_share < 0.9
    assert not int8_layers(pipe.unet)
    assert not any(module._forward_hooks for module in pipe.unet.modules())
    torch.testing.assert_close(pipe.unet.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", [CONV, "up_blocks.1.resnets.1.conv1"])
def test_sensitivity_predicts_the_error_of_a_step(pipe, name):
    call = CHECKS[0] | {"num_inference_steps": 1}
    outputs = []
    alone = od.Calibration({name: spoiled(pipe, CONV).layers[name]})
    error = gate(pipe, alone, [call], seed=1).errors[name]
    pipe.unet.register_forward_hook(lambda _, args, output: outputs.append(output[0]))
    pipe(**call, generator=torch.Generator().manual_seed(1))
    od.quantize(pipe, alone)(**call, generator=torch.Generator().manual_seed(1))
    assert error.sensitivity == pytest.approx(models.relative_error(outputs[1], outputs[0]), rel=0.2)


@pytest.mark.parametrize("build", [models.sd_pipeline, models.sdxl_pipeline])
def test_layers_ranked_in_one_step_do_not_disturb_each_other(build):
    pipe = build()
    comparison = sensitivity.Comparison(pipe.unet, spoiled(pipe, CONV), "int8")
    with comparison.watching():
        pipe(**CHECKS[0])
    together, alone = ([e.sensitivity for e in comparison.ranking(count).errors.values()] for count in (8, 1))
    assert together == pytest.approx(alone, rel=0.1)


def test_one_image_that_changes_colour_fails_and_is_shown_first(pipe, monkeypatch, tmp_path):
    def discoloured(*args):
        images = generate(*args)
        prompt, image = images[2]
        return [*images[:2], (prompt, image * [1, 0.3, 1]), *images[3:]]

    generate = quality_gate.generate
    calibration = od.Calibration({CONV: spoiled(pipe).layers[CONV]})
    judging = QualityGate(pipe, calibration, [QUICK | {"prompt": ["a", "b", "odd", "c", "d"]}], seed=1)
    assert judging.judge().passed
    monkeypatch.setattr(quality_gate, "generate", discoloured)
    verdict = judging.judge()
    assert verdict.psnr > 30
    assert not verdict.passed
    write_report(verdict, "model", tmp_path / "report.html")
    assert re.findall(r"<figcaption>\s*<b>(\w+)", (tmp_path / "report.html").read_text(encoding="utf-8"))[0] == "odd"


def test_layers_return_for_a_small_change_of_colour_that_would_pass(pipe, monkeypatch):
    def discoloured_once(*args):
        monkeypatch.setattr(quality_gate, "generate", generate)
        images = generate(*args)
        images[0][1][:12, :12, 1] = 0  # about 20 dB
        return images

    generate = quality_gate.generate
    judging = QualityGate(pipe, spoiled(pipe), [QUICK | {"prompt": ["a", "b", "c"]}], seed=1)
    assert judging.judge(min_psnr=10).returned == []
    monkeypatch.setattr(quality_gate, "generate", discoloured_once)
    verdict = judging.judge(min_psnr=10)
    assert verdict.returned
    assert verdict.worst_psnr > 30


def test_a_controlnet_that_cannot_pass_stays_at_16_bits(pipe):
    net = models.controlnet().to(pipe.device)
    controlled = diffusers.StableDiffusionControlNetPipeline.from_pipe(pipe, controlnet=net)
    calls = [CHECKS[0] | {"image": torch.rand(1, 3, 32, 32)}]
    lines = measure(net, lambda: controlled(**calls[0])).layers
    for line in lines.values():
        line.smoothing[0] = 1e-6
    denoiser = {CONV: spoiled(pipe).layers[CONV]}
    calibration = od.Calibration(denoiser, parts={"controlnet": od.Calibration(lines)})
    alone = gate(controlled, od.Calibration(denoiser), calls, seed=1)
    verdict = gate(controlled, calibration, calls, seed=1, min_psnr=alone.psnr - 0.1)
    assert (verdict.passed, verdict.psnr, verdict.calibration.parts) == (True, pytest.approx(alone.psnr), {})
    assert set(verdict.parts["controlnet"].returned) == set(lines)


def test_both_of_wans_transformers_are_calibrated_applied_and_packed(tmp_path):
    first = transformer("wan", tiny=True, depth=1)
    second = copy.deepcopy(first)
    second.load_state_dict(models.fine_tuned(first))
    vae = diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    parts = {"transformer": first, "transformer_2": second, "boundary_ratio": 0.5}
    pipe = diffusers.WanPipeline(tokenizer=None, text_encoder=None, vae=vae, scheduler=scheduler, **parts)
    text = torch.randn(1, 8, first.config.text_dim)
    verdict = od.calibrate_and_check(pipe, prompt_embeds=text, guidance_scale=1, num_frames=5, **QUICK)
    assert [pair.actual.shape for pair in verdict.pairs] == [(4 * 32, 32, 3)]
    pack(pipe, verdict.calibration, tmp_path / "packed")
    packed = od.load_pipeline(tmp_path / "packed", device="cpu", dtype="bfloat16", tokenizer=None, text_encoder=None)
    od.quantize(pipe, verdict.calibration)
    layers = set(verdict.calibration.parts["transformer_2"].layers)
    assert set(int8_layers(second)) == set(int8_layers(packed.transformer_2)) == layers != set()
    assert packed.transformer_2.scale_shift_table.dtype == torch.float32


def test_images_are_generated_together_and_decoded_alone(pipe):
    decoded = []
    pipe.vae.decoder.register_forward_pre_hook(lambda _, args: decoded.append(len(args[0])))
    verdict = od.calibrate_and_check(pipe, prompt="a", check_prompts=["b", "c"], num_images_per_prompt=2, **QUICK)
    assert [pair.prompt for pair in verdict.pairs] == ["b", "b", "c", "c"]
    assert (set(decoded), pipe.vae.use_slicing) == ({1}, False)


@pytest.mark.parametrize(
    "given",
    [
        {"prompt": ["a", "b"], "negative_prompt": ["c", "d"]},
        {"prompt": ["a", "b"], "negative_prompt": "c", "latents": torch.ones(1, 4, 4, 4)},
    ],
)
def test_the_checks_fit_the_calls_other_arguments(pipe, given):
    verdict = od.calibrate_and_check(pipe, check_prompts=["e"] * 3, ignores=["vae"], **given, **QUICK)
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


def test_retreats_halve_the_squared_error_and_stop_at_half():
    sensitivities = {f"layer{n}": 1.0 for n in range(30)} | {"bad": 9.0, "worst": 10.0, "poor": 3.0}
    steps = list(retreats(sensitivities))
    assert [len(names) for names in steps] == [0, 2, 14, 16]
    assert steps[1] == ["worst", "bad"]
    assert next(retreats(sensitivities | {"poor": 2.0})) == ["worst", "bad"]


def test_a_failure_says_how_close_it_came_and_shows_it(pipe, tmp_path):
    report = tmp_path / "report.html"
    prompt = '<script>alert("&")</script>'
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
