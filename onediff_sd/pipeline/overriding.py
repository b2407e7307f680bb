"""Overrides methods of one object, by giving it a subclass that passes for its own class.

Unlike a wrapper kept in the object's attributes, this survives copying and pickling, and saves nothing new.
"""

import functools
from collections.abc import Callable
from typing import Any

Members = Callable[[Any], dict[str, object]]  # from a class to what its subclass overrides


class _Alike(type):
    """`from_pipe` compares a component's exact class with the one it expects."""

    _overrides: tuple[Members, ...]

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


def inherited(kind: type, name: str) -> Callable[..., Any]:
    """Calls `kind`'s method as it is at each call, as `super()` would. Users patch diffusers' classes at any time."""

    @functools.wraps(getattr(kind, name))
    def method(*args: object, **kwargs: object) -> object:
        return getattr(kind, name)(*args, **kwargs)

    return method


def override(instance: object, members: Members) -> None:
    """Does nothing the second time. `members` must be a module's function, so that it can be pickled."""
    kind: type = type(instance)
    if not isinstance(kind, _Alike):
        instance.__class__ = _subclass(kind, (members,))
    elif members not in kind._overrides:
        instance.__class__ = _subclass(kind.__base__, (*kind._overrides, members))


@functools.cache
def _subclass(kind: type, overrides: tuple[Members, ...]) -> type:
    def reduce(self: object, protocol: int) -> tuple[object, ...]:
        state = object.__reduce_ex__(self, max(protocol, 2))[2:]
        return _new, (kind, overrides), *state

    names: dict[str, object] = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__doc__": kind.__doc__,
    }
    for members in overrides:
        names |= members(kind)
    metaclass = type("Alike", (_Alike, type(kind)), {"_overrides": overrides})
    return metaclass(kind.__name__, (kind,), names | {"__reduce_ex__": reduce})


def _new(kind: type, overrides: tuple[Members, ...]) -> object:
    return object.__new__(_subclass(kind, overrides))
