"""A second model over the first one's weights, which can be rounded to 8 bits as they go to the GPU."""

import copy
from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor, nn

from onediff_sd.compiler.module import Module
from onediff_sd.quant.calibration.data_free import plan_without_calibration
from onediff_sd.quant.selection import Layer, layers_of
from onediff_sd.quant.weights.rounding import round_weight
from onediff_sd.quant.weights.tensor import QuantizedWeight, ordinary_tensors


def copy_sharing_weights(model: Module) -> Module:
    """Its parameters are its own objects, so moving or replacing them leaves `model` as it is."""
    aliases = {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in model.parameters()}
    return copy.deepcopy(model, aliases)


class Weights:
    """A copy's weights. Their sources stay on the host, so unloading copies nothing back."""

    def __init__(self, model: nn.Module) -> None:
        # Not the model itself: ComfyUI takes one that outlives its patchers for a leak.
        self._modules = {name: module for name, module in model.named_modules(remove_duplicate=False) if name}
        self.size = sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))  # once loaded
        self._sources: dict[str, Tensor] = {}
        self.gains: dict[str, Tensor] = {}  # of the weights that become 8-bit, by their key in the state dict
        self.dtype = torch.float32  # what those compute in
        self.take_sources(model)

    @property
    def are_rounded(self) -> bool:
        return any(isinstance(self._layer(key).weight, QuantizedWeight) for key in self.gains)

    def take_sources(self, model: nn.Module) -> None:
        """They hold from the next `restore` on."""
        weights = model.named_parameters(remove_duplicate=False)
        self._sources = {key: weight.detach() for key, weight in weights if "." in key}

    def plan(self, name: str, run: Callable[[], object], dtype: torch.dtype) -> None:
        """Chooses the 8-bit layers in the submodule `name`, which `run()` calls."""
        part = self._modules[name]
        layers = layers_of(part)
        self.dtype = dtype
        for path, line in plan_without_calibration(part, run).layers.items():
            with ordinary_tensors():
                ones = torch.ones(layers[path].weight.shape[1])
                gain = ones if line.smoothing is None else 1 / torch.tensor(line.smoothing)
            key = f"{name}.{path}.weight"
            self.gains[key] = gain
            source = self._sources[key]
            scales = 8 * len(source)  # each output channel has a scale, and at most a sum
            self.size += source.numel() + scales + gain.nbytes - source.nbytes

    def round(self, key: str, device: torch.device) -> None:
        """Rounds the layer's floats, with the LoRAs that are merged into them. One layer's are on the GPU at a time."""
        layer = self._layer(key)
        with ordinary_tensors():
            gain = self.gains[key].to(device)
            int8 = round_weight(layer.weight.to(device), gain, static=False, dtype=torch.int8)
            layer.weight = nn.Parameter(QuantizedWeight.holding(int8, self.dtype), requires_grad=False)

    def separate(self, key: str, device: torch.device | None) -> None:
        """Copies a weight that is loaded where its source lies, since ComfyUI's hooks write to loaded weights."""
        source = self._sources.get(key)
        if source is None or source.device != device:
            return
        path, _, name = key.rpartition(".")
        weight = getattr(self._modules[path], name)
        if not isinstance(weight, QuantizedWeight) and weight.is_set_to(source):
            setattr(self._modules[path], name, nn.Parameter(source.clone(), requires_grad=False))

    def source(self, key: str) -> Tensor:
        return self._sources[key]

    def restore(self) -> None:
        for key, source in self._sources.items():
            path, _, name = key.rpartition(".")
            setattr(self._modules[path], name, None)  # or else an 8-bit layer would round what it is given
            setattr(self._modules[path], name, nn.Parameter(source, requires_grad=False))

    def _layer(self, key: str) -> Layer:
        layer = self._modules[key.removesuffix(".weight")]
        assert isinstance(layer, Layer)
        return layer
