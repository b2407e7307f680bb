"""How a pipeline tells its compiled modules that an image is being made, so that their preludes run once for it."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from operator import is_
from typing import NamedTuple

from torch import Tensor, nn

from onediff_sd.compiler.hooks import has_foreign_hooks


class Reading(NamedTuple):
    """What a prelude last read."""

    tensors: Sequence[Tensor]
    state: Hashable
    token: object


_readings: ContextVar[dict[int, Reading] | None] = ContextVar("readings", default=None)


@contextlib.contextmanager
def one_image() -> Iterator[None]:
    """The caller vouches that nothing inside writes to an argument through an alias, which advances no version."""
    token = _readings.set({})
    try:
        yield
    finally:
        _readings.reset(token)


def in_one_image() -> bool:
    return _readings.get() is not None


def is_vouched_for(module: nn.Module) -> bool:
    """Whether `one_image`'s promise covers this module's arguments. A user's hook on it could break that promise."""
    return in_one_image() and not has_foreign_hooks(module)


@contextlib.contextmanager
def prelude_token(
    reader: object, module: nn.Module, tensors: Sequence[Tensor], weights: Callable[[], Hashable]
) -> Iterator[object | None]:
    """Inside `one_image`, the same object for as long as these stay the same. None where that cannot be told.

    The prelude starts inside. Its first run in an image needs no comparing, so `weights` is only asked afterwards.
    """
    readings = _readings.get()
    if not tensors or readings is None or not is_vouched_for(module) or any(map(Tensor.is_inference, tensors)):
        yield None
        return

    def state() -> Hashable:
        return weights(), *((tensor.data_ptr(), tensor._version) for tensor in tensors)

    last = readings.get(id(reader))
    if last and all(map(is_, last.tensors, tensors)) and last.state == state():
        yield last.token
        return
    token = object()
    yield token
    readings[id(reader)] = Reading(tensors, state(), token)
