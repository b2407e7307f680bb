"""What `state_dict` gives for an 8-bit weight: real floats, so that they can be saved, which still write through."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree


class StateEntry(Tensor):
    """All or part of `floats`, a copy of the layer's weight. A write to it goes on to that weight."""

    floats: Tensor
    layer: weakref.ref[nn.Module]  # a saved state must not keep the GPU's memory

    @classmethod
    def of(cls, part: Tensor, floats: Tensor, layer: weakref.ref[nn.Module]) -> "StateEntry":
        entry = part.as_subclass(cls)
        entry.floats, entry.layer = floats, layer
        return entry

    def plain(self) -> Tensor:
        return self.as_subclass(Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.plain().clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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
            if func is Tensor.to:  # it may always copy, and offloading makes parameters of what it gives
                return results.as_subclass(Tensor)
            has_tensors = pytree.tree_any(torch.is_tensor, results)
            return pytree.tree_map_only(Tensor, linked, results) if has_tensors else results
