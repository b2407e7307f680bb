"""Ranks layers by what rounding them does to the denoiser's output, for one sample of one step a layer."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from tqdm.auto import tqdm

from onediff_sd.kernels.jit.launch import precompile
from onediff_sd.quant.selection import Layer, layers_of

Call = tuple[Any, ...]  # a denoiser's args and kwargs

PROBE = 0.1  # of a layer's output; a smaller error is magnified to this, to stand out from float16's own noise
AT_ONCE = 8  # layers, each in a sample of its own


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

    def __init__(self, floats: nn.Module, rounded: nn.Module, names: Iterable[str], step: int) -> None:
        """Layers are ranked by that `step` of the first image, or by the last if there are not so many."""
        self.products: Counter[str] = Counter()  # multiply-adds, of every Linear and Conv2d
        self._floats, self._rounded, self._layers = floats, rounded, layers_of(floats)
        twins = layers_of(rounded)
        self._twins = {name: twins[name] for name in names}
        self._squares: dict[str, Tensor] = {}  # of each layer's error and of its output
        self._calls, self._kept_step = 0, step

    def watch(self, run: Callable[[], Any]) -> Any:
        with contextlib.ExitStack() as hooks, torch.no_grad():
            hooks.enter_context(self._floats.register_forward_pre_hook(self._keep_call, with_kwargs=True))
            for name, layer in self._layers.items():
                hooks.enter_context(layer.register_forward_hook(functools.partial(self._compare, name)))
            return run()

    @torch.no_grad()
    def harms(self) -> dict[str, Harm]:
        """Of the layers that ran, in that order."""
        names, harms = list(self._squares), {}
        self._build_kernels(self._copies(1))
        expected = self._step()
        for at in tqdm(range(0, len(names), AT_ONCE), "Ranking", unit="step"):
            errors = {name: _ratio(*self._squares[name].sqrt()) for name in names[at : at + AT_ONCE]}
            with contextlib.ExitStack() as hooks:
                for sample, (name, error) in enumerate(errors.items()):
                    disturb = functools.partial(_disturb, self._twins[name], sample, max(error, PROBE))
                    hooks.enter_context(self._layers[name].register_forward_hook(disturb))
                for (name, error), before, after in zip(errors.items(), expected, self._step()):
                    harms[name] = Harm(error, _ratio(_norm(after - before), _norm(before)) / max(error, PROBE))
        return harms

    def _keep_call(self, module: nn.Module, *call: Any) -> None:
        if self._calls == 0:
            self._build_kernels(_with_tensors(call, Tensor.detach))
        if self._calls <= self._kept_step:
            self._call = _with_tensors(call, Tensor.detach)
        self._calls += 1

    def _build_kernels(self, call: Call) -> None:
        """Side by side, where the layers would build theirs one after another."""
        with precompile():
            self._rounded(*call[0], **call[1])

    def _compare(self, name: str, layer: Layer, args: tuple[Tensor, ...], output: Tensor) -> None:
        self.products[name] += output.numel() * layer.weight.shape[1:].numel()
        if name in self._twins:
            now = torch.stack([_norm(self._twins[name](*args) - output), _norm(output)]) ** 2
            self._squares[name] = self._squares.get(name, 0) + now

    def _step(self) -> Tensor:
        args, kwargs = self._copies(AT_ONCE)
        return self._floats(*args, **kwargs)[0].float()

    def _copies(self, count: int) -> Call:
        """The kept call, for so many copies of its last sample: with guidance, one that has a prompt."""
        batch = len(next(x for x in pytree.tree_leaves(self._call) if isinstance(x, Tensor)))
        return _with_tensors(self._call, lambda x: torch.cat([x[-1:]] * count) if x.shape[:1] == (batch,) else x)


def _with_tensors(call: Call, change: Callable[[Tensor], Tensor]) -> Call:
    """Its lists are new ones too, since a UNet empties that of a T2I-Adapter."""
    return pytree.tree_map_only(Tensor, change, call)


def _disturb(twin: Layer, sample: int, probe: float, layer: Layer, args: tuple[Tensor, ...], output: Tensor) -> None:
    """Adds the twin's error, scaled to the probe's size, to one sample of the layer's output."""
    own = output.tensor_split(AT_ONCE)[sample]
    error = (twin(args[0].tensor_split(AT_ONCE)[sample]) - own).float()
    own += error * (probe * _norm(own) / _norm(error).clamp_min(1e-12))


def _ratio(error: Tensor, whole: Tensor) -> float:
    """An overflow counts as an error as large as the whole."""
    return (error / whole.clamp_min(1e-30)).nan_to_num(1, posinf=1).item()


def _norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dtype=torch.float32)
