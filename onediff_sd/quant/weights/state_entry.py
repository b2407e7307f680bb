"""What `state_dict` gives for an 8-bit weight: real floats, so that they can be saved, which still write through."""

import weakref
from collections.abc import Callable
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakTensorKeyDictionary

from onediff_sd.kernels.int8 import Int8Weight, along, rounded
from onediff_sd.utils.types import Args, Kwargs

# For each float parameter that an entry was copied into, that entry's `Source`.
SOURCES = WeakTensorKeyDictionary()


class Source:
    """An entry's key, and what it takes to find the 8-bit values in its floats again. It holds no GPU memory."""

    def __init__(self, key: str, int8: Int8Weight) -> None:
        self.key = key
        self.scale = int8.scale.to("cpu", copy=True)
        self.gain = int8.gain.cpu()
        self.static = int8.static
        self.dtype = int8.values.dtype

    def recover(self, floats: Tensor) -> Int8Weight | None:
        """None if the floats have changed since, by more than a cast to bfloat16."""
        scale = self.scale.to(floats.device, copy=True)
        gain = self.gain.to(floats.device)
        steps = floats.detach().float() / along(gain, 1, floats) / along(scale, 0, floats)
        values = (
            steps.round().clamp(-128, 127).to(self.dtype) if self.dtype == torch.int8 else rounded(steps, self.dtype)
        )
        if not torch.allclose(steps, values.float(), rtol=torch.finfo(torch.bfloat16).eps / 2, atol=0.05):
            return None
        return Int8Weight(values, scale, gain, self.static)


class StateEntry(Tensor):
    """All or part of `floats`, a copy of the layer's weight. A write to it goes on to that weight."""

    floats: Tensor
    layer: weakref.ref[nn.Module]  # a saved state must not keep the GPU's memory
    source: Source | None  # None for a view, and on the meta device

    @classmethod
    def of(
        cls, part: Tensor, floats: Tensor, layer: weakref.ref[nn.Module], source: Source | None = None
    ) -> "StateEntry":
        entry = part.as_subclass(cls)
        entry.floats = floats
        entry.layer = layer
        entry.source = source
        return entry

    def plain(self) -> Tensor:
        return self.as_subclass(Tensor)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.plain().clone()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        entries = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, cls)]

        def linked(result: Tensor) -> Tensor:
            viewed = next((entry for entry in entries if torch._C._is_alias_of(result, entry)), None)  # type: ignore[attr-defined]
            return result if viewed is None or isinstance(result, cls) else cls.of(result, viewed.floats, viewed.layer)

        with torch._C.DisableTorchFunctionSubclass():
            versions = [entry._version for entry in entries]
            results = func(*args, **kwargs or {})
            for entry, version in zip(entries, versions):
                if entry._version != version and (layer := entry.layer()):
                    layer.get_parameter("weight").detach().copy_(entry.floats)
            if func is Tensor.copy_ and _loads_a_float_layer(*args[:2]):
                SOURCES[args[0]] = args[1].source
            if func is Tensor.to:  # it may always copy, and offloading makes parameters of what it gives
                return results.as_subclass(Tensor)
            has_tensors = pytree.tree_any(torch.is_tensor, results)
            return pytree.tree_map_only(Tensor, linked, results) if has_tensors else results


def _loads_a_float_layer(target: Tensor, entry: Tensor | None = None) -> bool:
    return type(target) is nn.Parameter and isinstance(entry, StateEntry) and entry.source is not None
