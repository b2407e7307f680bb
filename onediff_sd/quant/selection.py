"""Finds a pipeline's denoiser and its layers, and says which of them run at 8 bits."""

import re
from typing import Any

from torch import nn

from onediff_sd.compiler.weights import acts_on_its_own
from onediff_sd.errors import OneDiffError
from onediff_sd.quant.weights.tensor import QuantizedWeight

Layer = nn.Linear | nn.Conv2d

SENSITIVE = re.compile(
    r"conv_in|conv_out|shortcut|skip_conv|samplers"
    r"|emb|time|adaln|norm|hid_proj|caption"  # embeddings and their projections
    r"|^proj_out|to_[kv]_ip"
)
SENSITIVE_IN_A_UNET = re.compile(r"to_out|proj_out|add_[kv]_proj")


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
    if not _is_transformer(denoiser) and SENSITIVE_IN_A_UNET.search(name):
        return False
    return not SENSITIVE.search(name) and getattr(layer, "groups", 1) == 1


def _is_transformer(denoiser: nn.Module) -> bool:
    return any(name in ("blocks", "transformer_blocks", "single_transformer_blocks") for name in denoiser._modules)


def require_own_weights(layers: dict[str, Layer]) -> None:
    """Refuse layers whose weights are no longer those of the checkpoint."""
    for name, layer in layers.items():
        if isinstance(layer.weight, QuantizedWeight):
            raise OneDiffError(
                f"{name} already runs at 8 bits, and rounding it again would lose quality. "
                "Start from the float model: `load_pipeline(model, bits=16)`."
            )
        if acts_on_its_own(layer.weight):
            raise OneDiffError(f"{name} is quantized already, as a {type(layer.weight).__name__}. Start from floats.")
        if layer.weight.is_meta:
            raise OneDiffError(f"{name} has no weights in memory. Calibrate and quantize before offloading the model.")
