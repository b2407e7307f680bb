"""The check at each call, in two halves: are a module's objects as they were, and is its memory?"""

import sys
import types
from collections import OrderedDict
from collections.abc import Collection, Iterable
from itertools import chain, compress
from operator import attrgetter, is_, ne
from typing import Any

import torch
from torch import Tensor

from onediff_sd.compiler.guards.closures import cell_contents
from onediff_sd.compiler.guards.dict_watch import DictWatch
from onediff_sd.compiler.guards.state import State
from onediff_sd.compiler.weights import changing_parts, int8_of

BY_VALUE = (bool, int, float, str, set, frozenset, torch.Size, torch.device)
# A plain dict has a version, which spares us reading it. That misses an empty one's `update`, a change in an
# OrderedDict's order, and on Python 3.13.0 a store to an attribute.
VERSIONED = () if sys.version_info[:3] == (3, 13, 0) else (dict,)

Edit = tuple[int, object]  # a container's or an object's id, and a key


class ObjectSnapshot:
    def __init__(self, state: State) -> None:
        int8 = [part for tensor in state.tensors.values() if (weight := int8_of(tensor)) for part in (tensor, weight)]
        filled = [*filter(None, state.containers), *map(vars, int8)]
        self._empty = [c for c in state.containers if not c]
        self._watch = DictWatch(c for c in filled if type(c) in VERSIONED)
        self._dicts_then = list(map(dict.copy, self._watch.dicts))
        others = [c for c in filled if type(c) not in VERSIONED]
        self._cells = [c for c in others if isinstance(c, types.CellType)]
        self._views = [c.values() if isinstance(c, dict) else c for c in others if not isinstance(c, types.CellType)]
        self._lengths = list(map(len, self._views))
        self._objects = state.objects
        self._keyed = state.keyed
        self._members = list(self._present_members())

    def holds(self) -> bool:
        if any(self._empty) or list(map(len, self._views)) != self._lengths:
            return False
        return self._dicts_hold() and all(map(is_, self._present_members(), self._members))

    def _dicts_hold(self) -> bool:
        """An equal value that took another's place is compared on every call, so a later change in it shows too."""
        return all(_equal(self._watch.dicts[index], self._dicts_then[index]) for index in self._watch.written())

    def _present_members(self) -> Iterable[object]:
        return chain(
            chain.from_iterable(self._views),
            map(cell_contents, self._cells),
            map(type, self._objects),
            map(vars, self._objects),
            chain.from_iterable(self._keyed),
        )


def _equal(now: Any, then: Any) -> bool:
    if now is then or type(now) is not type(then):
        return now is then
    if type(now) in (dict, OrderedDict):
        return _equal(list(now.items()), list(then.items()))
    if type(now) in (list, tuple):
        return len(now) == len(then) and all(map(_equal, now, then))
    return type(now) in BY_VALUE and now == then


class MemorySnapshot:
    """`copied` are the tensors whose contents were copied when binding. The kernels read all others in place."""

    def __init__(self, state: State, copied: Collection[Tensor] = ()) -> None:
        weights = chain.from_iterable(map(changing_parts, state.tensors.values()))
        self._tensors = list({id(tensor): tensor for tensor in chain(weights, copied)}.values())
        # The tensors inside an 8-bit weight are ours. They may move, but nothing gives them another shape.
        ours = {id(part) for int8 in filter(None, map(int8_of, state.tensors.values())) for part in int8.tensors()}
        self._shaped = [tensor for tensor in self._tensors if id(tensor) not in ours]
        self._matrices = [tensor for tensor in self._shaped if tensor.ndim > 1]
        self._copied = list(copied)
        self._held = [tensor.untyped_storage() for tensor in self._tensors]  # so that no address is used again
        self._numbers = self._present_numbers()

    def holds(self) -> bool:
        return self._present_numbers() == self._numbers

    def _present_numbers(self) -> list[object]:
        places = chain(map(Tensor.data_ptr, self._tensors), map(Tensor.numel, self._shaped))
        versions = map(attrgetter("_version"), self._copied)
        return [*places, *map(Tensor.stride, self._matrices), *versions]


class Edits:
    """Says which of a state's attributes and items were changed since it was last asked. It is cheap, and shallow."""

    def __init__(self, state: State) -> None:
        self._watch = DictWatch(container for container in state.containers if type(container) is dict)
        self._others = [c for c in state.containers if type(c) is not dict and not isinstance(c, types.CellType)]
        self._objects = state.objects
        self._copies = list(map(dict.copy, self._watch.dicts))
        self._outline = self._present_outline()

    def since_last(self) -> set[Edit]:
        edits: set[Edit] = set()
        written = self._watch.written()
        self._watch.accept()
        for index in written:
            now = self._watch.dicts[index].copy()
            then = self._copies[index]
            edited = (key for key in now | then if not _equal(now.get(key, now), then.get(key, then)))
            edits |= {(id(self._watch.dicts[index]), key) for key in edited}
            self._copies[index] = now
        outline = self._present_outline()
        owners = compress(chain(self._others, self._objects), map(ne, outline, self._outline))
        edits |= {(id(owner), None) for owner in owners}
        self._outline = outline
        return edits

    def _present_outline(self) -> list[object]:
        return [*map(len, self._others), *map(type, self._objects)]
