"""Makes a set of adapters the active one: all of it, or on an error none."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate.hooks import add_hook_to_module, remove_hook_from_module
from accelerate.utils import has_offloaded_params
from torch import nn

from onediff_sd.compiler.merging import Changes
from onediff_sd.errors import OneDiffError, notice_once
from onediff_sd.generation.clip_prompts import text_encoders
from onediff_sd.generation.embeddings import Embedding, add_embeddings, remove_embeddings
from onediff_sd.generation.loras.changes import Adapter, Place, read_adapter
from onediff_sd.generation.loras.files import LoraDict, LoraFile, Source
from onediff_sd.generation.loras.names import DENOISERS, TEXT_ENCODERS
from onediff_sd.generation.loras.state import State
from onediff_sd.pipeline.overriding import override
from onediff_sd.quant.selection import denoiser_name
from onediff_sd.quant.weights.tensor import ordinary_tensors
from onediff_sd.utils.gc import collector_paused

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

Lora = str | os.PathLike[str] | LoraDict

_lock = threading.RLock()  # one for all, because pipelines may share any of their modules


def check_lora(path: str | os.PathLike[str]) -> None:
    """Refuse what can be known to be wrong before a model is loaded."""
    LoraFile.at(Path(path)).check()


@collector_paused()  # an adapter is many small objects that all stay, which would set off a search of every object
def set_loras(pipe: DiffusionPipeline, loras: Iterable[tuple[Lora, float]]) -> None:
    """Make exactly these adapter files active, each at its weight. `[]` restores the model bit for bit.

    They are merged into the weights, so no image may be in progress on these modules meanwhile.
    """
    weighted = _checked(loras)
    components = components_of(pipe)
    modules = {name: module for name, module in components.items() if module is not None}
    with _lock:
        if not weighted and all(State.of(module).is_bare() for module in modules.values()):
            return  # as for most of a server's requests
    denoiser = modules[denoiser_name(pipe)]
    device = _working_device(pipe, denoiser)
    with _lock, ordinary_tensors(), torch.autocast(device.type, enabled=False):
        state = State.of(denoiser)
        made_for = (device, *(State.of(module).identity for module in modules.values()))
        adapters = {
            source: state.recent.get((source, made_for)) or read_adapter(source, components, device)
            for source, _ in weighted
        }
        for adapter in adapters.values():
            adapter.follow(device)
        _switch(pipe, modules, [(adapters[source], weight) for source, weight in weighted if weight])
        state.recent.use({(source, made_for): adapter for source, adapter in adapters.items()}, device)
        state.fused = {}
    if adapters and hasattr(type(pipe), "to"):
        override(pipe, _moving_with_adapters)


def components_of(pipe: DiffusionPipeline) -> dict[str, nn.Module | None]:
    """Those that an adapter may change. None stands for one that the pipeline was loaded without."""
    names = (denoiser_name(pipe), *TEXT_ENCODERS)
    return {name: _unwrapped(getattr(pipe, name)) for name in names if hasattr(pipe, name)}


def _unwrapped(module: Any) -> Any:
    module = getattr(module, "_orig_mod", module)  # inside `torch.compile`
    return module.get_base_model() if type(module).__module__ == "peft.peft_model" else module


def _moving_with_adapters(kind: type[DiffusionPipeline]) -> dict[str, object]:
    """A pipeline that leaves a GPU takes along the originals and factors, which are not its modules' weights."""

    @functools.wraps(kind.to)
    def to(pipe: DiffusionPipeline, *args: object, **kwargs: object) -> DiffusionPipeline:
        parts = [getattr(pipe, name, None) for name in (*DENOISERS, *TEXT_ENCODERS)]
        modules = [_unwrapped(part) for part in parts if part is not None]
        with _lock:
            for module in modules:
                State.of(module).review(module)
            moved = kind.to(pipe, *args, **kwargs)
            for module in modules:
                State.of(module).follow(module)
        return moved

    return {"to": to}


def _checked(loras: Iterable[Any]) -> list[tuple[Source, float]]:
    weighted: list[tuple[Source, float]] = []
    entries: Iterable[Any] = [loras] if isinstance(loras, str | os.PathLike) else loras
    for entry in entries:
        is_pair = isinstance(entry, tuple | list) and len(entry) == 2
        if not (is_pair and isinstance(entry[0], str | os.PathLike | LoraDict)):
            raise OneDiffError(f'Give LoRAs as a list of pairs, such as [("ink.safetensors", 0.8)], not {entry!r}.')
        lora, weight = entry
        if not (isinstance(weight, numbers.Real) and math.isfinite(weight)):
            raise OneDiffError(f"The weight of the LoRA {lora} must be a finite number, not {weight!r}.")
        weighted.append((lora if isinstance(lora, LoraDict) else LoraFile.at(Path(lora)), float(weight)))
    return weighted


def _working_device(pipe: DiffusionPipeline, denoiser: nn.Module) -> torch.device:
    """Where the denoiser runs. Only with offloading is it worth asking the pipeline, which walks every module."""
    if vars(denoiser).keys() & {"_hf_hook", "_diffusers_hook"}:
        return torch.empty(0, device=pipe._execution_device).device  # with its index
    return next(denoiser.parameters()).device


def _switch(
    pipe: DiffusionPipeline, modules: Mapping[str, nn.Module], adapters: Sequence[tuple[Adapter, float]]
) -> None:
    wanted: dict[str, dict[Place, Changes]] = {name: {} for name in modules}
    embeddings: dict[str, Embedding] = {}
    for adapter, weight in adapters:
        embeddings |= adapter.embeddings
        for name, changes in adapter.changes.items():
            for place, change in changes.items():
                wanted[name].setdefault(place, []).append((change, weight))
    if embeddings and any("token_embedding" in place.path for changes in wanted.values() for place in changes):
        raise OneDiffError("A LoRA that changes the token embeddings cannot be combined with bundled embeddings.")
    with contextlib.ExitStack() as undo:
        for name, module in modules.items():
            weights = State.of(module).weights
            weights.review(module)
            undo.callback(weights.set, module, weights.changes())
            weights.set(module, wanted[name])
        holder = next((modules[name] for name in TEXT_ENCODERS if name in modules), None)
        if holder is not None:
            state = State.of(holder)
            undo.callback(_set_embeddings, pipe, state, dict(state.embeddings))
            _set_embeddings(pipe, state, embeddings)
        undo.pop_all()


def _set_embeddings(pipe: DiffusionPipeline, state: State, wanted: Mapping[str, Embedding]) -> None:
    stale = [name for name, embedding in state.embeddings.items() if wanted.get(name) is not embedding]
    if not stale and wanted.keys() == state.embeddings.keys():
        return
    encoders = text_encoders(pipe).values()
    with _in_memory([encoder.model.get_input_embeddings() for encoder in encoders]):
        remove_embeddings(pipe, stale)
        state.embeddings = {name: wanted[name] for name in state.embeddings if name not in stale}
        new = {}
        for name in wanted.keys() - state.embeddings.keys():
            if any(name.lower() in encoder.tokenizer.added_tokens_encoder for encoder in encoders):
                notice_once(f"A LoRA brings an embedding called {name}. The one already loaded under that name stays.")
            else:
                new[name] = wanted[name]
        add_embeddings(pipe, dict(sorted(new.items())))
        state.embeddings |= new


@contextlib.contextmanager
def _in_memory(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Lifts sequential offloading from these layers for a while, so that their weights can be resized."""
    hooks: dict[nn.Module, Any] = {layer: layer._hf_hook for layer in layers if has_offloaded_params(layer)}
    for layer in hooks:
        remove_hook_from_module(layer)
    try:
        yield
    finally:
        for layer, hook in hooks.items():
            hook.weights_map = None  # so that it takes the weights as they are now
            add_hook_to_module(layer, hook)
