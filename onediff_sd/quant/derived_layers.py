"""Keeps at 8 bits the layers that diffusers makes from 8-bit ones. It would build them anew, as floats."""

import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from onediff_sd.errors import notice_once
from onediff_sd.kernels.int8 import Int8Weight
from onediff_sd.quant.selection import layers_of, without_adapters
from onediff_sd.quant.weights.rounding import laid_out, round_weight
from onediff_sd.quant.weights.state_entry import SOURCES
from onediff_sd.quant.weights.tensor import QuantizedWeight, install, ordinary_tensors

# The layers that an attention's `fuse_projections` may add, and those whose rows each has.
FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


class FuseProjections:
    """Takes the place of that method on one attention. A strong reference would delay freeing its weights."""

    def __init__(self, attention: nn.Module) -> None:
        self._attention = weakref.ref(attention)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        attention: Any = self._attention()
        type(attention).fuse_projections(attention, *args, **kwargs)
        _quantize_fused_layers(attention)

    def __reduce__(self) -> tuple[Any, ...]:
        return FuseProjections, (self._attention(),)  # so that a copy's leads to the copy


def keep_8_bits_when_fused(module: nn.Module, recurse: bool = True) -> None:
    """Call it once layers of `module` have become 8-bit. Their fusion may lie behind or ahead."""
    for attention in list(module.modules()) if recurse else [module]:
        if hasattr(type(attention), "fuse_projections"):
            vars(attention)["fuse_projections"] = FuseProjections(attention)
            _quantize_fused_layers(attention, quietly=not recurse)


@ordinary_tensors()
def _quantize_fused_layers(attention: nn.Module, quietly: bool = False) -> None:
    children: Any = {name: without_adapters(child) for name, child in attention.named_children()}
    for name in FUSED.keys() & children.keys():
        fused = children[name]
        parts = [children[part].weight for part in FUSED[name] if part in children]
        int8 = [part.int8 for part in parts if isinstance(part, QuantizedWeight)]
        if not int8 or isinstance(fused.weight, QuantizedWeight):
            continue
        if len(int8) == len(FUSED[name]) and all(_round_their_input_alike(int8[0], other) for other in int8):
            install(fused, QuantizedWeight.holding(_concatenated(int8), fused.weight.dtype))
        elif not quietly:
            notice_once(
                "Some fused projections run at 16 bits, because their parts were not quantized alike. "
                "Call unfuse_qkv_projections(); a compiled model fuses what it can by itself."
            )


def _round_their_input_alike(one: Int8Weight, other: Int8Weight) -> bool:
    return one.static == other.static and one.values.dtype == other.values.dtype and torch.equal(one.gain, other.gain)


def _concatenated(weights: list[Int8Weight]) -> Int8Weight:
    """Each row has its own scale, so nothing is rounded again."""
    values = torch.cat([weight.values.view(torch.int8) for weight in weights]).view(weights[0].values.dtype)
    return replace(weights[0], values=values, scale=torch.cat([weight.scale for weight in weights]))


@ordinary_tensors()
def keep_8_bits_in_motion_model(model: nn.Module) -> None:
    """AnimateDiff builds its UNet from a still one, and copies that one's floats into it block by block.

    No call of ours runs meanwhile, so the layers that were 8-bit become so again here. A model that
    loaded a whole state has its layers' full paths as their keys, and stays float.
    """
    if not any(kind.__name__ == "UNetMotionModel" for kind in type(model).__mro__):
        return
    for name, layer in layers_of(model).items():
        source = SOURCES.get(layer.weight)
        if source is None or layer.weight.is_meta or not f"{name}.weight".endswith(f".{source.key}"):
            continue
        int8 = source.recover(layer.weight)
        if int8 is None:  # other floats were put there, which an 8-bit layer would have quantized too
            int8 = round_weight(layer.weight, source.gain.to(layer.weight.device), source.static, source.dtype)
        install(layer, QuantizedWeight.holding(laid_out(int8), layer.weight.dtype))
    keep_8_bits_when_fused(model)
