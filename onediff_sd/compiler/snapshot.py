"""The check at each call, in two halves: is the module as it was surveyed, and are its weights as they were bound?"""

import types
from collections import OrderedDict
from collections.abc import Collection, Iterable
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from onediff_sd.compiler.survey import Survey
from onediff_sd.compiler.weights import int8_of, storage_of

SIMPLE = frozenset({type(None), bool, int, float, str, tuple, list, set, dict, OrderedDict})  # `==` sees all of these


class ObjectSnapshot:
    def __init__(self, survey: Survey) -> None:
        int8 = [part for tensor in survey.tensors.values() if (weight := int8_of(tensor)) for part in (tensor, weight)]
        containers = [*filter(None, survey.containers), *map(vars, int8)]
        self._empty = [c for c in survey.containers if not c]
        # Most entries are attributes of plain layers, and comparing those by value is the quickest. An equal value that
        # took another's place is compared again on every call, so a later change in it shows too.
        modules = (vars(x) for x in survey.objects + survey.wrappers if isinstance(x, nn.Module))
        simple = {
            id(attributes): attributes for attributes in modules if SIMPLE.issuperset(map(type, attributes.values()))
        }
        self._attributes, self._attributes_then = list(simple.values()), list(map(dict, simple.values()))
        self._cells = [c for c in containers if isinstance(c, types.CellType)]
        self._views = [
            c.values() if isinstance(c, dict) else c
            for c in containers
            if id(c) not in simple and not isinstance(c, types.CellType)
        ]
        self._lengths = list(map(len, self._views))
        self._objects, self._keyed = survey.objects, survey.keyed
        self._classes = [kind for kind in set(map(type, survey.objects)) if hasattr(kind, "forward")]
        self._members = list(self._present_members())

    def holds(self) -> bool:
        try:
            if any(self._empty) or self._attributes != self._attributes_then:
                return False
        except (RuntimeError, ValueError):  # a tensor or an array has taken a number's place
            return False
        return list(map(len, self._views)) == self._lengths and all(map(is_, self._present_members(), self._members))

    def _present_members(self) -> Iterable[Any]:
        return chain(
            chain.from_iterable(self._views),
            map(attrgetter("cell_contents"), self._cells),
            map(type, self._objects),
            map(attrgetter("forward"), self._classes),
            chain.from_iterable(self._keyed),
        )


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
