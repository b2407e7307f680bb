"""Tells a user's patch from what a library put in its class or module."""

from types import FunctionType


def is_patch(member: object, libraries: tuple[str, ...]) -> bool:
    """A function is told by its globals, since `functools.wraps` gives a patch the original's `__module__`."""
    member = getattr(member, "__func__", member)
    if isinstance(member, FunctionType):
        return not member.__globals__.get("__name__", "").startswith(libraries)
    return callable(member) and not isinstance(member, type) and type(member).__module__ not in ("builtins", "typing")
