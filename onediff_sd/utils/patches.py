"""Tells a user's patch from what a library put in its class or module."""

from types import FunctionType, MethodType
from typing import Any


def is_patch(member: Any, libraries: tuple[str, ...]) -> bool:
    """`libraries` are packages, each with a final dot.

    A function is told by its globals, since `functools.wraps` gives a patch the original's `__module__`.
    """
    kind = type(member)  # `isinstance` would take a proxy, such as wrapt's, for what it wraps
    if kind in (MethodType, classmethod, staticmethod):
        return is_patch(member.__func__, libraries)
    if kind is FunctionType:
        home = member.__globals__.get("__name__", "")
        return not f"{home}.".startswith(libraries) or is_patch(vars(member).get("__wrapped__"), libraries)
    return callable(member) and not issubclass(kind, type) and kind.__module__ not in ("builtins", "typing")
