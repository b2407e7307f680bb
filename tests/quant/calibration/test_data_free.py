import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import onediff_sd as od
from onediff_sd.bench.architectures import step_arguments
from onediff_sd.errors import notice_once
from onediff_sd.quant.calibration.data_free import plan_without_calibration
from onediff_sd.quant.calibration.statistics import measure
from onediff_sd.quant.layers import quantized_copy
from tests import models
from tests.models import relative_error
from tests.quant.common import ATTENTION, CONV, calibration, int8_layers, step, store_as_integers

NORM = "mid_block.resnets.0.norm1"


def behind_a_norm(kind):
    torch.manual_seed(0)
    if kind == "linear":
        return nn.Sequential(nn.LayerNorm(64), nn.SiLU(), nn.Linear(64, 64), nn.Linear(64, 64)), torch.randn(50, 64)
    layers = nn.GroupNorm(4, 64), nn.SiLU(), nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 64, 1)
    return nn.Sequential(*layers), torch.randn(2, 64, 6, 6)


@pytest.mark.parametrize("kind", ["linear", "conv"])
@pytest.mark.parametrize("parameter", ["weight", "bias"])
@torch.no_grad()
def test_a_norms_parameters_give_its_large_channels_away(kind, parameter, device):
    model, x = (part.to(device) for part in behind_a_norm(kind))
    getattr(model[0], parameter)[:2] = 200
    model[2].weight[:, :2] /= 200
    plan = plan_without_calibration(model, lambda: model(x))
    assert list(plan.layers) == ["2"]
    smoothed = relative_error(quantized_copy(model, plan)(x), model(x))
    plain = relative_error(quantized_copy(model, plan.without_input_ranges())(x), model(x))
    assert smoothed < 0.02
    assert smoothed < plain / 4


def test_the_scales_do_not_depend_on_the_calls():
    unet = models.unet()
    plan = plan_without_calibration(unet, lambda: step(unet))
    assert plan == plan_without_calibration(unet, lambda: unet(**step_arguments(unet, 1, seed=5, timestep=10.0)))
    assert list(plan.layers) == list(calibration().layers)
    assert not int8_layers(unet)
    assert relative_error(step(quantized_copy(unet, plan)), step(unet)) < 0.05


@torch.no_grad()
def with_cancelling_channels(unet, norm, layer):
    """Two large channels whose difference is all that the layer reads of them, which no smoothing mends."""
    unet.get_submodule(norm).bias[:2] = 1000
    weight = unet.get_submodule(layer).weight
    weight[:, 1] = -weight[:, 0]
    return unet


def test_a_layer_that_is_far_off_stays_at_16_bits_with_those_that_share_its_input():
    unet = with_cancelling_channels(models.unet(), ATTENTION.replace("attn1", "norm1"), f"{ATTENTION}.to_v")
    plan = plan_without_calibration(unet, lambda: step(unet))
    assert calibration().layers.keys() - plan.layers.keys() == {f"{ATTENTION}.to_{part}" for part in "qkv"}


def all_at_once(unet, four_columns):
    return od.quantize(SimpleNamespace(unet=unet), four_columns).unet


def layer_by_layer(unet, four_columns):
    for name, line in four_columns.layers.items():
        od.replace_sub_module_with_quantizable_module(unet, name, [0, 0, line.weight_scales.tolist()])
    return unet


@pytest.mark.parametrize(("config", "apply"), [({}, all_at_once), (models.XL, layer_by_layer)], ids=["sd", "sdxl"])
@torch.no_grad()
def test_a_four_column_file_is_smoothed(config, apply, device):
    floats = models.unet(**config).to(device)
    floats.get_submodule(NORM).weight[:2] *= 100
    floats.get_submodule(CONV).weight[:, :2] /= 100
    arguments = step_arguments(floats, 2, seed=1)
    four_columns = measure(floats, lambda: floats(**arguments)).without_input_ranges()
    random_state = torch.get_rng_state()
    unet = apply(copy.deepcopy(floats), four_columns)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert int8_layers(unet) == list(four_columns.layers)
    gain = unet.get_submodule(CONV).weight.int8.gain
    assert gain[:2].max() < gain[2:].min() / 20
    query, key = (unet.get_submodule(f"{ATTENTION}.to_{part}").weight.int8.gain for part in "qk")
    assert torch.equal(query, key)
    assert relative_error(unet(**arguments)[0], floats(**arguments)[0]) < 0.05


@pytest.mark.parametrize("apply", [all_at_once, layer_by_layer])
def test_a_four_column_file_is_checked(apply, caplog):
    notice_once.cache_clear()
    unet = with_cancelling_channels(models.unet(), NORM, CONV)
    apply(unet, calibration().without_input_ranges())
    assert f"left at 16: {CONV}." in caplog.text
    assert set(int8_layers(unet)) == calibration().layers.keys() - {CONV}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_layers_stored_as_integers_are_checked_too_and_keep_them(dtype, device):
    floats = with_cancelling_channels(models.unet(), NORM, CONV)
    four_columns = measure(floats, lambda: step(floats)).without_input_ranges()
    unet = store_as_integers(copy.deepcopy(floats), four_columns.layers).type(dtype).to(device)
    integers = {name: unet.get_submodule(name).weight.to(torch.int8) for name in four_columns.layers}
    all_at_once(unet, four_columns)
    assert set(int8_layers(unet)) == integers.keys() - {CONV}
    for name in int8_layers(unet):
        assert torch.equal(unet.get_submodule(name).weight.int8.values, integers[name])
    assert relative_error(unet.get_submodule(CONV).weight.float().cpu(), floats.get_submodule(CONV).weight) < 0.01
