"""Reaches the dict that a class's namespace only shows."""

import gc
from types import MappingProxyType
from typing import Any


def unproxied(container: object) -> Any:
    """The mapping behind a read-only view. Anything else comes back as it is."""
    return gc.get_referents(container)[0] if type(container) is MappingProxyType else container
