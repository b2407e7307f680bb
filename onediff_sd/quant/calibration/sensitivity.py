"""Ranks layers by what rounding them does to their module's output, for one sample of one call a layer."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from tqdm.auto import tqdm

from onediff_sd.kernels.jit.launch import precompile
from onediff_sd.quant.calibration.attention_rounding import Attend, choosing_attention
from onediff_sd.quant.calibration.file import Calibration
from onediff_sd.quant.dataflow import tensors_in
from onediff_sd.quant.layers import quantized_copy
from onediff_sd.quant.selection import Layer, layers_of
from onediff_sd.utils.types import Args, Kwargs

Call = tuple[Args, Kwargs]  # a module's args and kwargs

PROBE = 0.1  # of a layer's output; a smaller error is magnified to this, to stand out from float16's own noise
AT_ONCE = 8  # layers, each in a sample of its own


@dataclass(frozen=True)
class LayerError:
    own: float  # of the layer's output, relative, over all calls
    passed_on: float  # the share of such an error that reaches the module's output

    @property
    def sensitivity(self) -> float:
        """The relative error of one call of the module, if this layer alone ran at 8 bits."""
        return self.own * self.passed_on


@dataclass(frozen=True)
class Ranking:
    errors: dict[str, LayerError]  # of the calibrated layers that ran, in that order
    multiply_adds: Counter[str]  # of every Linear and Conv2d


class Comparison:
    """Gives an 8-bit twin of each calibrated layer the inputs that the float layer gets."""

    def __init__(self, module: nn.Module, calibration: Calibration, format: str, ranked_call: int = 0) -> None:
        """Layers are ranked by the module's call of that index, or by its last if there are not so many."""
        self._module = module
        self._layers = layers_of(module)
        self._rounded = quantized_copy(module, calibration, format)
        self._twins = {name: twin for name, twin in layers_of(self._rounded).items() if name in calibration.layers}
        self._multiply_adds: Counter[str] = Counter()
        self._squares: dict[str, Tensor] = {}  # of each layer's error and of its output
        self._ranked_call = ranked_call
        self._call_count = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks, torch.no_grad():
            hooks.enter_context(self._module.register_forward_pre_hook(self._keep_call, with_kwargs=True))
            for name, layer in self._layers.items():
                hooks.enter_context(layer.register_forward_hook(functools.partial(self._compare, name)))
            yield

    @torch.no_grad()
    def ranking(self, at_once: int = AT_ONCE) -> Ranking:
        """After `watching`. One call of the module serves `at_once` layers."""
        names = list(self._squares)
        errors = {}
        self._build_kernels(self._copies(1))
        expected = self._outputs(at_once)
        for start in tqdm(range(0, len(names), at_once), "Ranking", unit="step"):
            own_errors = {name: _ratio(*self._squares[name].sqrt()) for name in names[start : start + at_once]}
            with contextlib.ExitStack() as hooks:
                for sample, (name, own) in enumerate(own_errors.items()):
                    disturb = functools.partial(_disturb, self._twins[name], sample, at_once, max(own, PROBE))
                    hooks.enter_context(self._layers[name].register_forward_hook(disturb))
                hooks.enter_context(
                    choosing_attention(self._module, functools.partial(_disturbed, own_errors, at_once))
                )
                disturbed = self._outputs(at_once)
            for (name, own), before, after in zip(own_errors.items(), expected, disturbed):
                errors[name] = LayerError(own, _ratio(_norm(after - before), _norm(before)) / max(own, PROBE))
        return Ranking(errors, self._multiply_adds)

    def _keep_call(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if self._call_count == 0:
            self._build_kernels(_with_tensors((args, kwargs), Tensor.detach))
        if self._call_count <= self._ranked_call:
            self._call = _with_tensors((args, kwargs), Tensor.detach)
        self._call_count += 1

    def _build_kernels(self, call: Call) -> None:
        """Side by side, where the layers would build theirs one after another."""
        args, kwargs = call
        with precompile():
            self._rounded(*args, **kwargs)

    def _compare(self, name: str, layer: Layer, args: tuple[Tensor, ...], output: Tensor) -> None:
        self._multiply_adds[name] += output.numel() * layer.weight.shape[1:].numel()
        if name in self._twins:
            squares = torch.stack([_norm(self._twins[name](*args) - output), _norm(output)]) ** 2
            self._squares[name] = self._squares.get(name, 0) + squares

    def _outputs(self, count: int) -> Tensor:
        """[count, all the values of one sample's outputs]"""
        args, kwargs = self._copies(count)
        outputs = tensors_in(self._module(*args, **kwargs))
        return torch.cat([output.reshape(count, -1).float() for output in outputs], 1)

    def _copies(self, count: int) -> Call:
        """The kept call, for so many copies of its last sample: with guidance, one that has a prompt."""
        batch = len(tensors_in(self._call)[0])
        return _with_tensors(self._call, lambda x: torch.cat([x[-1:]] * count) if x.shape[:1] == (batch,) else x)


def _with_tensors(call: Call, change: Callable[[Tensor], Tensor]) -> Call:
    """Its lists are new ones too, since a UNet empties that of a T2I-Adapter."""
    return pytree.tree_map_only(Tensor, change, call)


def _disturb(
    twin: Layer, sample: int, batch: int, probe: float, layer: Layer, args: tuple[Tensor, ...], output: Tensor
) -> None:
    """Adds the twin's error, scaled to the probe's size, to one sample of the layer's output."""
    own = output.tensor_split(batch)[sample]
    error = (twin(args[0].tensor_split(batch)[sample]) - own).float()
    own += error * (probe * _norm(own) / _norm(error).clamp_min(1e-12))


def _disturbed(
    own_errors: dict[str, float], batch: int, layers: frozenset[str], exact: Attend, rounded: Attend
) -> Tensor:
    """An attention is 8-bit along with these layers, so its error is theirs, and is magnified as their own is."""
    output = exact()
    if layers.isdisjoint(own_errors):
        return output
    errors = (rounded() - output).tensor_split(batch)
    for (name, own), sample, error in zip(own_errors.items(), output.tensor_split(batch), errors):
        if name in layers and own:
            sample.add_(error, alpha=max(own, PROBE) / own)
    return output


def _ratio(error: Tensor, whole: Tensor) -> float:
    """An overflow counts as an error as large as the whole."""
    return (error / whole.clamp_min(1e-30)).nan_to_num(1, posinf=1).item()


def _norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dtype=torch.float32)
