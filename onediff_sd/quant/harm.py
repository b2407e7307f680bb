"""Ranks layers by what rounding them does to the denoiser's output, for one denoiser step a layer."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from onediff_sd.quant.runs import STEPS
from onediff_sd.quant.selection import Layer, layers_of

PROBE = 0.1  # of a layer's output; a smaller error is magnified to this, to stand out from float16's own noise


@dataclass(frozen=True)
class Harm:
    error: float  # of the layer's own output, relative, over all steps
    sensitivity: float  # the share of such an error that reaches the denoiser's output

    @property
    def size(self) -> float:
        """The relative error of one step if this layer alone ran at 8 bits."""
        return self.error * self.sensitivity


class Comparison:
    """Gives each 8-bit layer of `rounded` the inputs that the same layer of `floats` gets."""

    def __init__(self, floats: nn.Module, rounded: nn.Module, names: Iterable[str]) -> None:
        self.products: Counter[str] = Counter()  # multiply-adds, of every Linear and Conv2d
        self._floats, self._layers = floats, layers_of(floats)
        twins = layers_of(rounded)
        self._twins = {name: twins[name] for name in names}
        self._squares: dict[str, Tensor] = {}  # of each layer's error and of its output
        self._calls = 0

    def watch(self, run: Callable[[], Any]) -> Any:
        with contextlib.ExitStack() as hooks, torch.no_grad():
            hooks.enter_context(self._floats.register_forward_pre_hook(self._keep_call, with_kwargs=True))
            for name, layer in self._layers.items():
                hooks.enter_context(layer.register_forward_hook(functools.partial(self._compare, name)))
            return run()

    @torch.no_grad()
    def harms(self) -> dict[str, Harm]:
        """Of the layers that ran, in that order."""
        expected, harms = self._step(), {}
        for name in tqdm(list(self._squares), "Ranking", unit="layer"):
            error = _ratio(*self._squares[name].sqrt())
            probe = max(error, PROBE)
            with self._layers[name].register_forward_hook(functools.partial(_disturb, self._twins[name], probe)):
                harms[name] = Harm(error, _ratio(_norm(self._step() - expected), _norm(expected)) / probe)
        return harms

    def _keep_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._calls += 1
        if self._calls <= STEPS // 2:  # by default, the middle of the first picture
            self._arguments = args, kwargs

    def _compare(self, name: str, layer: Layer, args: tuple[Tensor, ...], output: Tensor) -> None:
        self.products[name] += output.numel() * layer.weight.shape[1:].numel()
        if name in self._twins:
            now = torch.stack([_norm(self._twins[name](*args) - output), _norm(output)]) ** 2
            self._squares[name] = self._squares.get(name, 0) + now

    def _step(self) -> Tensor:
        args, kwargs = self._arguments
        return self._floats(*args, **kwargs)[0].float()


def _disturb(twin: Layer, probe: float, layer: Layer, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """The layer's output with its twin's error, scaled to the probe's size."""
    error = (twin(*args) - output).float()
    return (output + error * (probe * _norm(output) / _norm(error).clamp_min(1e-12))).to(output.dtype)


def _ratio(error: Tensor, whole: Tensor) -> float:
    """An overflow counts as an error as large as the whole."""
    return (error / whole.clamp_min(1e-30)).nan_to_num(1, posinf=1).item()


def _norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dtype=torch.float32)
