"""The calls of `onediffx.lora`, which give adapters names, on top of `set_loras`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import hf_hub_download
from torch import Tensor

from onediff_sd.errors import OneDiffError
from onediff_sd.generation.loras.files import LoraDict
from onediff_sd.generation.loras.state import State
from onediff_sd.generation.loras.switching import components_of, set_loras
from onediff_sd.quant.selection import denoiser_name

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline, ModelMixin

DEFAULT_FILE = "pytorch_lora_weights.safetensors"


def load_and_fuse_lora(
    pipeline: DiffusionPipeline,
    pretrained_model_name_or_path_or_dict: str | os.PathLike[str] | Mapping[str, Tensor],
    adapter_name: str | None = None,
    *,
    lora_scale: float = 1.0,
    offload_device: str = "cuda",
    use_cache: bool = False,
    **kwargs: Any,
) -> None:
    """Add an adapter to the active ones: a file, a folder or hub repository with `weight_name`, or a file's tensors.

    `offload_device` and `use_cache` change nothing: recently used adapters are always kept on the model's device.
    """
    state = _state(pipeline)
    if adapter_name is None:
        adapter_name = next(name for index in itertools.count() if (name := f"default_{index}") not in state.named)
    named = state.named | {adapter_name: _located(pretrained_model_name_or_path_or_dict, **kwargs)}
    _fuse(pipeline, named, state.fused | {adapter_name: lora_scale})


def set_and_fuse_adapters(
    pipeline: DiffusionPipeline,
    adapter_names: str | Sequence[str] | None = None,
    adapter_weights: float | Sequence[float] | None = None,
) -> None:
    """Make exactly these loaded adapters active. With no names, give the active ones new weights."""
    state = _state(pipeline)
    names = list(state.fused) if adapter_names is None else _loaded(state, adapter_names)
    if not isinstance(adapter_weights, Sequence):
        adapter_weights = [1.0 if adapter_weights is None else adapter_weights] * len(names)
    if len(adapter_weights) != len(names):
        raise OneDiffError(f"There are {len(names)} adapters but {len(adapter_weights)} weights.")
    _fuse(pipeline, state.named, dict(zip(names, adapter_weights)))


def unfuse_lora(pipeline: DiffusionPipeline) -> None:
    """Restore the model bit for bit. The adapters keep their names for `set_and_fuse_adapters`."""
    set_loras(pipeline, [])


def delete_adapters(
    self: DiffusionPipeline, adapter_names: str | Sequence[str] | None = None, safe_delete: bool = True
) -> None:
    """Unfuse and forget these adapters, or all. That is always exact, so `safe_delete` changes nothing."""
    state = _state(self)
    names = list(state.named) if adapter_names is None else _loaded(state, adapter_names)
    named = {name: lora for name, lora in state.named.items() if name not in names}
    _fuse(self, named, {name: weight for name, weight in state.fused.items() if name in named})


def _state(pipe: DiffusionPipeline) -> State:
    denoiser: ModelMixin = components_of(pipe)[denoiser_name(pipe)]
    return State.of(denoiser)


def _fuse(pipe: DiffusionPipeline, named: dict[str, Path | LoraDict], weights: dict[str, float]) -> None:
    set_loras(pipe, [(named[name], weight) for name, weight in weights.items()])
    state = _state(pipe)
    state.named = named
    state.fused = weights


def _loaded(state: State, names: str | Sequence[str]) -> list[str]:
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in state.named:
            raise OneDiffError(f"No adapter is called {name}. Those loaded are: {', '.join(state.named) or 'none'}.")
    return names


def _located(
    lora: str | os.PathLike[str] | Mapping[str, Tensor],
    weight_name: str | None = None,
    subfolder: str | None = None,
    **hub_options: Any,
) -> Path | LoraDict:
    if isinstance(lora, Mapping):
        return LoraDict(dict(lora))
    path = Path(lora).absolute()
    if path.is_dir():
        return path / (subfolder or "") / (weight_name or DEFAULT_FILE)
    if path.exists() or path.suffix == ".safetensors":
        return path
    try:
        return Path(hf_hub_download(str(lora), weight_name or DEFAULT_FILE, subfolder=subfolder, **hub_options))
    except (OSError, ValueError) as error:
        raise OneDiffError(f"The LoRA {lora} is not on this machine, and the hub did not give it: {error}") from error
