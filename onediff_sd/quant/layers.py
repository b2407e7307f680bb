"""Applies a calibration to a denoiser whose weights are stored as int8, as integer-valued floats or as floats."""

import copy
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onediff_sd.compiler.weights import acts_on_its_own
from onediff_sd.errors import CalibrationError, OneDiffError, notice_once
from onediff_sd.kernels.int8 import FP8, MIN_SCALE, Int8Weight, along, check_format
from onediff_sd.quant.calibration.file import Calibration, LayerCalibration
from onediff_sd.quant.calibration.four_columns import can_be_checked, checked_lines, notice_far_off
from onediff_sd.quant.derived_layers import keep_8_bits_when_fused
from onediff_sd.quant.selection import Layer, layers_of, require_own_weights, without_adapters
from onediff_sd.quant.weights.rounding import laid_out, round_weight
from onediff_sd.quant.weights.tensor import QuantizedWeight, install, ordinary_tensors

FORMATS = {"int8": torch.int8, "fp8": FP8}

# OneDiff's scripts replace a layer at a time, so all of a model's are checked at the first, while they are floats.
_checked_models: weakref.WeakKeyDictionary[nn.Module, dict[str, LayerCalibration | None]] = weakref.WeakKeyDictionary()


def completed(denoiser: nn.Module, calibration: Calibration) -> Calibration:
    """A four-column file is checked against float, and its float layers smoothed. Any other is complete.

    Integer weights are scaled back to floats for that check. They are still found to be integers afterwards.
    """
    lines = calibration.layers
    if any(line.smoothing is not None for line in lines.values()) or not can_be_checked(denoiser):
        return calibration
    restore_floats(denoiser, calibration)
    checked = lines | checked_lines(denoiser, lines, _integer_lines(denoiser, calibration))
    far_off = [name for name, line in checked.items() if line is None]
    if far_off:
        notice_far_off(far_off)
    return replace(calibration, layers={name: line for name, line in checked.items() if line is not None})


def quantize_module(denoiser: nn.Module, calibration: Calibration, format: str = "int8") -> None:
    """Every layer is dynamic: it measures its input at run time, and so never clips it."""
    layers = _checked_layers(denoiser, calibration)
    devices = {layer.weight.device for layer in layers.values()}
    dtype = format_dtype(format_for(denoiser, calibration, format), *devices)
    for name, layer in layers.items():
        install(layer, _quantized(denoiser, layer, calibration.layers[name], dtype=dtype))
    keep_8_bits_when_fused(denoiser)


def quantized_copy(denoiser: nn.Module, calibration: Calibration, format: str = "int8") -> nn.Module:
    """An 8-bit denoiser that shares all its other parameters with this one."""
    twin = copy.deepcopy(denoiser, memo={id(parameter): parameter for parameter in denoiser.parameters()})
    quantize_module(twin, calibration, format)
    return twin


def format_for(denoiser: nn.Module, calibration: Calibration, wanted: str) -> str:
    """A model that is stored as integers runs in int8, whatever is wanted."""
    if wanted != "fp8" or not _integer_lines(denoiser, calibration):
        return wanted
    notice_once("This model's weights are stored as integers, so it runs in int8: FP8 would round them a second time.")
    return "int8"


def _integer_lines(denoiser: nn.Module, calibration: Calibration) -> dict[str, LayerCalibration]:
    """Those whose layers are rounded already."""
    layers = _checked_layers(denoiser, calibration)
    lines = calibration.layers.items()
    return {name: line for name, line in lines if stored_integers(layers[name].weight, line) is not None}


def format_dtype(format: str, *devices: torch.device) -> torch.dtype:
    """Refuses a format that one of the devices cannot run."""
    if format not in FORMATS:
        raise OneDiffError(f"{format!r} is not an 8-bit format. Choose {' or '.join(FORMATS)}.")
    for device in devices:
        check_format(FORMATS[format], device)
    return FORMATS[format]


def restore_floats(denoiser: nn.Module, calibration: Calibration) -> None:
    """Scale the weights that are stored as integers back to floats."""
    for name, layer in _checked_layers(denoiser, calibration).items():
        if holds_integers(layer.weight):
            _set_floats(denoiser, layer, _scaled(layer.weight, calibration.layers[name]))


def holds_integers(weight: Tensor) -> bool:
    """Weights of only 0 and ±1, as an untrained or identity layer has, are floats."""
    if not weight.is_floating_point():
        return True
    whole = all(torch.equal(part, part.round()) for part in (weight[:1], weight))  # the first row settles most
    return whole and bool(weight.abs().max() > 1)


def integer_layers(denoiser: nn.Module) -> list[str]:
    """Another library's quantized weights, such as GGUF's, bring their own scales."""
    weights = {name: layer.weight for name, layer in layers_of(denoiser).items()}
    plain = {name: weight for name, weight in weights.items() if not (weight.is_meta or acts_on_its_own(weight))}
    return [name for name, weight in plain.items() if holds_integers(weight)]


def enable_load_quantized_model() -> None:
    """Does nothing. OneDiff patches diffusers here to load int8 weights, which diffusers now widens exactly."""


def replace_sub_module_with_quantizable_module(
    module: nn.Module,
    sub_module_name: str,
    sub_calibrate_info: Sequence[Any],
    fake_quant: bool = False,
    static: bool = False,
    nbits: int = 8,
) -> None:
    """Make one layer 8-bit, given `[input scale, input zero point, weight scales]` from its line.

    Float weights are smoothed and checked as those of a four-column file are. `static` uses the input scale instead,
    and measures nothing at run time. `fake_quant` leaves a float layer whose weights are rounded; its input is not.
    `nbits=16` only scales integers back.
    """
    check_bits(nbits)
    name = sub_module_name
    try:
        input_scale, zero_point, scales = sub_calibrate_info[:3]
        entry = LayerCalibration(float(input_scale), int(zero_point), np.array(scales, dtype=np.float32).ravel())
    except (TypeError, ValueError) as problem:
        raise CalibrationError(f"{name} needs [input scale, zero point, weight scales]: {problem}.") from None
    try:
        found = {name: without_adapters(module.get_submodule(name))}
    except AttributeError:
        found = {}
    layer = _checked_layer(name, found, Calibration({name: entry}))
    if nbits == 16:
        if holds_integers(layer.weight):
            _set_floats(module, layer, _scaled(layer.weight, entry))
    elif fake_quant:
        _set_floats(module, layer, _quantized(module, layer, entry, static).floats())
    elif static or stored_integers(layer.weight, entry) is not None:
        install(layer, _quantized(module, layer, entry, static))
    elif line := _checked_lines_of(module).get(name, entry):
        install(layer, _quantized(module, layer, line))
    else:
        notice_far_off([name])
    keep_8_bits_when_fused(module.get_submodule(name.rpartition(".")[0]), recurse=False)


def _checked_lines_of(module: nn.Module) -> dict[str, LayerCalibration | None]:
    if module not in _checked_models:
        layers = layers_of(module)
        plain = all(type(layer.weight) is nn.Parameter and not layer.weight.is_meta for layer in layers.values())
        runs_in_float = plain and can_be_checked(module) and not integer_layers(module)
        _checked_models[module] = checked_lines(module, layers, stored={}) if runs_in_float else {}
    return _checked_models[module]


def check_bits(bits: int) -> None:
    if bits not in (8, 16):
        raise OneDiffError(f"{bits!r} bits are not supported. Choose 8 or 16.")


def _checked_layers(denoiser: nn.Module, calibration: Calibration) -> dict[str, Layer]:
    layers = layers_of(denoiser)
    named = {name: _checked_layer(name, layers, calibration) for name in calibration.layers}
    if missing := [name for name in integer_layers(denoiser) if name not in named]:
        raise calibration.mismatch(missing[0], "is stored as integers, but has no line to give their scales")
    return named


def _checked_layer(name: str, modules: Mapping[str, nn.Module], calibration: Calibration) -> Layer:
    layer = modules.get(name)
    entry = calibration.layers[name]
    if not isinstance(layer, Layer):
        raise calibration.mismatch(name, "is not a Linear or Conv2d layer of this model")
    require_own_weights({name: layer})
    outputs, inputs = layer.weight.shape[:2]
    if len(entry.weight_scales) != outputs:
        raise calibration.mismatch(name, f"has {outputs} output channels but {len(entry.weight_scales)} weight scales")
    if entry.smoothing is not None and len(entry.smoothing) != inputs:
        raise calibration.mismatch(name, f"has {inputs} input channels but {len(entry.smoothing)} smoothing factors")
    if entry.input_means is not None and len(entry.input_means) != inputs:
        raise calibration.mismatch(name, f"has {inputs} input channels but {len(entry.input_means)} input means")
    if holds_integers(layer.weight) and (layer.weight.min() < -128 or layer.weight.max() > 127):
        raise calibration.mismatch(name, "holds integers outside -128 to 127")
    return layer


@ordinary_tensors()
def _quantized(
    denoiser: nn.Module, layer: Layer, entry: LayerCalibration, static: bool = False, dtype: torch.dtype = torch.int8
) -> QuantizedWeight:
    weight: Tensor = layer.weight
    static = static and entry.has_input_range
    step = entry.input_scale if static else 1.0
    gain = torch.full((weight.shape[1],), 1 / step, dtype=torch.float32, device=weight.device)
    integers = stored_integers(weight, entry)
    if integers is not None:  # not smoothed, since that would round them a second time
        scale = (torch.tensor(entry.weight_scales, device=weight.device) * step).clamp_min(MIN_SCALE)
        int8 = laid_out(Int8Weight(integers, scale, gain, static))
    else:
        if entry.smoothing is not None:
            gain = (1 / (torch.tensor(entry.smoothing) * step)).to(gain)
        means = None if entry.input_means is None else torch.tensor(entry.input_means, device="cpu")
        int8 = round_weight(weight, gain, static, dtype, means)
    return QuantizedWeight.holding(int8, _float_dtype(denoiser, layer))


@ordinary_tensors()
def stored_integers(weight: Tensor, entry: LayerCalibration) -> Tensor | None:
    """The int8 values of a weight that was rounded to the line's scales, whether or not it was scaled back since."""
    if holds_integers(weight):
        return weight.to(torch.int8, copy=True)
    scales = along(torch.tensor(entry.weight_scales, device=weight.device), 0, weight)
    for rows in (slice(1), slice(None)):  # the first row settles most
        integers = (weight[rows] / scales[rows]).nan_to_num().round().clamp(-128, 127)
        if not torch.equal((integers * scales[rows]).to(weight.dtype), weight[rows]):
            return None
    return integers.to(torch.int8) if integers.any() else None  # zeros fit any scales


@ordinary_tensors()
def _scaled(integers: Tensor, entry: LayerCalibration) -> Tensor:
    return integers * along(torch.tensor(entry.weight_scales, device=integers.device), 0, integers)


@ordinary_tensors()
def _set_floats(denoiser: nn.Module, layer: Layer, floats: Tensor) -> None:
    layer.weight = nn.Parameter(floats.to(_float_dtype(denoiser, layer), copy=True), layer.weight.requires_grad)


def _float_dtype(denoiser: nn.Module, layer: Layer) -> torch.dtype:
    dtypes = (p.dtype for module in (layer, denoiser) for p in module.parameters() if p.is_floating_point())
    return next(dtypes, torch.get_default_dtype())
