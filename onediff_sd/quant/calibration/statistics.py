"""Runs a pipeline, watches its denoiser's inputs, and chooses each layer's scales and smoothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from onediff_sd.errors import OneDiffError
from onediff_sd.quant.calibration.file import Calibration, LayerCalibration, Vector
from onediff_sd.quant.calibration.runs import calls_for, twin_of
from onediff_sd.quant.calibration.smoothquant import largest_along, smoothing
from onediff_sd.quant.dataflow import trace
from onediff_sd.quant.selection import Layer, channel_axis, denoiser_of, layers_of
from onediff_sd.utils.types import Kwargs

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline


def calibrate(pipe: DiffusionPipeline, **call_kwargs: object) -> Calibration:
    """Call the pipeline with `call_kwargs` and measure it. The pipeline is left as it was.

    By default it takes 20 steps from seed 0, and a text pipeline gets the shipped prompts.
    """
    denoiser_of(pipe)  # refuses what is no pipeline
    return calibrate_calls(pipe, calls_for(pipe, call_kwargs))


def calibrate_calls(pipe: DiffusionPipeline, calls: list[Kwargs]) -> Calibration:
    twin = twin_of(pipe)

    def run() -> None:
        for arguments in tqdm(calls, "Calibrating", unit="run"):
            twin(**arguments)

    return measure(denoiser_of(pipe), run)


def measure(module: nn.Module, run: Callable[[], object]) -> Calibration:
    """The calibration for the inputs that `module` gets during `run()`. Layers that never run stay 16-bit."""
    inputs = {name: InputStatistics() for name in layers_of(module)}
    with contextlib.ExitStack() as hooks:
        for name, layer in layers_of(module).items():
            hooks.enter_context(layer.register_forward_pre_hook(inputs[name].observe))
        dataflow = trace(module, run)
    entries: dict[str, LayerCalibration] = {}
    for readers in dataflow.suitable_readers():
        ranges = [largest for name in readers.layers if (largest := inputs[name].largest) is not None]
        if not ranges:
            continue
        shared = torch.stack(ranges).amax(0)
        for name, line in lines_for(readers.layers, shared, input_scale=shared.max().item() / 127).items():
            entries[name] = line if line.smoothing is None else replace(line, input_means=inputs[name].means())
    return in_module_order(module, entries)


class InputStatistics:
    """Of each input channel of one layer, over all its calls so far."""

    def __init__(self) -> None:
        self.largest: Tensor | None = None  # magnitude
        self._sums: Tensor | None = None  # only where bias correction reads them: convolutions wider than 1x1
        self._rows = 0

    def observe(self, layer: Layer, args: tuple[Tensor, ...]) -> None:
        if not (args and args[0].numel()):
            return
        rows = args[0][None].movedim(channel_axis(layer), -1)
        leading = list(range(rows.ndim - 1))
        largest = torch.linalg.vector_norm(rows, torch.inf, leading).float()
        self.largest = largest if self.largest is None else torch.maximum(self.largest, largest)
        if layer.weight.shape[2:].numel() > 1:
            sums = rows.sum(leading, dtype=torch.float32)
            self._sums = sums if self._sums is None else self._sums + sums
            self._rows += rows.shape[:-1].numel()

    def means(self) -> Vector | None:
        return None if self._sums is None else (self._sums / self._rows).cpu().numpy()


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
