import copy
import io
import itertools

import accelerate
import diffusers
import peft
import pytest
import torch
from torch import nn

import onediff_sd as od
from onediff_sd.quant.calibration.file import LayerCalibration
from onediff_sd.quant.layers import quantize_module
from onediff_sd.quant.weights.fused_deltas import MAX_DELTAS
from onediff_sd.quant.weights.tensor import QuantizedWeight
from tests import models
from tests.models import relative_error
from tests.quant.common import int8_layers, int8_unet, step

LAYERS = {
    "linear": lambda: nn.Linear(32, 24),
    "3x3": lambda: nn.Conv2d(32, 24, 3, padding=1),
    "1x1": lambda: nn.Conv2d(32, 24, 1, bias=False),
    "strided": lambda: nn.Conv2d(32, 24, 3, stride=2),
    "dilated": lambda: nn.Conv2d(32, 24, 3, dilation=2),
    "same": lambda: nn.Conv2d(32, 24, 3, padding="same"),
    "oblong": lambda: nn.Conv2d(32, 24, (1, 3), padding=(0, 1)),
}


def prepared(kind="3x3", device="cpu", static=False, format="int8"):
    """An 8-bit layer, the float layer it came from, and an input."""
    floats = nn.Sequential(LAYERS[kind]()).to(device).requires_grad_(False)
    x = torch.randn((2, 5, 32) if kind == "linear" else (2, 32, 7, 9), device=device)
    line = [x.abs().max().item() / 127, 0, [1] * 24]
    int8 = copy.deepcopy(floats)
    if static:
        od.replace_sub_module_with_quantizable_module(int8, "0", line, static=True)
    else:
        smoothing = torch.linspace(0.8, 1.2, 32).numpy()
        entry = LayerCalibration(0, 0, torch.ones(24).numpy(), smoothing)
        quantize_module(int8, od.Calibration({"0": entry}), format)
    return int8[0], floats[0], x


def contents(layer):
    return layer.weight.int8.values.tolist(), layer.weight.int8.scale.tolist()


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("kind", LAYERS)
def test_computes_nearly_what_the_float_layer_does(kind, static, device):
    layer, floats, x = prepared(kind, device, static)
    assert type(layer) is type(floats)
    assert isinstance(layer.weight, nn.Parameter)
    assert (layer.weight.dtype, layer.weight.requires_grad, layer.weight.int8.static) == (torch.float32, False, static)
    assert 1e-3 < relative_error(layer(x), floats(x)) < 0.02
    half = layer.half()(x.half())
    assert half.dtype == torch.float16
    assert relative_error(half, floats(x)) < 0.02


@pytest.mark.parametrize("kind", ["linear", "3x3"])
def test_rounds_its_input_unless_that_needs_gradients(kind):
    layer, floats, x = prepared(kind)
    floats.load_state_dict(layer.state_dict())
    assert relative_error(layer(x), floats(x)) > 1e-3
    x.requires_grad_()
    actual, expected = (torch.autograd.grad(module(x).square().sum(), x)[0] for module in (layer, floats))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("kind", ["linear", "3x3"])
def test_fp8_stays_fp8(kind, device):
    layer, floats, x = prepared(kind, device, format="fp8")
    assert 0.02 < relative_error(layer(x), floats(x)) < 0.06
    for write in WRITES.values():
        write(layer, floats.weight.clone())
        assert layer.weight.int8.values.dtype == torch.float8_e4m3fn
        assert relative_error(layer(x), floats(x)) < 0.06


def test_autocast(device):
    layer, floats, x = prepared("linear", device)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x)
    assert y.dtype == torch.bfloat16
    assert relative_error(y, floats(x)) < 0.02


WRITES = {
    "copy_": lambda layer, new: layer.weight.copy_(new),
    "data.copy_": lambda layer, new: layer.weight.data.copy_(new),
    "data =": lambda layer, new: setattr(layer.weight, "data", new),
    "parameter": lambda layer, new: setattr(layer, "weight", nn.Parameter(new)),
    "load": lambda layer, new: layer.load_state_dict({"weight": new}, strict=False),
    "assign": lambda layer, new: layer.load_state_dict({"weight": new}, strict=False, assign=True),
    "slice": lambda layer, new: layer.weight.data.__setitem__(slice(None), new),
    "halves": lambda layer, new: [part.copy_(half) for part, half in zip(layer.weight.chunk(2), new.chunk(2))],
    "view of a view": lambda layer, new: layer.weight.data.transpose(0, 1)[:].copy_(new.transpose(0, 1)),
    "in place": lambda layer, new: layer.weight.data.zero_().addcmul_(new, torch.ones_like(new)),
    "state": lambda layer, new: layer.state_dict()["weight"].copy_(new),
    "state's data": lambda layer, new: layer.state_dict()["weight"].data.view(-1)[:].copy_(new.flatten()),
    "state's slice": lambda layer, new: layer.state_dict()["weight"].__setitem__(slice(None), new),
    "all states": lambda layer, new: torch._foreach_copy_([layer.state_dict()["weight"]], [new]),
    "out": lambda layer, new: torch.mul(new, 1, out=layer.weight),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_new_floats_are_quantized_and_a_compiled_layer_follows(write, mode, device):
    layer, floats, x = prepared(device=device)
    compiled = od.oneflow_compile(layer)
    gain = layer.weight.int8.gain
    compiled(x)
    floats.reset_parameters()
    layer.bias.copy_(floats.bias)
    with mode():
        WRITES[write](layer, floats.weight.clone())
    assert isinstance(layer.weight, nn.Parameter)
    assert layer.weight.int8.gain is gain
    assert not layer.weight.int8.values.is_inference()
    assert relative_error(layer(x), floats(x)) < 0.02
    torch.testing.assert_close(compiled(x), layer(x))


def test_a_view_reads_and_writes_the_weight(device):
    layer, *_ = prepared(device=device)
    row = layer.weight[0]
    expected = layer.weight.floats()
    layer.weight.data[:, :4].zero_()
    layer.weight.data[1] *= 2
    expected[:, :4] = 0
    expected[1] *= 2
    assert relative_error(layer.weight.floats(), expected) < 0.01
    assert row.tolist() == layer.weight.floats()[0].tolist()


def test_data_that_was_set_aside_can_be_put_back():
    layer, *_ = prepared()
    before = contents(layer)
    kept = layer.weight.data
    assert kept.int8 is layer.weight.detach().int8 is layer.weight.int8
    layer.weight.data = torch.randn(24, 32, 3, 3)
    layer.weight.data = kept
    assert contents(layer) == before


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_deltas_come_out_in_any_order(order, device):
    layer, *_ = prepared(device=device)
    before = contents(layer)
    deltas = torch.randn(3, 24, 32, 3, 3, device=device) * 0.01
    for delta in deltas:
        layer.weight.data += delta
    assert contents(layer) != before
    layer.cpu()
    for index in order:
        layer.weight.data -= deltas[index].cpu().half()
    assert contents(layer) == before


def test_deltas_that_are_never_subtracted_take_bounded_memory():
    layer, *_ = prepared()
    before = layer.weight.floats()
    deltas = torch.randn(3 * MAX_DELTAS, 24, 32, 3, 3) * 0.003
    for delta in deltas:
        layer.weight.data += delta
    assert len(layer.weight.history.fused.deltas) == MAX_DELTAS
    assert relative_error(layer.weight.floats(), before + deltas.sum(0)) < 0.02
    for delta in deltas:
        layer.weight.data -= delta
    assert relative_error(layer.weight.floats(), before) < 0.002


def test_a_small_delta_is_not_rounded_away(device):
    torch.manual_seed(1)  # seed 0 would generate the weights from the same numbers as the rounding noise
    layer, floats, _ = prepared(device=device)
    before = layer.weight.floats()
    delta = torch.randn_like(floats.weight) * floats.weight.std() * 0.003
    layer.weight.data += delta
    assert (((layer.weight - before) * delta).sum() / delta.square().sum()).item() == pytest.approx(1, abs=0.1)


def test_a_compiled_layer_follows_fusing_and_moving(device):
    layer, floats, x = prepared(device=device)
    compiled = od.oneflow_compile(layer)
    delta = torch.randn_like(floats.weight) * 0.01
    first = compiled(x)
    layer.weight.data += delta
    assert relative_error(compiled(x), first) > 0.1
    torch.testing.assert_close(compiled(x), layer(x))
    compiled.cpu().double().to(device, torch.float32)
    layer.weight.data -= delta
    assert torch.equal(compiled(x), first)
    assert torch.equal(copy.deepcopy(compiled)(x), first)


def test_moving_keeps_the_integers(device):
    layer, *_ = prepared()
    before = contents(layer)
    weight = layer.weight
    layer.to(device, torch.bfloat16).to(memory_format=torch.channels_last)
    assert layer.weight is weight
    assert weight.dtype == torch.bfloat16
    assert {t.device.type for t in (weight, weight.int8.values, weight.int8.scale, weight.int8.gain)} == {device.type}
    with torch.inference_mode():
        layer.to("cpu", torch.float32)
    assert (weight.device.type, weight.dtype, contents(layer)) == ("cpu", torch.float32, before)


def pickled(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_equal_and_separate(duplicate):
    layer, _, x = prepared()
    twin = duplicate(layer)
    before = layer(x)
    layer.weight.zero_()
    assert isinstance(twin.weight, QuantizedWeight)
    assert isinstance(twin.weight, nn.Parameter)
    assert torch.equal(twin.state_dict()["weight"], twin.weight.floats())
    assert torch.equal(twin(x), before)


def test_copies_of_a_state_are_plain_and_separate():
    layer, floats, _ = prepared()
    state = layer.state_dict()
    before = contents(layer)
    torch.save(state, file := io.BytesIO())
    floats.load_state_dict(state, assign=True)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    copies = [loaded["weight"], copy.deepcopy(state)["weight"], state["weight"].clone(), floats.weight.data]
    assert type(floats.weight) is nn.Parameter
    for weight in copies:
        assert type(weight) is torch.Tensor
        assert torch.equal(weight, layer.weight.floats())
        weight.zero_()
    assert contents(layer) == before


def test_a_saved_model_is_a_float_model(tmp_path):
    int8_unet().save_pretrained(tmp_path)
    loaded = diffusers.UNet2DConditionModel.from_pretrained(tmp_path)
    assert not int8_layers(loaded)
    assert relative_error(step(loaded), step(models.unet())) < 0.03


def test_model_offload(device):
    unet = int8_unet(device)
    expected = step(unet)
    layers = int8_layers(unet)
    _, hook = accelerate.cpu_offload_with_hook(unet, device)
    for _ in range(2):
        assert torch.equal(step(unet), expected)
        hook.offload()
        assert {unet.get_submodule(name).weight.int8.values.device.type for name in layers} == {"cpu"}


def test_sequential_offload_runs_on_the_rounded_floats(device):
    layer, floats, x = prepared(device=device)
    floats.load_state_dict(layer.state_dict())
    accelerate.cpu_offload(layer, device)
    for _ in range(2):
        torch.testing.assert_close(layer(x), floats(x))


def with_lora(unet, **options):
    torch.manual_seed(2)
    targets = ["to_q", "attn1.to_v", "conv1", "proj_in"]
    unet.add_adapter(peft.LoraConfig(r=4, lora_alpha=1, target_modules=targets, init_lora_weights=False, **options))
    return unet


def projection(actual, expected):
    return ((actual * expected).sum() / expected.square().sum()).item()


@pytest.mark.parametrize("safe", [False, True])
def test_lora_loads_fuses_unfuses_and_unloads(safe, device):
    unet = int8_unet(device)
    layers = int8_layers(int8_unet())
    effect = (step(with_lora(models.unet())) - step(models.unet())).to(device)
    plain = step(unet)
    adapted = step(with_lora(unet.cpu()).to(device))
    assert projection(adapted - plain, effect) == pytest.approx(1, abs=0.1)
    unet.fuse_lora(safe_fusing=safe)
    assert projection(step(unet) - plain, effect) == pytest.approx(1, abs=0.1)
    unet.unfuse_lora()
    assert torch.equal(step(unet), adapted)
    unet.unload_lora()
    assert torch.equal(step(unet), plain)
    assert int8_layers(unet) == layers


def test_safe_fusing_refuses_nan():
    unet = with_lora(int8_unet())
    layer = unet.down_blocks[0].resnets[0].conv1
    before = contents(layer)
    layer.lora_A["default"].weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaNs detected"):
        unet.fuse_lora(safe_fusing=True)
    assert contents(layer) == before


def test_dora_fuses():
    unet = with_lora(int8_unet(), use_dora=True)
    expected = step(with_lora(models.unet(), use_dora=True))
    assert relative_error(step(unet), expected) < 0.05
    unet.fuse_lora()
    assert relative_error(step(unet), expected) < 0.05
