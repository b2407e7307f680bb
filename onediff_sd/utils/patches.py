"""Tells a user's patch from what a library put in its class or module."""

import functools
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

from torch._C._dynamo.guards import dict_version

from onediff_sd.utils.namespaces import unproxied

BUILTINS_AND_ANNOTATIONS = ("builtins", "typing", "typing_extensions")


def is_patch(member: Any, libraries: tuple[str, ...]) -> bool:
    """`libraries` are packages, each with a final dot.

    A function is told by its globals, since `functools.wraps` gives a patch the original's `__module__`.
    """

    def is_foreign(python_module: str) -> bool:
        return not f"{python_module}.".startswith(libraries)

    kind = type(member)  # `isinstance` would take a proxy, such as wrapt's, for what it wraps
    owner = member.__self__ if kind in (MethodType, BuiltinMethodType) else None
    if isinstance(owner, type) and is_foreign(owner.__module__):  # as with an `autograd.Function`'s `apply`
        return True
    if kind in (MethodType, classmethod, staticmethod):
        return is_patch(member.__func__, libraries)
    if kind is property:
        return is_patch(member.fget, libraries)
    if kind is FunctionType:
        wrapped = vars(member).get("__wrapped__")
        return is_foreign(member.__globals__.get("__name__", "")) or is_patch(wrapped, libraries)
    is_code = callable(member) or kind is functools.partialmethod
    return is_code and not issubclass(kind, type) and kind.__module__ not in BUILTINS_AND_ANNOTATIONS


def patches_in(owner: type | ModuleType, libraries: tuple[str, ...]) -> frozenset[str]:
    """The names of its patches. Quick enough for every call, since it looks again only after a write."""
    return _patches_at(dict_version(unproxied(vars(owner))), owner, libraries)


@functools.lru_cache(64)
def _patches_at(version: int, owner: type | ModuleType, libraries: tuple[str, ...]) -> frozenset[str]:
    return frozenset(name for name, member in list(vars(owner).items()) if is_patch(member, libraries))
