"""Gives ComfyUI our copy of a model to load, count and evict, as it does any other."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from onediff_sd.comfyui.hints import ComfyHints
from onediff_sd.comfyui.weights import Weights, copy_sharing_weights
from onediff_sd.compiler.guards.state import Guards, State
from onediff_sd.compiler.module import release
from onediff_sd.compiler.weights import acts_on_its_own
from onediff_sd.kernels.jit.driver import trim_graph_memory

# What the nodes before ours have asked for. A patcher's other attributes record what is loaded.
SETTINGS = (
    "additional_models",
    "attachments",
    "callbacks",
    "force_cast_weights",
    "forced_hooks",
    "hook_mode",
    "hook_patches",
    "model_options",
    "object_patches",
    "patches",
    "patches_uuid",
    "weight_wrapper_patches",
    "wrappers",
)
LOADING_MARKS = (".weight_function", ".bias_function", ".comfy_cast_weights", ".comfy_force_cast_weights")
CHECKING_BYTES = 24  # for each weight of the layer that is compared with its 8-bit form: six copies in float32


class Unsupported(Exception):
    """Why a model is passed on as it is."""


class Unrounded(NamedTuple):
    """An entry of a patcher's `backup`, where nodes that merge models look for a weight as it was."""

    weight: Tensor
    inplace_update: bool = False


@dataclass
class Twin:
    """What all the patchers of one copy share."""

    weights: Weights
    guards: Guards  # of the model that it was copied from
    device: torch.device
    compiled: list[Any] = field(default_factory=list)
    own_guards: Guards = field(default_factory=dict)  # of the copy, before any later node could edit it

    def release(self) -> None:
        for module in self.compiled:
            release(module)
        if self.device.type == "cuda" and torch.cuda.get_allocator_backend() == "cudaMallocAsync":
            trim_graph_memory(self.device)

    def unload(self) -> None:
        self.release()
        self.weights.restore()


class TwinPatcher(ModelPatcher):
    """Rounds each 8-bit layer as it is loaded, after ComfyUI has merged its LoRAs.

    Callbacks cannot do that: they come once all floats are on the GPU, and not at all for a partial eviction.
    """

    _rounding = False
    _most_loaded = math.inf  # in bytes

    @property
    def twin(self) -> Twin:
        return self.model.onediff_sd

    def model_size(self) -> int:
        return self.twin.weights.size

    def load_for_checking(self) -> None:
        """Leaves out as much as checking a layer takes, up to half. ComfyUI brings those layers in as they run."""
        largest = max(weight.numel() for weight in self.model.parameters())
        size = self.model_size()
        self._most_loaded = max(size - CHECKING_BYTES * largest, size / 2)
        try:
            model_management.load_models_gpu([self])
        finally:
            self._most_loaded = math.inf

    def load(
        self,
        device_to: torch.device,
        lowvram_model_memory: float = 0,
        force_patch_weights: bool = False,
        full_load: bool = False,
    ) -> None:
        if force_patch_weights and lowvram_model_memory and self.twin.weights.gains:
            full_load = False  # saving a model asks for its floats, and those may not fit
        self._rounding = full_load and not force_patch_weights
        try:
            super().load(device_to, lowvram_model_memory, force_patch_weights, full_load)
        finally:
            self._rounding = False

    def patch_weight_to_device(self, key: str, device_to: Any = None, *args: object, **kwargs: object) -> object:
        result = super().patch_weight_to_device(key, device_to, *args, **kwargs)
        weights = self.twin.weights
        if self._rounding and key in weights.gains:
            self.backup.setdefault(key, Unrounded(weights.source(key)))
            weights.round(key, device_to)
        else:
            weights.separate(key, device_to)
        return result

    def partially_load(self, device_to: torch.device, extra_memory: float = 0, *args: object, **kwargs: object) -> int:
        weights = self.twin.weights
        loaded = self.loaded_size()
        extra_memory = min(extra_memory, self._most_loaded - loaded)
        if loaded and weights.gains and not weights.are_rounded and loaded + extra_memory > weights.size:
            self.unpatch_model(self.offload_device)  # floats are loaded, and there is room for the 8-bit weights
            extra_memory += loaded
        return super().partially_load(device_to, extra_memory, *args, **kwargs)

    def partially_unload(self, *args: object, **kwargs: object) -> int:
        if self.twin.weights.are_rounded:
            return 0  # so ComfyUI unloads all of it
        self.twin.release()
        return super().partially_unload(*args, **kwargs)

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True) -> None:
        if unpatch_weights:
            self.eject_model()
            self.unpatch_hooks()  # that writes in place, so it must come before the sources are back
            self.twin.unload()
            # ComfyUI would write these back by their keys, which may lead to a later node's own layer by now.
            for key in [key for key, entry in self.backup.items() if isinstance(entry, Unrounded)]:
                del self.backup[key]
        super().unpatch_model(device_to, unpatch_weights)


_twins: weakref.WeakKeyDictionary[nn.Module, dict[int, TwinPatcher]] = weakref.WeakKeyDictionary()


def twin_patcher(source: ModelPatcher, bits: int, prepare: Callable[[TwinPatcher], None]) -> TwinPatcher:
    """A patcher with `source`'s settings over a copy of its model. `prepare` plans and compiles a new copy.

    The copy is used again while both stay as they are, so a LoRA before the node costs no capture.
    """
    _check_settings(source)
    known = _twins.setdefault(source.model, {})
    if bits in known and _is_edited(known[bits]):
        del known[bits]
    # A model under dynamic VRAM is read from its file again, which gives the same each time.
    if bits not in known or not _is_dynamic(source):
        model = _unloaded_model(source)
        guards = _guards(model)
        if bits in known and known[bits].twin.guards == guards:
            known[bits].twin.weights.take_sources(model)
            _unload(known[bits])
        else:
            new = _copied(model, guards, source)
            prepare(new)
            _unload(new)
            new.twin.own_guards = _guards(new.model)
            known[bits] = new
    patcher = known[bits].clone()
    settings = source.clone()
    for name in SETTINGS:
        setattr(patcher, name, getattr(settings, name))
    return patcher


def _is_edited(patcher: TwinPatcher) -> bool:
    _unload(patcher)
    return _guards(patcher.model) != patcher.twin.own_guards


def _guards(model: nn.Module) -> Guards:
    """Without the marks that loading it leaves on its layers."""
    guards = State(model, ComfyHints()).guards
    return {path: guard for path, guard in guards.items() if not path.endswith(LOADING_MARKS)}


def _copied(model: nn.Module, guards: Guards, source: ModelPatcher) -> TwinPatcher:
    copy: Any = copy_sharing_weights(model)
    for layer in copy.modules():
        if hasattr(layer, "comfy_cast_weights"):  # a partial load leaves it on the instance, which would change a guard
            layer.comfy_cast_weights = layer.comfy_cast_weights
    copy.onediff_sd = Twin(Weights(copy), guards, source.load_device)
    weakref.finalize(copy, copy.onediff_sd.unload).atexit = False  # or its memory would wait for the collector
    return TwinPatcher(copy, source.load_device, source.offload_device)


def _check_settings(source: ModelPatcher) -> None:
    if isinstance(source, TwinPatcher):
        raise Unsupported("it is accelerated already")
    if source.injections or any(name.startswith("diffusion_model") for name in source.object_patches):
        raise Unsupported("an earlier node has replaced parts of it. Put this node before that one")
    if source.get_additional_models_with_key("multigpu"):
        raise Unsupported("it runs on several GPUs")


def _unloaded_model(source: ModelPatcher) -> nn.Module:
    """With no patch applied, and its weights on the host."""
    if _is_dynamic(source):
        if source.cached_patcher_init is None:
            raise Unsupported("its loader cannot give it without dynamic VRAM")
        source = source.clone(disable_dynamic=True)
    has_scales = any(hasattr(module, "convert_weight") for module in source.model.modules())
    if has_scales or any(map(acts_on_its_own, source.model.parameters())):
        raise Unsupported("its weights are quantized already. Load the float checkpoint")
    if type(source) is not ModelPatcher:
        raise Unsupported(f"it is loaded by a {type(source).__name__}, which manages its weights in its own way")
    _unload(source)
    return source.model


def _unload(patcher: ModelPatcher) -> None:
    """ComfyUI loads it again when it is next used."""
    for loaded in model_management.loaded_models():
        if patcher.is_clone(loaded):
            loaded.detach()
    patcher.detach()


def _is_dynamic(patcher: ModelPatcher) -> bool:
    """Older releases have no dynamic VRAM."""
    return hasattr(patcher, "is_dynamic") and patcher.is_dynamic()
