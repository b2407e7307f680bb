"""What a module remembers of its adapters. Pipelines that share the module share this, and it is freed with it."""

import uuid
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from onediff_sd.generation.embeddings import Embedding
from onediff_sd.generation.loras.changes import Adapter
from onediff_sd.generation.loras.files import LoraDict
from onediff_sd.generation.loras.weights import MergedWeights
from onediff_sd.quant.weights.tensor import ordinary_tensors

CACHE_BYTES = 2**30
CACHE_SHARE_OF_GPU = 1 / 32  # where that is less


class RecentAdapters(OrderedDict[Hashable, Adapter]):
    """Adapters whose factors are on the device, the least recently used first."""

    def use(self, active: Mapping[Any, Adapter], device: torch.device) -> None:
        """Keep the active ones, and of the others the most recent that fit the limit."""
        for key, adapter in active.items():
            self[key] = adapter
            self.move_to_end(key)
        room = CACHE_BYTES
        if device.type == "cuda":
            room = min(room, int(CACHE_SHARE_OF_GPU * torch.cuda.get_device_properties(device).total_memory))
        for key, adapter in reversed(list(self.items())):
            if key in active:
                continue
            if adapter.nbytes <= room:
                room -= adapter.nbytes
            else:
                del self[key]

    def __reduce__(self) -> tuple[object, ...]:
        return RecentAdapters, ()  # a copy of the module starts with none


@dataclass(eq=False)
class State:
    """Kept as a `load_state_dict` hook: a compiled module shares those with its plain self, and no guard reads them."""

    weights: MergedWeights = field(default_factory=MergedWeights)
    identity: uuid.UUID = field(default_factory=uuid.uuid4)
    # Of a pipeline's first text encoder:
    embeddings: dict[str, Embedding] = field(default_factory=dict)
    # Of its denoiser:
    recent: RecentAdapters = field(default_factory=RecentAdapters)
    named: dict[str, Path | LoraDict] = field(default_factory=dict)  # by OneDiff's calls
    fused: dict[str, float] = field(default_factory=dict)  # those of them that are active, with their weights

    @classmethod
    def of(cls, module: nn.Module) -> "State":
        for hook in module._load_state_dict_post_hooks.values():
            if isinstance(hook, cls):
                return hook
        state = cls()
        module.register_load_state_dict_post_hook(state)
        return state

    def is_bare(self) -> bool:
        return not (self.weights.changes() or self.embeddings or self.fused)

    def __call__(self, module: nn.Module, incompatible_keys: object) -> None:
        """A checkpoint has been loaded, so the originals that it replaced can go."""
        self.review(module)

    @ordinary_tensors()
    def review(self, module: nn.Module) -> None:
        self.weights.review(module)

    @ordinary_tensors()
    def follow(self, module: nn.Module) -> None:
        """The module has been moved, right after a `review`."""
        self.weights.follow(module)
        for adapter in self.recent.values():
            adapter.follow(next(module.parameters()).device)
