"""What the compiler may assume of ComfyUI's models."""

import functools
import types
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from onediff_sd.comfyui.denoiser import Denoiser
from onediff_sd.comfyui.options import for_block, for_model
from onediff_sd.compiler.hints import Hints
from onediff_sd.compiler.interception import patched_wrappers
from onediff_sd.utils.types import Kwargs

LIBRARIES = ("comfy.", "einops.", "torch.")
# The classes that are tested. They keep no state.
KNOWN = {
    "comfy.ldm.modules.diffusionmodules.openaimodel.UNetModel": "unet",
    "comfy.ldm.flux.model.Flux": "flux",
    "comfy.ldm.modules.diffusionmodules.model.Decoder": "decoder",
    "comfy.ldm.modules.diffusionmodules.model.Encoder": "encoder",
}
SPATIAL_TRANSFORMER = "comfy.ldm.modules.attention.SpatialTransformer"
CROSS_ATTENTION = "comfy.ldm.modules.attention.CrossAttention"
# What is compiled when a patch keeps its model from being one graph.
BLOCKS = {
    SPATIAL_TRANSFORMER,
    "comfy.ldm.modules.attention.BasicTransformerBlock",
    CROSS_ATTENTION,
    "comfy.ldm.flux.layers.DoubleStreamBlock",
    "comfy.ldm.flux.layers.SingleStreamBlock",
}
LOADING_RECORDS = frozenset({"comfy_patched_weights", "prev_comfy_cast_weights", "onediff_sd"})


def family_of(module: object) -> str | None:
    return KNOWN.get(_class_name(module))


def _class_name(module: object) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


class Counting(TorchFunctionMode):
    """Flux numbers its patches with `linspace`, which would tie a graph to one size. `arange` does not."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.linspace and len(args) == 2 and isinstance(kwargs.get("steps"), torch.SymInt):
            first, last = args
            if last - first == kwargs["steps"] - 1:
                numbers = torch.arange(first, last + 1, device=kwargs.get("device"))
                return numbers.to(kwargs.get("dtype") or torch.get_default_dtype())
        return function(*args, **kwargs)


def _counting(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with Counting():
        return function(*args, **kwargs)


class ComfyHints(Hints):
    def ignored(self, owner: object) -> frozenset[str]:
        if isinstance(owner, types.ModuleType):
            return frozenset({"interrupt_processing"})  # the sampler looks at it between steps
        return LOADING_RECORDS if isinstance(owner, nn.Module) else frozenset()

    def is_library(self, python_module: str) -> bool:
        return f"{python_module}.".startswith(LIBRARIES)

    def takes_any_layout(self, parts: Collection[object]) -> bool:
        return True  # ComfyUI has a flag that makes any of its models channels-last

    def uses_up(self, module: nn.Module) -> Collection[str]:
        return ("transformer_options",) if _class_name(module) == SPATIAL_TRANSFORMER else ()

    def is_cancellation(self, error: Exception) -> bool:
        return type(error).__name__ == "InterruptProcessingException"  # some releases' layers raise it

    def prepare(self, module: Any, arguments: Kwargs, device: torch.device | None) -> float:
        options = arguments.get("transformer_options")
        if options is None:
            return 1.0
        if _class_name(module) == SPATIAL_TRANSFORMER:  # what its `forward` leaves there for later patches
            options["activations_shape"] = list(arguments["x"].shape)
            options["block_index"] = len(module.transformer_blocks) - 1
        if isinstance(module, Denoiser):
            arguments["transformer_options"] = for_model(options, is_known=bool(family_of(module.model)))
        elif _class_name(module) in BLOCKS and not any("forward" in vars(part) for part in module.modules()):
            arguments["transformer_options"] = for_block(options, calls_patches=_class_name(module) != CROSS_ATTENTION)
        return 1.0

    def generalize(self, copy: Any) -> bool:
        if family_of(copy) == "flux" and "pad" not in patched_wrappers():  # `process_img` pads
            copy.process_img = functools.partial(_counting, copy.process_img)
        return False

    def ones_are_ordinary(self, module: nn.Module, parts: Collection[object]) -> bool:
        others = [part for part in parts if part is not module]
        is_known = any(family_of(part) or _class_name(part) in BLOCKS for part in parts)
        return is_known and all(self.is_library(type(part).__module__) for part in others)
