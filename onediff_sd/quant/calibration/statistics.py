"""Runs a pipeline, watches its denoiser's inputs, and chooses each layer's scales and smoothing."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary
from tqdm.auto import tqdm

from onediff_sd.errors import OneDiffError
from onediff_sd.quant.calibration.file import Calibration, LayerCalibration
from onediff_sd.quant.calibration.runs import calls_for, twin_of
from onediff_sd.quant.calibration.smoothquant import largest_along, smoothing
from onediff_sd.quant.selection import (
    Layer,
    denoiser_of,
    layers_of,
    require_own_weights,
    suits_8_bits,
)


def calibrate(pipe: Any, **call_kwargs: Any) -> Calibration:
    """Call the pipeline with `call_kwargs` and measure it. The pipeline is left as it was.

    By default it takes 20 steps from seed 0, and a text pipeline gets the shipped prompts.
    """
    denoiser_of(pipe)  # refuses what is no pipeline
    return calibrate_calls(pipe, calls_for(pipe, call_kwargs))


def calibrate_calls(pipe: Any, calls: list[dict[str, Any]]) -> Calibration:
    denoiser, twin = denoiser_of(pipe), twin_of(pipe)

    def run() -> None:
        for arguments in tqdm(calls, "Calibrating", unit="run"):
            twin(**arguments)

    return measure(denoiser, run)


def measure(denoiser: nn.Module, run: Callable[[], object]) -> Calibration:
    """The calibration for the inputs that `denoiser` gets during `run()`. Layers that never run stay 16-bit."""
    layers = {name: layer for name, layer in layers_of(denoiser).items() if suits_8_bits(denoiser, name, layer)}
    require_own_weights(layers)
    ranges = InputRanges()
    with contextlib.ExitStack() as hooks, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(functools.partial(ranges.observe, name)))
        run()
    if not ranges.largest:
        raise OneDiffError(f"No layer of this {type(denoiser).__name__} that suits 8 bits ran while calibrating.")
    entries: dict[str, LayerCalibration] = {}
    for names in ranges.sharing_an_input():
        largest = torch.stack([ranges.largest[name] for name in names]).amax(0)
        entries |= _calibrated({name: layers[name] for name in names}, largest)
    return Calibration({name: entries[name] for name in layers if name in entries})


class InputRanges:
    """The largest magnitude and the mean square so far in each input channel of each layer."""

    def __init__(self) -> None:
        self.largest: dict[str, Tensor] = {}
        self._first_reader = WeakTensorKeyDictionary()  # of each input that is still alive
        self._input_of: dict[str, tuple[str, int]] = {}

    def observe(self, name: str, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        x, axis = args[0], -3 if isinstance(layer, nn.Conv2d) else -1
        if x.numel():
            rows, leading = x[None].movedim(axis, -1), list(range(x.ndim))
            now = torch.linalg.vector_norm(rows, torch.inf, leading).float()
            self.largest[name] = torch.maximum(self.largest.get(name, now), now)
            self._input_of[name] = self._first_reader.setdefault(x, name), axis

    def sharing_an_input(self) -> list[list[str]]:
        groups = defaultdict(list)
        for name, source in self._input_of.items():
            groups[source].append(name)
        return list(groups.values())


def _calibrated(layers: dict[str, Layer], largest: Tensor) -> dict[str, LayerCalibration]:
    """For layers that read one input, whose channels reach `largest`. They share its scale and smoothing."""
    scales = {name: largest_along(layer.weight, 0) / 127 for name, layer in layers.items()}
    if not all(values.isfinite().all() for values in (largest, *scales.values())):
        raise OneDiffError(
            f"{next(iter(layers))} met NaN or infinite values while calibrating. "
            "If the model overflows in float16, calibrate it in bfloat16 or float32."
        )
    input_scale = largest.max().item() / 127
    factors = smoothing(largest, [layer.weight for layer in layers.values()])
    return {name: LayerCalibration(input_scale, 0, own.numpy(), factors) for name, own in scales.items()}
