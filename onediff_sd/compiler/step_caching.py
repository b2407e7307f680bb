"""How a step cache asks a compiled denoiser for its deep feature, or hands it one to skip the deep part."""

import contextlib
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn


class Feature(NamedTuple):
    """What a denoiser's deep part gave. A forecast of it is `feature._replace(values=...)`."""

    values: Tensor  # the caller's own; its layout is the compiler's affair
    origin: Hashable  # the weights, the graph and the shapes that it fits


@dataclass
class Step:
    """One call of a module. The first two fields are the request, and the others what came of it.

    A module that cannot be cut, or that runs in parts, makes a full step and gives no feature.
    """

    forecast: Feature | None = None  # given one that fits, the deep part is skipped
    dropped_outputs: tuple[int, ...] | None = None  # instead of any cut: these of the flat outputs become None
    feature: Feature | None = None  # from a full step
    skipped: bool = False
    unread: frozenset[str] = frozenset()  # the paths of the tensor arguments that a cached step does without


_steps: ContextVar[tuple[tuple[int, Step], ...]] = ContextVar("steps", default=())


@contextlib.contextmanager
def caching(module: nn.Module, step: Step) -> Iterator[Step]:
    """It holds for the calls of `module` inside, in this thread alone."""
    token = _steps.set(((id(vars(module)), step), *_steps.get()))
    try:
        yield step
    finally:
        _steps.reset(token)


def step_for(module: nn.Module) -> Step | None:
    """A compiled module and its plain one share their `__dict__`."""
    return next((step for owner, step in _steps.get() if owner == id(vars(module))), None)
