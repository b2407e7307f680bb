"""The check before each call: is the module as it was surveyed?"""

import types
from collections import OrderedDict
from collections.abc import Collection, Iterable
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from onediff_sd.compiler.survey import Survey
from onediff_sd.compiler.weights import int8_of, storage_of

SIMPLE = frozenset({type(None), bool, int, float, str, tuple, set, dict, OrderedDict})
_version, _contents = attrgetter("_version"), attrgetter("cell_contents")


class Snapshot:
    """`copied` are the tensors whose contents were copied when binding. The kernels read all others in place."""

    def __init__(self, survey: Survey, copied: Collection[Tensor] = ()) -> None:
        weights = survey.tensors.values()
        containers = survey.containers + [vars(x) for w in weights if int8_of(w) for x in (w, int8_of(w))]
        attributes = {id(vars(x)) for x in survey.objects if isinstance(x, nn.Module) and _is_simple(x)}
        dicts = [c for c in containers if isinstance(c, dict)]
        self._empty = [d for d in dicts if not d]
        self._dicts = [d for d in dicts if d and id(d) not in attributes]
        # Most entries are in these, and comparing them by value is the quickest. An equal value that took another's
        # place is compared again on every call, so a later change in it shows too.
        self._attributes = [d for d in dicts if id(d) in attributes]
        self._attributes_then = [dict(d) for d in self._attributes]
        self._cells = [c for c in containers if isinstance(c, types.CellType)]
        self._others = [c for c in containers if isinstance(c, list | set)]
        self._objects = survey.objects
        self._classes = [kind for kind in set(map(type, survey.objects)) if hasattr(kind, "forward")]
        self._tensors = [*chain.from_iterable(map(storage_of, weights)), *copied]
        self._copied = list(copied)
        self._held = [tensor.untyped_storage() for tensor in self._tensors]  # so that no address is used again
        self._members, self._numbers = [*self._present_members(), self], self._present_numbers()

    def holds(self) -> bool:
        return self.memory_holds() and self.objects_hold()

    def memory_holds(self) -> bool:
        """The quick half, which makes it safe to run what was bound."""
        return self._present_numbers() == self._numbers

    def objects_hold(self) -> bool:
        try:
            if any(self._empty) or self._attributes != self._attributes_then:
                return False
        except (RuntimeError, ValueError):  # a tensor or an array has taken a number's place
            return False
        members = chain(self._present_members(), [self])  # the last catches a change in their number
        return all(map(is_, members, self._members))

    def _present_members(self) -> Iterable[Any]:
        return chain(
            chain.from_iterable(map(dict.values, self._dicts)),
            chain.from_iterable(self._others),
            map(_contents, self._cells),
            map(type, self._objects),
            map(attrgetter("forward"), self._classes),
        )

    def _present_numbers(self) -> list[Any]:
        tensors = self._tensors
        return [*map(Tensor.data_ptr, tensors), *map(Tensor.stride, tensors), *map(_version, self._copied)]


def _is_simple(module: nn.Module) -> bool:
    """Whether its attributes are all of types whose equality leaves nothing out."""
    return SIMPLE.issuperset(map(type, vars(module).values()))
