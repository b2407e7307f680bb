"""What the compiler may assume of ComfyUI's models."""

import types
from collections.abc import Collection
from typing import Any

from torch import nn

from onediff_sd.compiler.hints import Hints

LIBRARIES = ("comfy.", "einops.", "torch.")
# Those that are tested. They read `transformer_options` only to call patches, and keep no state.
KNOWN = {
    "comfy.ldm.modules.diffusionmodules.openaimodel.UNetModel": "unet",
    "comfy.ldm.flux.model.Flux": "flux",
    "comfy.ldm.modules.diffusionmodules.model.Decoder": "decoder",
    "comfy.ldm.modules.diffusionmodules.model.Encoder": "encoder",
}
LOADING_RECORDS = frozenset({"comfy_patched_weights", "prev_comfy_cast_weights"})


def family_of(module: object) -> str | None:
    return KNOWN.get(f"{type(module).__module__}.{type(module).__name__}")


class Patched:
    """Holds `transformer_options` whose patches may do anything with a tensor."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options


class ComfyHints(Hints):
    def ignored(self, owner: Any) -> frozenset[str]:
        if isinstance(owner, types.ModuleType):
            return frozenset({"interrupt_processing"})  # the sampler looks at it between steps
        return LOADING_RECORDS if isinstance(owner, nn.Module) else frozenset()

    def is_library(self, python_module: str) -> bool:
        return f"{python_module}.".startswith(LIBRARIES)

    def takes_any_layout(self, parts: Collection[Any]) -> bool:
        return True  # ComfyUI has a flag that makes any of its models channels-last

    def ones_are_ordinary(self, module: nn.Module, parts: Collection[Any]) -> bool:
        others = [part for part in parts if part is not module]
        is_known = any(family_of(part) for part in parts)
        return is_known and all(self.is_library(type(part).__module__) for part in others)
