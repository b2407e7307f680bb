"""Gives a graph its weights: the module's own memory where possible, a guarded copy where not."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onediff_sd.compiler.guards.state import State
from onediff_sd.compiler.merging import Write, write_all
from onediff_sd.compiler.weights import int8_of, stacked, storage_of, watch
from onediff_sd.ir.graph import Slot
from onediff_sd.kernels.int8 import Int8Weight, Weight
from onediff_sd.kernels.layout import memory_format_of

Place = tuple[int, torch.Size, tuple[int, ...]]  # an address, a shape and strides


class Copy(NamedTuple):
    weight: Weight
    made_from: list[object]  # the sources' places and versions, and the adapters' strengths
    held: list[torch.UntypedStorage]  # so that no address is used again


class Binder:
    """Adapters merge into copies. These are rewritten in place, so recorded CUDA graphs outlive a change of adapter."""

    def __init__(self) -> None:
        self._copies: dict[Slot, Copy] = {}

    def bind(self, slots: list[Slot], state: State, scale: float) -> tuple[list[Weight], list[Tensor]]:
        """The slots' weights, and the tensors that were copied to make them."""
        needs_copy = functools.partial(_needs_copy, state, state.hints.takes_any_layout(state.objects))
        self._copies = {slot: copy for slot, copy in self._copies.items() if needs_copy(slot)}
        stale: dict[Slot, Copy] = {}
        weights = [
            self._copy(slot, state, scale, stale) if needs_copy(slot) else _in_place(slot, state) for slot in slots
        ]
        _fill(stale, state, scale)
        self._copies |= stale
        copied = [source for slot in slots if slot in self._copies for source in _sources(slot, state)]
        return weights, copied

    def _copy(self, slot: Slot, state: State, scale: float, stale: dict[Slot, Copy]) -> Weight:
        """One that has to be written is moved to `stale`, so that it is not trusted should a merge fail."""
        like = _operands(slot, state)[0] if len(slot.names) == 1 else _in_place(slot, state)
        sources = [watch(source) for source in _sources(slot, state)]
        made_from: list[object] = [(_place(source), source._version) for source in sources]
        made_from += [[change.strength * scale for change in state.adapters.get(name, [])] for name in slot.names]
        last = self._copies.get(slot) or stale.get(slot)
        if last and last.made_from == made_from:
            return last.weight
        self._copies.pop(slot, None)
        weight = last.weight if last and _has_room(last.weight, like) else _room_for(like)
        stale[slot] = Copy(weight, made_from, [source.untyped_storage() for source in sources])
        return weight


def places(weights: list[Weight]) -> list[Place]:
    parts = (storage_of(w) if isinstance(w, Tensor) else w.tensors() for w in weights)
    return [_place(tensor) for tensors in parts for tensor in tensors]


def _place(tensor: Tensor) -> Place:
    """`weight.data = weight.data.T` changes neither the address nor the version."""
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _sources(slot: Slot, state: State) -> list[Tensor]:
    sources = []
    for name in slot.names:
        sources += storage_of(state.tensors[name])
        for change in state.adapters.get(name, []):
            sources += change.tensors()
    return sources


def _needs_copy(state: State, any_layout: bool, slot: Slot) -> bool:
    if any(name not in state.tensors for name in slot.names):
        return False
    first = state.tensors[slot.names[0]]
    if any(name in state.adapters for name in slot.names) or (slot.as_float and int8_of(first)):
        return True
    # A convolution's output follows its weight's layout, and the module's own code may `view` that output.
    moves = not slot.as_float and not int8_of(first) and first.ndim == 4
    return moves and not any_layout and not first.is_contiguous(memory_format=torch.channels_last)


def _operands(slot: Slot, state: State) -> list[Any]:
    weights = [state.tensors[name] for name in slot.names]
    return weights if slot.as_float else [int8_of(weight) or weight for weight in weights]


def _in_place(slot: Slot, state: State) -> Weight:
    weights = _operands(slot, state)
    if slot.as_float:
        return weights[0]
    if isinstance(weights[0], Tensor):
        return stacked(weights)
    values = stacked([weight.values for weight in weights])
    scale = stacked([weight.scale for weight in weights])
    # A layer on its own is bound as the module's object, whose writes keep up all that derives from the values.
    return weights[0] if len(weights) == 1 else replace(weights[0], values=values, scale=scale)


def _has_room(copy: Weight, like: Weight) -> bool:
    if isinstance(copy, Tensor) and isinstance(like, Tensor):
        return (copy.shape, copy.dtype, copy.device) == (like.shape, like.dtype, like.device)
    if isinstance(copy, Int8Weight) and isinstance(like, Int8Weight):
        return copy.gain is like.gain and copy.static == like.static and _has_room(copy.values, like.values)
    return False


def _room_for(like: Any) -> Any:
    if isinstance(like, Int8Weight):
        return replace(like, values=_room_for(like.values), scale=_room_for(like.scale))
    return torch.empty(like.shape, dtype=like.dtype, device=like.device, memory_format=memory_format_of(like))


def _fill(copies: dict[Slot, Copy], state: State, scale: float) -> None:
    together: list[Write] = []
    for slot, copy in copies.items():
        writes = _writes(copy.weight, slot, state, scale)
        if isinstance(copy.weight, Tensor) and int8_of(state.tensors[slot.names[0]]):
            write_all(list(writes))  # at once, or the floats of all 8-bit layers would be held twice
        else:
            together += writes
    write_all(together)


def _writes(copy: Weight, slot: Slot, state: State, scale: float) -> Iterator[Write]:
    """Of each of the slot's layers, with its adapters, into its rows of the copy."""
    start = 0
    for name in slot.names:
        parameter = state.tensors[name]
        rows = slice(start, start + len(parameter))
        weight = int8_of(parameter) or parameter
        if isinstance(weight, Int8Weight) and isinstance(copy, Tensor):
            weight = weight.dequantize().to(copy.dtype)
        # PEFT scales an update before DoRA's norm, so the scale belongs to the strength.
        changes = [replace(change, strength=change.strength * scale) for change in state.adapters.get(name, [])]
        out = copy if len(slot.names) == 1 else _rows(copy, rows)
        yield Write(out, weight, [(change, 1.0) for change in changes])
        start = rows.stop


def _rows(weight: Weight, rows: slice) -> Weight:
    if isinstance(weight, Tensor):
        return weight[rows]
    return replace(weight, values=weight.values[rows], scale=weight.scale[rows])
