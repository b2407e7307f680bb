"""Gives a graph its weights: the module's own memory where possible, a guarded copy where not."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onediff_sd.compiler.adapters import LowRank
from onediff_sd.compiler.guards.state import Survey
from onediff_sd.compiler.weights import int8_of, stacked, storage_of, watch
from onediff_sd.ir.graph import Slot
from onediff_sd.kernels.int8 import Int8Weight


class Copy(NamedTuple):
    weight: Tensor | Int8Weight
    made_from: list[Any]  # the sources' addresses and versions, and the adapters' strengths
    held: list[torch.UntypedStorage]  # so that no address is used again


class Binder:
    """Adapters merge into copies. These are rewritten in place, so recorded CUDA graphs outlive a change of adapter."""

    def __init__(self) -> None:
        self._copies: dict[Slot, Copy] = {}

    def bind(self, slots: list[Slot], survey: Survey, scale: float) -> tuple[list[Tensor | Int8Weight], list[Tensor]]:
        """The slots' weights, and the tensors that were copied to make them."""
        needs_copy = functools.partial(_needs_copy, survey, survey.hints.takes_any_layout(survey.objects))
        self._copies = {slot: copy for slot, copy in self._copies.items() if needs_copy(slot)}
        weights = [self._copy(slot, survey, scale) if needs_copy(slot) else _in_place(slot, survey) for slot in slots]
        return weights, [source for slot in slots if slot in self._copies for source in _sources(slot, survey)]

    def _copy(self, slot: Slot, survey: Survey, scale: float) -> Tensor | Int8Weight:
        like = _operands(slot, survey)[0] if len(slot.names) == 1 else _in_place(slot, survey)
        adapters = [survey.adapters.get(name, []) for name in slot.names]
        sources = [*map(watch, _sources(slot, survey))]
        last = self._copies.pop(slot, None)  # until it is whole again, should a merge fail
        made_from: list[Any] = [(source.data_ptr(), source._version) for source in sources]
        made_from += [[adapter.strength * scale for adapter in layer] for layer in adapters]
        if last is None or last.made_from != made_from:
            copy, start = _room(like, last and last.weight), 0
            for name, layer in zip(slot.names, adapters):
                part = survey.tensors[name]
                _merge(copy, slice(start, start + len(part)), part, _delta(layer, scale))
                start += len(part)
            last = Copy(copy, made_from, [source.untyped_storage() for source in sources])
        self._copies[slot] = last
        return last.weight


def _sources(slot: Slot, survey: Survey) -> list[Tensor]:
    weights = [tensor for name in slot.names for tensor in storage_of(survey.tensors[name])]
    return weights + [x for name in slot.names for a in survey.adapters.get(name, []) for x in (a.down, a.up)]


def _needs_copy(survey: Survey, any_layout: bool, slot: Slot) -> bool:
    if any(name not in survey.tensors for name in slot.names):
        return False
    first = survey.tensors[slot.names[0]]
    if any(name in survey.adapters for name in slot.names) or (slot.as_float and int8_of(first)):
        return True
    # A convolution's output follows its weight's layout, and the module's own code may `view` that output.
    moves = not slot.as_float and not int8_of(first) and first.ndim == 4
    return moves and not any_layout and not first.is_contiguous(memory_format=torch.channels_last)


def _operands(slot: Slot, survey: Survey) -> list[Any]:
    weights = [survey.tensors[name] for name in slot.names]
    return weights if slot.as_float else [int8_of(weight) or weight for weight in weights]


def _in_place(slot: Slot, survey: Survey) -> Tensor | Int8Weight:
    weights = _operands(slot, survey)
    if slot.as_float:
        return weights[0]
    if isinstance(weights[0], Tensor):
        return stacked(weights)
    return replace(weights[0], values=stacked([w.values for w in weights]), scale=stacked([w.scale for w in weights]))


def _room(like: Any, old: Any) -> Any:
    """Memory for a copy of `like`: the last copy's, if that fits."""
    if isinstance(like, Int8Weight):
        old_values, old_scale = (old.values, old.scale) if isinstance(old, Int8Weight) else (None, None)
        return replace(like, values=_alike(like.values, old_values), scale=_alike(like.scale, old_scale))
    return _alike(like, old)


def _alike(like: Tensor, old: Any) -> Tensor:
    if isinstance(old, Tensor) and (old.shape, old.dtype, old.device) == (like.shape, like.dtype, like.device):
        return old
    layout = torch.channels_last if like.ndim == 4 else torch.contiguous_format
    return torch.empty(like.shape, dtype=like.dtype, device=like.device, memory_format=layout)


def _delta(adapters: list[LowRank], scale: float) -> Tensor | None:
    delta = None
    for down, up, strength in adapters:
        term = (up.flatten(1).float() * (strength * scale)) @ down.flatten(1).float()
        delta = term if delta is None else delta.add_(term)
    return delta


def _merge(copy: Tensor | Int8Weight, rows: slice, weight: Tensor, delta: Tensor | None) -> None:
    int8, delta = int8_of(weight), None if delta is None else delta.view(weight.shape)
    if int8 and isinstance(copy, Int8Weight):
        merged = int8 if delta is None else int8.plus(delta)
        copy.values[rows], copy.scale[rows] = merged.values, merged.scale
    elif isinstance(copy, Tensor):
        floats = int8.dequantize() if int8 else weight
        if delta is None:
            copy[rows] = floats
        else:
            torch.add(delta, floats, out=copy[rows])


def addresses(weights: list[Any]) -> list[int]:
    parts = (storage_of(w) if isinstance(w, Tensor) else [w.values, w.scale, w.gain] for w in weights)
    return [tensor.data_ptr() for tensors in parts for tensor in tensors]
