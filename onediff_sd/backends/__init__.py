"""What runs a captured graph. A backend is a file or folder here with a subclass of `interface.Backend`."""

import importlib
from typing import TYPE_CHECKING

from onediff_sd.errors import OneDiffError

if TYPE_CHECKING:
    from onediff_sd.backends.interface import Backend

BACKENDS = {"fused": "Fused", "inductor": "Inductor", "oneflow": "OneFlow"}  # the first is the default


def backend_class(name: str | None) -> "type[Backend]":
    if name not in (None, *BACKENDS):
        raise OneDiffError(f"There is no backend {name!r}. Leave it out, or choose from: {', '.join(BACKENDS)}.")
    name = name or next(iter(BACKENDS))
    return getattr(importlib.import_module(f"{__name__}.{name}"), BACKENDS[name])
