import copy

import diffusers
import peft
import pytest
import torch
from torch import nn

import onediff_sd as od
from onediff_sd.quant.calibration import smoothquant
from onediff_sd.quant.calibration.prompts import SHIPPED_PROMPTS, read_prompts
from onediff_sd.quant.calibration.statistics import measure
from onediff_sd.quant.layers import quantize_module
from tests import models
from tests.models import relative_error
from tests.quant.common import ATTENTION, CONV, calibration, int8_layers, int8_unet, step

QUICK = {"num_inference_steps": 2, "height": 32, "width": 32}


def one_layer(width):
    """Only layer 1 suits 8 bits."""
    return nn.Sequential(nn.ReLU(), nn.Linear(width, width), nn.Linear(width, width)).requires_grad_(False)


def test_every_layer_is_dynamic_and_smoothed_with_gains_near_1():
    unet = int8_unet()
    for name in calibration().layers:
        int8 = unet.get_submodule(name).weight.int8
        assert not int8.static
        assert 0.5 < int8.gain.min() < int8.gain.max() < 100


def test_q_k_and_v_share_their_gain():
    attention = int8_unet().get_submodule(ATTENTION)
    q, k, v = (layer.weight.int8.gain for layer in (attention.to_q, attention.to_k, attention.to_v))
    assert q.tolist() == k.tolist() == v.tolist()


def test_smoothing_tames_large_channels_and_keeps_the_input_scale(device):
    floats = one_layer(64).to(device)
    x = torch.rand(3, 50, 64, device=device)
    x[..., :2] *= 100
    x[..., 2] = 0
    floats[1].weight[:, :2] /= 100
    measured = measure(floats, lambda: [floats(part) for part in x])
    errors = []
    entry = measured.layers["1"]
    assert x.abs().max().item() == pytest.approx(127 * entry.input_scale)
    assert (x.cpu() / torch.tensor(entry.smoothing)).abs().max().item() == pytest.approx(127 * entry.input_scale)
    for choice in (measured, measured.without_input_ranges()):
        quantize_module(int8 := copy.deepcopy(floats), choice)
        errors.append(relative_error(int8(x), floats(x)))
    assert errors[0] < 0.02 < errors[1] / 5


def test_smoothing_gives_each_channel_the_same_share_of_both_ranges():
    inputs = torch.rand(16) * 100 + 1
    weights = [torch.randn(8, 16, 3, 3), torch.randn(4, 16)]
    factors = torch.tensor(smoothquant.smoothing(inputs, weights))
    ranges = torch.maximum(weights[0].abs().amax((0, 2, 3)), weights[1].abs().amax(0))
    ratios = (inputs / factors) / (ranges * factors)
    assert ratios.tolist() == pytest.approx([ratios[0].item()] * 16, rel=1e-4)


def test_a_silent_input_is_not_smoothed():
    module = one_layer(4)
    quantize_module(module, measure(module, lambda: module(torch.zeros(4))))
    assert module[1].weight.int8.gain.tolist() == [1] * 4


def test_failures_say_why_and_leave_no_hooks():
    module = one_layer(4)
    with pytest.raises(od.OneDiffError, match="1 met NaN"):
        measure(module, lambda: module(torch.full((1, 4), torch.nan)))
    with pytest.raises(od.OneDiffError, match="No layer"):
        measure(module, lambda: None)
    with pytest.raises(ZeroDivisionError):
        measure(module, lambda: 1 / 0)
    assert not (module[1]._forward_pre_hooks or module[1]._forward_hooks)
    with pytest.raises(od.OneDiffError, match=r"already runs at 8 bits.*bits=16"):
        measure(int8_unet(), lambda: None)


def test_a_compiled_denoiser_measures_the_same():
    compiled = od.oneflow_compile(models.unet())
    assert measure(compiled, lambda: step(compiled)) == calibration()


def test_adapters_do_not_rename_layers():
    (unet := models.unet()).add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_k", "conv1"]))
    assert measure(unet, lambda: step(unet)) == calibration()
    quantize_module(unet, calibration())
    assert f"{ATTENTION}.to_q.base_layer" in int8_layers(unet)


@pytest.mark.parametrize("build", [models.sd_pipeline, models.sdxl_pipeline])
def test_is_seeded_and_sees_every_step_of_both_branches(build, device):
    pipe = build().to(device)
    batches = []
    pipe.unet.register_forward_pre_hook(lambda _, args: batches.append(len(args[0])))
    first = od.calibrate(pipe, prompt=["a star", "a ring"], **QUICK)
    assert batches == [4] * 2
    assert od.calibrate(pipe, prompt=["a star", "a ring"], **QUICK) == first
    assert od.calibrate(pipe, prompt=["a star", "a ring"], generator=torch.Generator(), **QUICK) != first


def test_runs_the_shipped_prompts_and_leaves_the_pipeline_as_it_was(capsys):
    pipe = models.sd_pipeline()
    runs = []
    pipe.safety_checker = nn.Module()  # fails if it is called
    pipe.unet.register_forward_pre_hook(lambda _, args: runs.append(len(args[0]) // 2))
    before = dict(vars(pipe))
    timesteps = pipe.scheduler.timesteps
    random = torch.get_rng_state()
    od.calibrate(pipe, **QUICK | {"num_inference_steps": 1, "output_type": "np"})
    assert (sum(runs), max(runs)) == (len(read_prompts(SHIPPED_PROMPTS)), 4)
    assert vars(pipe) == before
    assert pipe.scheduler.timesteps is timesteps
    assert torch.equal(torch.get_rng_state(), random)
    out, err = capsys.readouterr()
    assert not out
    assert "Calibrating" in err


def test_prompts_run_alone_beside_an_argument_that_may_fit_only_one():
    pipe = models.sd_pipeline()
    prompts = ["a star", "a ring", "a square"]
    together = od.calibrate(pipe, prompt=prompts, **QUICK).layers[CONV]
    alone = od.calibrate(pipe, prompt=prompts, negative_prompt="", **QUICK).layers[CONV]
    assert together.input_scale == pytest.approx(alone.input_scale, rel=1e-3)
    with pytest.raises(od.OneDiffError, match="prompts is empty"):
        od.calibrate(pipe, prompt=[])


def test_a_pipeline_without_prompts():
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
    unet = diffusers.UNet2DModel(8, block_out_channels=[16], norm_num_groups=4, **blocks).eval()
    pipe = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    verdict = od.calibrate_and_check(pipe, num_inference_steps=2)
    od.quantize(pipe, verdict.calibration)
    assert len({pair.psnr for pair in verdict.pairs}) == 8
    assert "down_blocks.0.attentions.0.to_k" in int8_layers(unet)


def test_a_pipeline_with_a_transformer():
    transformer = diffusers.DiTTransformer2DModel(2, 8, out_channels=4, num_layers=1, sample_size=8).eval()
    pipe = diffusers.DiTPipeline(transformer, diffusers.AutoencoderKL(), diffusers.DDIMScheduler())
    od.quantize(pipe, od.calibrate(pipe, class_labels=[1], num_inference_steps=2))
    expected = ["attn1.to_q", "attn1.to_k", "attn1.to_v", "attn1.to_out.0", "ff.net.0.proj", "ff.net.2"]
    assert int8_layers(transformer) == [f"transformer_blocks.0.{name}" for name in expected]
