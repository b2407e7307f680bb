"""Reads PEFT's LoRA, DoRA, LoHa and LoKr layers as changes of a weight."""

from typing import Any

from torch import nn

from onediff_sd.compiler.adapters import Change, Hadamard, Kronecker, LowRank, Unwrapped
from onediff_sd.compiler.hints import Obstacle

LORA = "peft.tuners.lora.layer"
LYCORIS = {"peft.tuners.loha.layer": Hadamard.of, "peft.tuners.lokr.layer": Kronecker.of}
DORA_VARIANTS = ("DoraLinearVariant", "DoraConv2dVariant")


def unwrap(wrapper: Any) -> Unwrapped | None:
    """The layer inside a PEFT wrapper, and the adapters that the wrapper's `forward` would apply."""
    home = type(wrapper).__module__
    if "base_layer" not in wrapper._modules or not home.startswith("peft."):
        return None
    if "forward" in vars(wrapper):
        raise Obstacle("has an adapter and a forward of its own")
    if wrapper.disable_adapters and wrapper.merged:
        wrapper.unmerge()  # as its `forward` would
    layer = wrapper._modules["base_layer"]  # quicker than an attribute, which counts when a LoRA is switched
    unwrapped = Unwrapped(layer, adapters=[], containers=[wrapper.merged_adapters], called=[])
    if wrapper.disable_adapters or wrapper.merged:
        return unwrapped
    is_plain_layer = isinstance(layer, nn.Linear | nn.Conv2d) and vars(layer).get("groups", 1) == 1
    if not is_plain_layer or home not in (LORA, *LYCORIS):
        raise Obstacle("has a kind of adapter that cannot be merged")
    unwrapped.containers.extend([wrapper.active_adapters, wrapper.scaling])
    if home == LORA:
        _read_loras(wrapper, unwrapped)
    else:
        _read_lycoris(wrapper, unwrapped)
    return unwrapped


def _read_loras(wrapper: Any, unwrapped: Unwrapped) -> None:
    downs = wrapper._modules["lora_A"]._modules
    ups = wrapper._modules["lora_B"]._modules
    unwrapped.containers.extend([downs, ups])
    for name in wrapper.active_adapters:
        if name not in downs:
            continue
        dropout = wrapper._modules["lora_dropout"][name]
        if wrapper.lora_bias[name] or (dropout.training and hasattr(dropout, "p")):
            raise Obstacle(f"has adapter {name}, whose bias or dropout cannot be merged")
        parts = [ups[name], downs[name]]
        change = Change(LowRank(ups[name].weight, downs[name].weight), wrapper.scaling[name])
        if name in wrapper.lora_variant:
            variant = type(wrapper.lora_variant[name]).__name__
            if variant not in DORA_VARIANTS:
                raise Obstacle(f"has adapter {name}, whose {variant} cannot be merged")
            magnitudes = wrapper.lora_magnitude_vector._modules
            change.magnitude = magnitudes[name].weight
            parts.append(magnitudes[name])
            unwrapped.containers.append(magnitudes)
        unwrapped.adapters.append(change)
        unwrapped.containers.extend(part._parameters for part in parts)
        unwrapped.called.extend(parts)


def _read_lycoris(wrapper: Any, unwrapped: Unwrapped) -> None:
    by_role = {role: wrapper._modules[role]._parameters for role in wrapper.adapter_layer_names}
    unwrapped.containers.extend([*by_role.values(), wrapper.rank_dropout, wrapper.module_dropout])
    for name in wrapper.active_adapters:
        tensors = {role: by_name[name] for role, by_name in by_role.items() if name in by_name}
        if not tensors:
            continue
        if wrapper.training and (wrapper.rank_dropout[name] or wrapper.module_dropout[name]):
            raise Obstacle(f"has adapter {name}, whose dropout cannot be merged")
        update = LYCORIS[type(wrapper).__module__](tensors)
        unwrapped.adapters.append(Change(update, wrapper.scaling[name]))
