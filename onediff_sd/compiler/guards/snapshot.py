"""The check at each call, in two halves: is the module as it was surveyed, and are its weights as they were bound?"""

import sys
import types
from collections import OrderedDict
from collections.abc import Collection, Iterable
from itertools import chain, compress, starmap
from operator import attrgetter, is_, ne
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import dict_version

from onediff_sd.compiler.guards.state import Survey
from onediff_sd.compiler.weights import int8_of, storage_of

BY_VALUE = (bool, int, float, str, set, frozenset, torch.Size, torch.device)
# A plain dict has a version, which spares us reading it. That misses an empty one's `update`, a change in an
# OrderedDict's order, and on Python 3.13.0 a store to an attribute.
VERSIONED = () if sys.version_info[:3] == (3, 13, 0) else (dict,)


class ObjectSnapshot:
    def __init__(self, survey: Survey) -> None:
        int8 = [part for tensor in survey.tensors.values() if (weight := int8_of(tensor)) for part in (tensor, weight)]
        filled = [*filter(None, survey.containers), *map(vars, int8)]
        self._empty = [c for c in survey.containers if not c]
        self._dicts = [c for c in filled if type(c) in VERSIONED]
        self._versions, self._dicts_then = list(map(dict_version, self._dicts)), list(map(dict.copy, self._dicts))
        others = [c for c in filled if type(c) not in VERSIONED]
        self._cells = [c for c in others if isinstance(c, types.CellType)]
        self._views = [c.values() if isinstance(c, dict) else c for c in others if not isinstance(c, types.CellType)]
        self._lengths = list(map(len, self._views))
        self._objects, self._keyed = survey.objects, survey.keyed
        self._classes = [kind for kind in set(map(type, survey.objects)) if hasattr(kind, "forward")]
        self._members = list(self._present_members())

    def holds(self) -> bool:
        if any(self._empty) or list(map(len, self._views)) != self._lengths:
            return False
        return self._dicts_hold() and all(map(is_, self._present_members(), self._members))

    def _dicts_hold(self) -> bool:
        """An equal value that took another's place is compared on every call, so a later change in it shows too."""
        if (versions := list(map(dict_version, self._dicts))) == self._versions:
            return True
        written = compress(zip(self._dicts, self._dicts_then), map(ne, versions, self._versions))
        return all(starmap(_equal, written))

    def _present_members(self) -> Iterable[Any]:
        return chain(
            chain.from_iterable(self._views),
            map(attrgetter("cell_contents"), self._cells),
            map(type, self._objects),
            map(attrgetter("forward"), self._classes),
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

    def __init__(self, survey: Survey, copied: Collection[Tensor] = ()) -> None:
        weights = chain.from_iterable(map(storage_of, survey.tensors.values()))
        self._tensors = list({id(tensor): tensor for tensor in chain(weights, copied)}.values())
        self._matrices = [tensor for tensor in self._tensors if tensor.ndim > 1]
        self._copied = list(copied)
        self._held = [tensor.untyped_storage() for tensor in self._tensors]  # so that no address is used again
        self._numbers = self._present_numbers()

    def holds(self) -> bool:
        return self._present_numbers() == self._numbers

    def _present_numbers(self) -> list[Any]:
        places = chain(map(Tensor.data_ptr, self._tensors), map(Tensor.numel, self._tensors))
        versions = map(attrgetter("_version"), self._copied)
        return [*places, *map(Tensor.stride, self._matrices), *versions]
