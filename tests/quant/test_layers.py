from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import onediff_sd as od
from onediff_sd.quant.layers import holds_integers, quantize_module, quantized_copy, restore_floats
from tests import models
from tests.models import relative_error
from tests.quant.common import CONV, calibration, int8_layers, int8_unet, step, store_as_integers

STORED = {"floats": None, "integer-valued floats": torch.float32, "int8": torch.int8}


def stored(way):
    """Only every other layer is stored that way."""
    some = dict(list(calibration().layers.items())[::2])
    return store_as_integers(models.unet(), some, STORED[way]) if STORED[way] else models.unet()


def error(unet):
    return relative_error(step(unet).cpu(), step(models.unet()))


@pytest.mark.parametrize("smoothed", [True, False])
@pytest.mark.parametrize("way", STORED)
def test_each_way_of_storing_weights(way, smoothed, device):
    unet = stored(way).to(device)
    quantize_module(unet, calibration() if smoothed else calibration().without_input_ranges())
    assert sorted(int8_layers(unet)) == sorted(calibration().layers)
    assert not any(unet.get_submodule(name).weight.int8.static for name in calibration().layers)
    assert error(unet) < 0.05


@pytest.mark.parametrize("way", STORED)
def test_16_bits_scales_integers_back(way):
    restore_floats(unet := stored(way), calibration())
    assert not int8_layers(unet)
    assert error(unet) < (0.02 if STORED[way] else 1e-9)


@pytest.mark.parametrize("format", ["int8", "fp8"])
@pytest.mark.parametrize("scaled_back", [None, torch.float32, torch.float16, torch.bfloat16])
def test_integers_are_never_rounded_again(scaled_back, format):
    entry = calibration().layers[CONV]
    coarse = od.Calibration({CONV: replace(entry, weight_scales=entry.weight_scales * 2)})
    unet = store_as_integers(models.unet(), coarse.layers)
    expected = unet.get_submodule(CONV).weight.to(torch.int8)
    if scaled_back:
        restore_floats(unet.type(scaled_back), coarse)
    quantize_module(unet, coarse, format)
    int8 = unet.get_submodule(CONV).weight.int8
    assert torch.equal(int8.values, expected)
    assert int8.scale.tolist() == coarse.layers[CONV].weight_scales.tolist()
    assert int8.gain.eq(1).all()


def test_a_layer_of_zeros_is_not_taken_for_integers():
    unet = models.unet()
    nn.init.zeros_(unet.get_submodule(CONV).weight)
    quantize_module(unet, calibration(), "fp8")
    assert unet.get_submodule(CONV).weight.int8.values.dtype == torch.float8_e4m3fn


def test_floats_get_fresh_scales():
    entry = replace(calibration().layers[CONV], smoothing=None)
    unet = models.unet()
    quantize_module(unet, od.Calibration({CONV: replace(entry, weight_scales=entry.weight_scales * 2)}))
    assert unet.get_submodule(CONV).weight.int8.scale.tolist() == pytest.approx(entry.weight_scales.tolist())


def test_zeros_and_ones_are_floats():
    assert not holds_integers(torch.zeros(2, 2))
    assert not holds_integers(torch.eye(2))
    assert not holds_integers(torch.tensor([[2, 3], [2, 0.5]]))


def test_a_zero_point_means_measuring_at_run_time():
    unet = models.unet()
    od.replace_sub_module_with_quantizable_module(unet, CONV, [0.1, 3, [1] * 32], static=True)
    assert not unet.get_submodule(CONV).weight.int8.static
    assert error(unet) < 0.02


def test_quantizing_after_compiling(device):
    compiled = od.oneflow_compile(models.unet().to(device))
    before = step(compiled)
    od.quantize(SimpleNamespace(unet=compiled), calibration())
    assert 1e-3 < relative_error(step(compiled), before) < 0.05


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda c: ["nowhere", *c[1:]], "nowhere is not a Linear or Conv2d"),
        (lambda c: ["conv_norm_out", *c[1:]], "conv_norm_out is not a Linear or Conv2d"),
        (lambda c: [*c[:3], "1,1", c[4]], "conv2 has 32 output channels but 2 weight scales"),
        (lambda c: [*c[:4], "1,1"], "conv2 has 32 input channels but 2 smoothing factors"),
        (lambda c: [*c[:5], "1,1"], "conv2 has 32 input channels but 2 input means"),
    ],
)
def test_a_file_for_another_model_leaves_this_one_untouched(tmp_path, edit, cause):
    path = tmp_path / "other.txt"
    *lines, last = (f"{name} {line}" for name, line in calibration().layers.items())
    path.write_text("\n".join([*lines, " ".join(edit(last.split()))]))
    with pytest.raises(od.CalibrationError, match=f"other.txt, line {len(lines) + 1}: .*{cause}"):
        od.quantize(pipe := SimpleNamespace(unet=models.unet()), path)
    assert not int8_layers(pipe.unet)


@pytest.mark.parametrize("apply", [quantize_module, quantized_copy, restore_floats])
def test_integers_need_a_line(apply):
    unet = store_as_integers(models.unet(), calibration().layers)
    with pytest.raises(od.CalibrationError, match=f"{CONV} is stored as integers, but has no line"):
        apply(unet, od.Calibration({name: entry for name, entry in calibration().layers.items() if name != CONV}))
    assert all(holds_integers(unet.get_submodule(name).weight) for name in calibration().layers)


def test_integers_must_fit_8_bits():
    (unet := models.unet()).get_submodule(CONV).weight.data.fill_(200)
    with pytest.raises(od.CalibrationError, match="outside -128 to 127"):
        quantize_module(unet, calibration())


def test_a_layer_is_not_rounded_twice():
    with pytest.raises(od.OneDiffError, match="already runs at 8 bits"):
        quantize_module(int8_unet(), calibration())


def test_a_module_is_not_a_pipeline():
    with pytest.raises(od.OneDiffError, match="Expected a pipeline"):
        od.quantize(nn.Linear(1, 1), calibration())


@pytest.mark.parametrize("way", STORED)
@pytest.mark.parametrize(
    ("fake", "static", "bits"), [(False, False, 8), (False, True, 8), (True, False, 8), (False, False, 16)]
)
def test_as_onediffs_scripts_do_it(tmp_path, way, fake, static, bits):
    calibration().save(path := tmp_path / "calibrate_info.txt")
    od.enable_load_quantized_model()
    unet = stored(way)
    for name, scale, zero_point, scales, *_ in (line.split(" ") for line in path.read_text().splitlines()):
        info = [float(scale), int(zero_point), [float(x) for x in scales.split(",")]]
        od.replace_sub_module_with_quantizable_module(unet, name, info, fake, static, bits)
    ranges = {name: unet.get_submodule(name).weight.int8.static for name in int8_layers(unet)}
    expected = {name: static and entry.input_scale > 0 for name, entry in calibration().layers.items()}
    assert ranges == ({} if fake or bits == 16 else expected)
    assert 0 < error(unet) < 0.05 or (bits, way, error(unet)) == (16, "floats", 0)


@pytest.mark.parametrize(
    ("name", "info", "bits", "cause"),
    [
        ("nowhere", [0, 0, [1]], 8, "nowhere is not a Linear"),
        (CONV, [0, 0, [1]], 8, "32 output channels but 1 weight"),
        (CONV, [0, 0, [-1] * 32], 8, "a weight scale is -1"),
        (CONV, [0, 0], 8, "needs"),
        (CONV, [0, 0, [1] * 32], 4, "Choose 8 or 16"),
    ],
)
def test_replacing_one_layer_checks_its_arguments(name, info, bits, cause):
    with pytest.raises(od.OneDiffError, match=cause):
        od.replace_sub_module_with_quantizable_module(models.unet(), name, info, False, False, bits)


def test_bias_correction_survives_the_file_and_new_weights(tmp_path):
    calibration().save(tmp_path / "file.txt")
    lines = od.Calibration.load(tmp_path / "file.txt").layers
    assert lines[CONV].input_means.tolist() == calibration().layers[CONV].input_means.tolist()
    corrected = quantized_copy(models.unet(), od.Calibration(lines)).get_submodule(CONV)
    expected = corrected.weight.int8.values.clone()
    plain = quantized_copy(models.unet(), od.Calibration({CONV: replace(lines[CONV], input_means=None)}))
    assert not torch.equal(plain.get_submodule(CONV).weight.int8.values, expected)
    floats = models.unet().get_submodule(CONV).state_dict()
    for assign in (False, True):
        corrected.load_state_dict(models.fine_tuned(corrected), assign=assign)
        corrected.load_state_dict(floats, assign=assign)
        assert torch.equal(corrected.weight.int8.values, expected)
