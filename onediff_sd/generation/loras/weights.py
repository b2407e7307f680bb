"""Merges adapters into a module's own weights, in place, and keeps the originals.

A compiled graph reads that same memory, so it needs no rebinding and its CUDA graphs stay valid.
"""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.utils import has_offloaded_params
from torch import Tensor, nn

from onediff_sd.compiler.adapters import LowRank, floats_of
from onediff_sd.compiler.merging import Changes, Write, clone_all, write_all
from onediff_sd.compiler.weights import acts_on_its_own, watch
from onediff_sd.errors import OneDiffError, notice_once
from onediff_sd.generation.loras.changes import Place
from onediff_sd.kernels.int8 import Int8Weight, Weight, values_of
from onediff_sd.quant.selection import without_adapters
from onediff_sd.quant.weights.fused_deltas import FusedDeltas
from onediff_sd.quant.weights.tensor import QuantizedWeight

# A cast, a second rounding or a small edit moves a merged weight by less than this part of the adapters' change.
# Another checkpoint, which lacks that change, moves it by about all of it or more.
DRIFT = 0.25
SAMPLE_SIDE = 16
BATCH = 128  # of weights; the GPU merges one while the host prepares the next
FUSIBLE = frozenset({"to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj"})


class Stamp:
    """Shows at little cost that a weight has not been written since. Where it fails, the contents decide."""

    def __init__(self, parameter: Tensor | None = None) -> None:
        self._storage = None
        self._sample = None
        self._kind = None
        if parameter is not None:
            values = watch(_values(parameter))
            self._kind = (values.dtype, values.device)
            self._storage = weakref.ref(values.untyped_storage())  # a strong one would keep the GPU's memory
            self._address = values.data_ptr()
            self._version = values._version
            self._sample = _sample(values) if values.is_cpu else None

    def holds(self, parameter: Tensor) -> bool:
        values = _values(parameter)
        if self._storage and self._storage() is values.untyped_storage():
            return values.data_ptr() == self._address and values._version == self._version
        # An offloaded weight comes back in new memory after each image.
        return self._sample is not None and torch.equal(self._sample, _sample(values).to(self._sample.device))

    def was_written(self, parameter: Tensor) -> bool:
        """For a stamp that no longer holds: whether the weight is still of the kind and in the place that it was."""
        values = _values(parameter)
        return self._kind == (values.dtype, values.device)

    def __reduce__(self) -> tuple[object, ...]:
        return Stamp, ()  # a copy of the module has other memory


NO_STAMP = Stamp()  # which never holds


@dataclass
class Merged:
    original: Weight
    fused: FusedDeltas | None  # what an 8-bit original needs for diffusers' `unfuse_lora`
    changes: Changes
    stamp: Stamp

    def __deepcopy__(self, memo: dict[int, object]) -> "Merged":
        return replace(self, stamp=NO_STAMP)  # originals and factors are never written, so copies can share them


class MergedWeights:
    """The weights of one module that have adapters in them."""

    def __init__(self) -> None:
        self._merged: dict[Place, Merged] = {}

    def changes(self) -> dict[Place, Changes]:
        return {place: merged.changes for place, merged in self._merged.items()}

    def review(self, module: nn.Module) -> None:
        """Catch up with what happened to the weights. One that the user has replaced is its own original."""
        changed = {}
        for place, merged in list(self._merged.items()):
            parameter = _parameter(module, place)
            if parameter is not None and merged.stamp.holds(parameter):
                continue
            original = None if parameter is None else _original_under(parameter, merged)
            if original is not None:
                merged.original = original
                changed[place] = merged.changes
                continue
            del self._merged[place]
            notice_once(
                f"Weights of the {type(module).__name__} were replaced while LoRAs were merged into them. "
                "They now count as the model's own, and the next set_loras starts from them."
            )
        if changed:  # merged anew, they are again exactly what their originals and changes give
            self._write_all(changed, self._parameters(module, changed))

    def follow(self, module: nn.Module) -> None:
        """Bring the originals to their weights' device. Since the last `review`, those were at most moved or cast."""
        for place, merged in self._merged.items():
            parameter = _parameter(module, place)
            if parameter is not None:
                _follow(merged, parameter)

    def set(self, module: nn.Module, wanted: Mapping[Place, Changes]) -> None:
        """After a `review`, leave exactly these changes in the weights. If it fails, calling it again repairs all."""
        parameters = self._parameters(module, wanted)
        for place, merged in self._merged.items():
            _follow(merged, parameters[place])
        unwanted = [place for place in self._merged if place not in wanted]
        outdated = [place for place, changes in wanted.items() if not self._has(place, parameters[place], changes)]
        if not (unwanted or outdated):
            return
        for place in unwanted + outdated:
            _refuse_fused_projection(module, place)
        self._restore(unwanted, parameters)
        self._write_all({place: wanted[place] for place in outdated}, parameters)

    def _parameters(self, module: nn.Module, more: Iterable[Place]) -> dict[Place, Tensor]:
        return {place: _writable_parameter(module, place) for place in {*self._merged, *more}}

    def _has(self, place: Place, parameter: Tensor, changes: Changes) -> bool:
        merged = self._merged.get(place)
        return merged is not None and merged.changes == changes and merged.stamp.holds(parameter)

    def _write_all(self, changes: Mapping[Place, Changes], parameters: Mapping[Place, Tensor]) -> None:
        places = list(changes)
        for start in range(0, len(places), BATCH):
            batch = {place: parameters[place] for place in places[start : start + BATCH]}
            self._keep_originals({place: parameter for place, parameter in batch.items() if place not in self._merged})
            self._merge([(self._merged[place], parameter, changes[place]) for place, parameter in batch.items()])
        for place, merged in self._merged.items():  # last, since views of one buffer share their version
            merged.stamp = Stamp(parameters[place])

    def _keep_originals(self, parameters: Mapping[Place, Tensor]) -> None:
        originals = clone_all([_watched_weight(parameter, place) for place, parameter in parameters.items()])
        for (place, parameter), original in zip(parameters.items(), originals):
            fused = parameter.history.fused if isinstance(parameter, QuantizedWeight) else None
            self._merged[place] = Merged(original, fused, [], NO_STAMP)

    def _merge(self, batch: Sequence[tuple[Merged, Tensor, Changes]]) -> None:
        writes = []
        for merged, parameter, changes in batch:
            merged.changes = []  # until the write is whole
            if not changes or _values(parameter).device == _device_of(changes):
                writes.append(Write(_weight(parameter), merged.original, changes))
            else:
                write_all([Write(_weight(parameter), _merged_copy(merged.original, changes), [])])
        write_all(writes)
        for merged, parameter, changes in batch:
            if isinstance(parameter, QuantizedWeight):
                parameter.history.fused = None
            merged.changes = changes

    def _restore(self, places: Sequence[Place], parameters: Mapping[Place, Tensor]) -> None:
        self._merge([(self._merged[place], parameters[place], []) for place in places])
        for place in places:
            parameter = parameters[place]
            fused = self._merged.pop(place).fused
            if isinstance(parameter, QuantizedWeight):
                parameter.history.fused = fused


def _follow(merged: Merged, parameter: Tensor) -> None:
    values = _values(parameter)
    original = values_of(merged.original)
    if values.device != original.device:
        merged.original = _as_held_by(parameter, merged.original)
        merged.stamp = Stamp(parameter) if values.dtype == original.dtype else NO_STAMP


def _submodule(module: Any, path: tuple[str, ...]) -> Any:
    """None if it is gone. `get_submodule` takes ten times as long, which counts for a thousand layers."""
    for name in path:
        module = module._modules.get(name)
        if module is None:
            return None
    return without_adapters(module)


def _parameter(module: nn.Module, place: Place) -> Tensor | None:
    """Looked up each time, since loading, moving and quantizing replace it."""
    layer = _submodule(module, place.path)
    if layer is None:
        return None
    parameter = layer._parameters.get(place.name)
    if parameter is None or not _values(parameter).is_meta:
        return parameter
    if not has_offloaded_params(layer):
        return None
    offloaded = layer._hf_hook.weights_map
    parameter = offloaded[place.name]
    return parameter if parameter is offloaded[place.name] else None  # one on disk is read anew each time


def _writable_parameter(module: nn.Module, place: Place) -> Tensor:
    parameter = _parameter(module, place)
    if parameter is None:
        raise OneDiffError(f"A LoRA cannot be merged into {place}, which is not in memory.")
    return parameter


def _refuse_fused_projection(module: nn.Module, place: Place) -> None:
    """`fuse_qkv_projections` copies three weights into one, which a change of those three would not reach."""
    if place.path[-1] not in FUSIBLE:
        return
    attention = _submodule(module, place.path[:-1])
    if not vars(attention).get("fused_projections"):
        return
    # A UNet's attention keeps that flag when it is unfused, and only its processor tells.
    if type(attention).__name__ != "Attention" or type(attention.processor).__name__.startswith("Fused"):
        raise OneDiffError(
            f"A LoRA cannot change {place} while it is fused with its neighbours. Call unfuse_qkv_projections(); "
            "a compiled model fuses them by itself."
        )


def _weight(parameter: Tensor) -> Weight:
    return parameter.int8 if isinstance(parameter, QuantizedWeight) else parameter


def _values(parameter: Tensor) -> Tensor:
    """Ask these for a device, too: an 8-bit parameter itself takes twenty times as long to answer."""
    return parameter.int8.values if isinstance(parameter, QuantizedWeight) else parameter


def _watched_weight(parameter: Tensor, place: Place) -> Weight:
    if isinstance(parameter, QuantizedWeight):
        watch(parameter.int8.values)
        watch(parameter.int8.scale)
        return parameter.int8
    if acts_on_its_own(parameter) or parameter.itemsize == 1:
        raise OneDiffError(
            f"A LoRA cannot be merged into {place}, which another library has quantized. "
            "Load the model in floats, or use diffusers' load_lora_weights."
        )
    return watch(parameter)


def _device_of(changes: Changes) -> torch.device:
    update = changes[0][0].update
    return update.up.device if isinstance(update, LowRank) else update.tensors()[0].device


def _merged_copy(original: Weight, changes: Changes) -> Weight:
    """Made where the factors are, which for an offloaded weight is the GPU."""
    device = _device_of(changes)
    source = original.clone(device) if isinstance(original, Int8Weight) else original.to(device)
    result = source.clone()
    write_all([Write(result, source, changes)])
    return result


def _as_held_by(parameter: Tensor, weight: Weight) -> Weight:
    """`weight` on the parameter's device and in its format, as moving, casting or quantizing would have left it."""
    if not isinstance(parameter, QuantizedWeight):
        return torch.empty_like(parameter).copy_(floats_of(weight))
    if isinstance(weight, Int8Weight):
        moved = weight.clone(parameter.device)
        if moved.values.dtype == parameter.int8.values.dtype and torch.equal(moved.gain, parameter.int8.gain):
            return moved
    return parameter.successor(floats_of(weight).to(parameter.device)).int8


def _original_under(parameter: Tensor, merged: Merged) -> Weight | None:
    """What the parameter would be without its adapters. None if it no longer holds them."""
    if parameter.shape != values_of(merged.original).shape or acts_on_its_own(parameter):
        return None
    original = _as_held_by(parameter, merged.original)
    if not merged.changes:  # a write was interrupted, so only the original is whole
        return original
    expected = floats_of(_as_held_by(parameter, _merged_copy(merged.original, merged.changes)))
    edit = floats_of(_weight(parameter)) - expected
    if not edit.norm() <= DRIFT * torch.dist(floats_of(original), expected):
        return None
    if not (edit.any() and merged.stamp.was_written(parameter)):  # the rest is the rounding of a move or a cast
        return original
    return original.plus(edit) if isinstance(original, Int8Weight) else original.add_(edit)


def _sample(values: Tensor) -> Tensor:
    """The bytes of a grid of values from all over a weight."""
    grid = tuple(slice(None, None, max(1, size // SAMPLE_SIDE)) for size in values.shape)
    return values.detach()[grid].clone(memory_format=torch.contiguous_format).view(torch.uint8)
