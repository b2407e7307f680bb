"""Runs a pipeline, watches its denoiser's inputs, and chooses each layer's scales and smoothing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from onediff_sd.errors import OneDiffError
from onediff_sd.quant.calibration.file import Calibration, LayerCalibration
from onediff_sd.quant.calibration.runs import calls_for, twin_of
from onediff_sd.quant.calibration.smoothquant import largest_along, smoothing
from onediff_sd.quant.dataflow import trace
from onediff_sd.quant.selection import Layer, channel_axis, denoiser_of, layers_of

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline


def calibrate(pipe: DiffusionPipeline, **call_kwargs: Any) -> Calibration:
    """Call the pipeline with `call_kwargs` and measure it. The pipeline is left as it was.

    By default it takes 20 steps from seed 0, and a text pipeline gets the shipped prompts.
    """
    denoiser_of(pipe)  # refuses what is no pipeline
    return calibrate_calls(pipe, calls_for(pipe, call_kwargs))


def calibrate_calls(pipe: DiffusionPipeline, calls: list[dict[str, Any]]) -> Calibration:
    twin = twin_of(pipe)

    def run() -> None:
        for arguments in tqdm(calls, "Calibrating", unit="run"):
            twin(**arguments)

    return measure(denoiser_of(pipe), run)


def measure(module: nn.Module, run: Callable[[], object]) -> Calibration:
    """The calibration for the inputs that `module` gets during `run()`. Layers that never run stay 16-bit."""
    ranges: dict[str, Tensor] = {}
    with contextlib.ExitStack() as hooks:
        for name, layer in layers_of(module).items():
            hooks.enter_context(layer.register_forward_pre_hook(functools.partial(_widen, ranges, name)))
        dataflow = trace(module, run)
    entries: dict[str, LayerCalibration] = {}
    for readers in dataflow.suitable_readers():
        seen = [ranges[name] for name in readers.layers if name in ranges]
        if seen:
            largest = torch.stack(seen).amax(0)
            entries |= lines_for(readers.layers, largest, input_scale=largest.max().item() / 127)
    return in_module_order(module, entries)


def lines_for(layers: Mapping[str, Layer], input_ranges: Tensor, input_scale: float) -> dict[str, LayerCalibration]:
    """For layers that read one input, whose channels reach `input_ranges`. They share its smoothing."""
    scales = {name: largest_along(layer.weight, 0) / 127 for name, layer in layers.items()}
    if not all(values.isfinite().all() for values in (input_ranges, *scales.values())):
        raise OneDiffError(
            f"{next(iter(layers))} met NaN or infinite values while calibrating. "
            "If the model overflows in float16, calibrate it in bfloat16 or float32."
        )
    factors = smoothing(input_ranges, [layer.weight for layer in layers.values()])
    return {name: LayerCalibration(input_scale, 0, own.numpy(), factors) for name, own in scales.items()}


def in_module_order(module: nn.Module, entries: Mapping[str, LayerCalibration]) -> Calibration:
    return Calibration({name: entries[name] for name in layers_of(module) if name in entries})


def _widen(ranges: dict[str, Tensor], name: str, layer: Layer, args: tuple[Tensor, ...]) -> None:
    """Keeps the largest magnitude so far in each of the layer's input channels."""
    if args and args[0].numel():
        rows = args[0][None].movedim(channel_axis(layer), -1)
        now = torch.linalg.vector_norm(rows, torch.inf, list(range(rows.ndim - 1))).float()
        ranges[name] = torch.maximum(ranges.get(name, now), now)
