"""8 bits for a model that nobody calibrated: scales from its weights alone, and a check against float.

The calls that are checked decide only which layers stay at 16 bits, never a scale.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onediff_sd.kernels.int8 import Int8Weight
from onediff_sd.kernels.quantize import reference as quantize_reference
from onediff_sd.quant.calibration.file import Calibration, LayerCalibration
from onediff_sd.quant.calibration.statistics import in_module_order, lines_for
from onediff_sd.quant.dataflow import Readers, eagerly, trace
from onediff_sd.quant.selection import Layer, channel_axis, layers_of

MAX_ERROR = 0.05  # of a layer's output. Rounding both operands usually costs 0.01 to 0.02.


def plan_without_calibration(module: nn.Module, run: Callable[[], object]) -> Calibration:
    """The layers that suit 8 bits, less those that are far from float. The module is left as it was.

    `run()` makes one or more float calls of `module`. It is called twice.
    """
    return plan_for(module, trace(module, run).suitable_readers(), run, stored={})


def plan_for(
    module: nn.Module, groups: Iterable[Readers], run: Callable[[], object], stored: Mapping[str, LayerCalibration]
) -> Calibration:
    """Layers that share an input stay or go together. Those `stored` as integers keep these lines, unsmoothed."""
    smoothed = (lines_for(readers.layers, _expected_ranges(readers), input_scale=0) for readers in groups)
    lines = [{name: stored.get(name, line) for name, line in group.items()} for group in smoothed]
    errors = layer_errors(module, {name: line for group in lines for name, line in group.items()}, run)
    close = [group for group in lines if all(errors.get(name, torch.inf) <= MAX_ERROR for name in group)]
    return in_module_order(module, {name: line for group in close for name, line in group.items()})


def _expected_ranges(readers: Readers) -> Tensor:
    """Of the input's channels, by the parameters of the norm that feeds it. They are all alike without one."""
    channels = next(iter(readers.layers.values())).weight.shape[1]
    bounds = readers.origin.bounds
    if bounds is None or bounds.shape[1] != channels:
        return torch.ones(channels)
    return bounds.abs().amax(0)


def layer_errors(module: nn.Module, lines: dict[str, LayerCalibration], run: Callable[[], object]) -> dict[str, float]:
    """Each layer's relative error at 8 bits, in its worst call, given the inputs that it gets in float."""
    errors: dict[str, Tensor] = {}

    def compare(name: str, layer: Layer, args: tuple[Tensor, ...]) -> None:
        if args[0].numel():
            error = _rounding_error(layer, lines[name], args[0])
            errors[name] = torch.maximum(errors.get(name, error), error)

    layers = layers_of(module)
    with contextlib.ExitStack() as hooks, eagerly():
        for name in lines:
            hooks.enter_context(layers[name].register_forward_pre_hook(functools.partial(compare, name)))
        run()
    return {name: error.item() for name, error in errors.items()}


def _rounding_error(layer: Layer, line: LayerCalibration, x: Tensor) -> Tensor:
    """Simulated in float32, so that no kernel is built for shapes that may never come again."""
    x = x.float()
    weight = layer.weight.to(x)
    gain = x.new_ones(weight.shape[1]) if line.smoothing is None else 1 / x.new_tensor(line.smoothing)
    int8 = Int8Weight.from_float(weight, gain, static=False)
    axis = channel_axis(layer)
    mixes_pixels = weight.shape[2:].numel() > 1
    rounded = quantize_reference(x.movedim(axis, -1), int8, per_sample=mixes_pixels).dequantize() / gain

    apply = layer._conv_forward if isinstance(layer, nn.Conv2d) else F.linear
    with torch.autocast(x.device.type, enabled=False):
        expected = apply(x, weight, None)
        actual = apply(rounded.movedim(-1, axis), int8.dequantize(), None)
    return (actual - expected).norm() / expected.norm().clamp_min(torch.finfo(x.dtype).tiny)
