"""Finds a pipeline's denoiser and its layers, and says which of them run at 8 bits."""

import re
from typing import Any

from torch import nn

from onediff_sd.errors import OneDiffError
from onediff_sd.quant.weight import QuantizedWeight

Layer = nn.Linear | nn.Conv2d

SENSITIVE = re.compile(
    r"conv_in|conv_out|shortcut|skip_conv|samplers"
    r"|emb|time|adaln|norm|hid_proj|caption"  # embeddings and their projections
    r"|to_out|to_add_out|proj_out"
    r"|add_[kv]_proj|to_[kv]_ip"  # K and V of a prompt
)


def denoiser_of(pipe: Any) -> nn.Module:
    return getattr(pipe, denoiser_name(pipe))


def denoiser_name(pipe: Any) -> str:
    for name in ("unet", "transformer"):
        if isinstance(getattr(pipe, name, None), nn.Module):
            return name
    raise OneDiffError(
        f"Expected a pipeline with a `unet` or a `transformer`, but this {type(pipe).__name__} has none."
    )


def layers_of(module: nn.Module, prefix: str = "") -> dict[str, Layer]:
    """Every Linear and Conv2d, under the path it has when no adapter wraps it."""
    module = without_adapters(module)
    if isinstance(module, Layer):
        return {prefix[:-1]: module}
    children = (layers_of(child, f"{prefix}{name}.") for name, child in module.named_children())
    return {name: layer for layers in children for name, layer in layers.items()}


def without_adapters(module: nn.Module) -> nn.Module:
    inner = module._modules.get("base_layer")
    return module if inner is None else without_adapters(inner)


def suits_8_bits(denoiser: nn.Module, name: str, layer: Layer) -> bool:
    """The others lose too much in 8 bits, or gain no speed."""
    parent, _, last = name.rpartition(".")
    if last in ("to_k", "to_v", "to_kv") and getattr(denoiser.get_submodule(parent), "is_cross_attention", False):
        return False
    return not SENSITIVE.search(name) and getattr(layer, "groups", 1) == 1


def needs_run_time_range(denoiser: nn.Module, name: str) -> bool:
    """The resnets at a UNet's full resolution do most of the harm, and their range changes from step to step."""
    last = len(getattr(denoiser, "up_blocks", ())) - 1
    return name.startswith(("down_blocks.0.resnets.", f"up_blocks.{last}.resnets."))


def require_own_weights(layers: dict[str, Layer]) -> None:
    """Refuse layers whose weights are no longer those of the checkpoint."""
    for name, layer in layers.items():
        if isinstance(layer.weight, QuantizedWeight):
            raise OneDiffError(
                f"{name} already runs at 8 bits, and rounding it again would lose quality. "
                "Start from the float model: `load_pipeline(model, bits=16)`."
            )
        if layer.weight.is_meta:
            raise OneDiffError(f"{name} has no weights in memory. Calibrate and quantize before offloading the model.")
