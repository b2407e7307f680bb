"""What the compiler may assume of diffusers' and transformers' models. The tests hold each against the plain model."""

import functools
import inspect
import numbers
import re
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onediff_sd.compiler.adapters import Unwrapped
from onediff_sd.compiler.hints import Hints, Obstacle, Size
from onediff_sd.pipeline import peft_layers
from onediff_sd.pipeline.quick_properties import quick_properties
from onediff_sd.utils.patches import is_patch
from onediff_sd.utils.types import Kwargs

LIBRARIES = ("diffusers.", "transformers.", "torch.")
DENOISERS = {"UNet2DConditionModel", "UNet2DModel", "ControlNetModel"}
VAE_HALVES = {"Decoder", "Encoder"}
# Not Qwen-Image's: it makes a tensor of a masked prompt's length, which only the slower way of tracing leaves open.
TRANSFORMERS = {
    "AuraFlowTransformer2DModel",
    "FluxTransformer2DModel",
    "LTXVideoTransformer3DModel",
    "WanTransformer3DModel",
}
ANY_SIZE = DENOISERS | TRANSFORMERS | VAE_HALVES | {"CLIPTextModel", "CLIPTextModelWithProjection"}
# These take a Python float for an integer. UNet2DModel may look it up in a table.
INTEGER_TIMESTEPS = {"UNet1DModel", "UNet2DModel", "PriorTransformer"}
CACHE_ARGUMENTS = {"use_cache", "past_key_values"}
LORA_ARGUMENTS = ("cross_attention_kwargs", "joint_attention_kwargs", "attention_kwargs")
STEADY_ARGUMENTS = ("encoder_hidden_states", "added_cond_kwargs", "controlnet_cond")
LATENT_SIZES = ("num_frames", "height", "width")
# By PEFT's adapters, IP-Adapter, `fuse_qkv_projections` and textual inversion.
ADDED = re.compile(r"\b(lora|hada|lokr|oft)_|processor\.|encoder_hid_proj|to_(added_)?q?kv\.|token_embedding")
LAYER_RECORDS = frozenset({"peft_config", "_is_hf_initialized"})  # these are left on any module
RECORDS = LAYER_RECORDS | {
    "_name_or_path", "name_or_path", "_commit_hash", "_diffusers_version", "transformers_version", "_class_name",
    "_use_default_values", "_hf_peft_config_loaded", "_output_capturing_hooks_installed", "lora_scale", "_safe_fusing",
    "_weight_conversions", "_diffusers_hook", "fuse_projections", "_use_kernels", "_kernels_mode",
}  # fmt: skip


def _name(module: nn.Module) -> str | None:
    """The name of the class whose `forward` it has, if that is a library's."""
    kind = next(base for base in type(module).__mro__ if "forward" in vars(base))
    return kind.__name__ if kind.__module__.startswith(LIBRARIES) else None


def why_not_to_compile(part: nn.Module) -> str | None:
    """For a text encoder or half of a VAE. It runs once an image, so only one graph with fused ops repays a capture."""
    if CACHE_ARGUMENTS & inspect.signature(part.forward).parameters.keys():
        return "a language model fills a cache as it goes, so only single layers could be compiled"
    if _weights_in(part, nn.Conv3d) > _weights_in(part, nn.Conv2d):
        return "its time goes to 3-D convolutions, which compiling does not speed up"
    return None


def _weights_in(module: nn.Module, kind: type[nn.Conv2d | nn.Conv3d]) -> int:
    return sum(layer.weight.numel() for layer in module.modules() if isinstance(layer, kind))


@functools.cache
def _library_bases(kind: type) -> set[str]:
    return {base.__name__ for base in kind.__mro__ if base.__module__.startswith(("diffusers.", "transformers."))}


def _derives_from(part: object, library_class: str) -> bool:
    kind: type = part.__class__
    return library_class in _library_bases(kind)


def _scales_adapters(module: nn.Module) -> bool:
    """Whether it takes its adapters' strength from an argument. Its blocks only pass that argument on."""
    return _derives_from(module, "PeftAdapterMixin") or _name(module) in DENOISERS


def serve_any_size(unet: Any) -> None:
    """Make a copy of a UNet always upsample to its skip connections' sizes, which is right at every size.

    It leaves that out only where the input's sides are multiples of two to this power.
    """
    unet.num_upsamplers = 30


def _upsampling_is_patched(unet: Any) -> bool:
    """Then upsampling to a size may differ from upsampling by a factor."""
    upsamplers = [upsampler for block in unet.up_blocks for upsampler in getattr(block, "upsamplers", None) or ()]
    forwards = [part.forward for part in (unet, *unet.up_blocks, *upsamplers)]
    return any(is_patch(function, LIBRARIES) for function in (*forwards, F.interpolate))


class DiffusersHints(Hints):
    quicker_members = staticmethod(quick_properties)

    def ignored(self, owner: object) -> frozenset[str]:
        if isinstance(owner, types.ModuleType):
            return frozenset({"USE_PEFT_BACKEND"})  # a graph has no adapters, so it serves with PEFT or without
        kind: Any = type(owner)
        return RECORDS if _library_bases(kind) else LAYER_RECORDS if isinstance(owner, nn.Module) else frozenset()

    def is_library(self, python_module: str) -> bool:
        return f"{python_module}.".startswith((*LIBRARIES, "peft."))

    def cannot_merge(self, module: nn.Module, parts: Collection[Any]) -> str | None:
        # These models scale their adapters by an argument, which `prepare` sees only in the outermost call.
        models = (part for part in parts if {"ModelMixin", "PeftAdapterMixin"} <= _library_bases(part.__class__))
        if any(model is not module or not _name(model) for model in models):
            return "wraps a diffusers model that has adapters"
        return None

    def takes_any_layout(self, parts: Collection[object]) -> bool:
        kinds = set(map(type, parts))
        return all(kind.__module__.startswith(LIBRARIES) for kind in kinds) and any(map(_library_bases, kinds))

    def returns_any_layout(self, module: nn.Module) -> bool:
        return _name(module) == "ControlNetModel"

    def unwrap(self, module: nn.Module) -> Unwrapped | None:
        if "_hf_hook" in vars(module) or getattr(vars(module).get("_diffusers_hook"), "hooks", None):
            raise Obstacle("has an offloading or caching hook")
        return peft_layers.unwrap(module)

    def own_name(self, weight: str) -> str | None:
        return None if ADDED.search(weight) else weight.replace("base_layer.", "")

    def uses_up(self, module: nn.Module) -> Collection[str]:
        return ("down_intrablock_additional_residuals",) if _name(module) in DENOISERS else ()  # a T2I-Adapter's

    def steady_arguments(self, module: nn.Module) -> Collection[str]:
        return STEADY_ARGUMENTS if _name(module) in DENOISERS else ()

    def owns_hook(self, hook: Callable[..., object]) -> bool:
        return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"

    def prepare(self, module: nn.Module, arguments: Kwargs, device: torch.device | None) -> float:
        if "timestep" in arguments and _name(module) and _derives_from(module, "ModelMixin"):
            arguments["timestep"] = _timestep_of(module, arguments, device)
        if _name(module) == "LTXVideoTransformer3DModel":
            arguments |= {n: Size(arguments[n]) for n in LATENT_SIZES if isinstance(arguments.get(n), int)}
        if _name(module) == "QwenImageTransformer2DModel":
            arguments["img_shapes"] = Positions(module, arguments["img_shapes"], arguments["encoder_hidden_states"])
        scale = 1.0
        for name in LORA_ARGUMENTS if _name(module) and _scales_adapters(module) else ():
            if (given := arguments.get(name)) is not None:
                scale = float(given.get("scale", 1.0))
                arguments[name] = {key: value for key, value in given.items() if key != "scale"} or None
        return scale

    def generalize(self, copy: Any) -> bool:
        if _name(copy) == "UNet2DConditionModel" and not _upsampling_is_patched(copy):
            serve_any_size(copy)
        if _name(copy) == "QwenImageTransformer2DModel":
            copy.pos_embed.forward = lambda positions, **_: positions.rotary
        return _name(copy) == "Upsample2D"  # it tests sizes to choose a memory layout

    def widened_for_range(self, module: nn.Module) -> bool:
        # SDXL's pipelines move a float16 VAE to float32 for each call, and back.
        return _name(module) in VAE_HALVES and all(p.dtype == torch.float16 for p in module.parameters())

    def ones_are_ordinary(self, module: nn.Module, parts: Collection[object]) -> bool:
        return _name(module) in ANY_SIZE and self.takes_any_layout(parts)

    def unbatched_arguments(self, module: nn.Module) -> Collection[str]:
        return ("img_ids", "txt_ids") if _name(module) == "FluxTransformer2DModel" else ()


class Positions:
    """Qwen-Image's rotary tensors, which a graph takes as inputs: the model caches them by exact size."""

    def __init__(self, model: Any, shapes: Any, text: Tensor) -> None:
        self.rotary = model.pos_embed(shapes, max_txt_seq_len=text.shape[1], device=text.device)
        self.shapes = shapes if getattr(model, "zero_cond_t", False) else None  # only that variant reads them

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.shapes or ())


def _timestep_of(model: nn.Module, arguments: Kwargs, device: torch.device | None) -> object:
    """A tensor on the model's device. A graph would take a number for a constant, and serve that step alone."""
    timestep = arguments["timestep"]
    sample = arguments.get("sample")
    if not isinstance(timestep, Tensor | numbers.Real):
        return timestep
    if _name(model) in INTEGER_TIMESTEPS and not isinstance(timestep, Tensor):
        dtype = torch.int64
    elif _name(model) in DENOISERS - INTEGER_TIMESTEPS or isinstance(timestep, float | np.floating):
        dtype = torch.float32  # the embedding converts to that in any case
    else:
        dtype = timestep.dtype if isinstance(timestep, Tensor) else torch.int64

    if _name(model) in DENOISERS and isinstance(sample, Tensor):  # one form, so that one graph serves all
        return _on_device(timestep, dtype, sample.device).expand(len(sample))
    is_scalar = not isinstance(timestep, Tensor) or timestep.ndim == 0
    return _on_device(timestep, dtype, device) if is_scalar else timestep


def _on_device(value: Any, dtype: torch.dtype, device: torch.device | None) -> Tensor:
    """A scalar is filled in, since a copy from the host would wait for the GPU."""
    if isinstance(value, Tensor) and (value.ndim or value.device == device):
        return value.to(device, dtype)
    return torch.full((), float(value), dtype=dtype, device=device)
