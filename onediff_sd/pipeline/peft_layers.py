"""Reads PEFT's LoRA layers as changes to a weight."""

from typing import Any

from torch import nn

from onediff_sd.compiler.adapters import LowRank, Unwrapped
from onediff_sd.compiler.hints import SlowPath


def unwrap(module: Any) -> Unwrapped | None:
    """The layer inside a PEFT wrapper, and the adapters that the wrapper's `forward` would apply."""
    if "base_layer" not in module._modules or not type(module).__module__.startswith("peft."):
        return None
    if "forward" in vars(module):
        raise SlowPath("has an adapter and a forward of its own")
    parts = module._modules  # quicker than attributes, which counts when a LoRA is switched
    layer = parts["base_layer"]
    if module.disable_adapters and module.merged:
        module.unmerge()  # as its `forward` would
    unwrapped = Unwrapped(layer, [], [module.merged_adapters], [])
    if module.disable_adapters or module.merged:
        return unwrapped
    is_lora = type(module).__module__ == "peft.tuners.lora.layer" and isinstance(layer, nn.Linear | nn.Conv2d)
    if not is_lora or getattr(layer, "groups", 1) != 1:
        raise SlowPath("has a kind of adapter that cannot be merged")
    downs, ups, active = parts["lora_A"]._modules, parts["lora_B"]._modules, module.active_adapters
    unwrapped.containers.extend([downs, ups, active, module.scaling])
    for name in filter(downs.__contains__, active):
        down, up, dropout = downs[name], ups[name], parts["lora_dropout"][name]
        if name in module.lora_variant or module.lora_bias[name] or (dropout.training and hasattr(dropout, "p")):
            raise SlowPath(f"has adapter {name}, whose DoRA, bias or dropout cannot be merged")
        unwrapped.adapters.append(LowRank(down.weight, up.weight, module.scaling[name]))
        unwrapped.containers.extend([down._parameters, up._parameters])
        unwrapped.called.extend([down, up])
    return unwrapped
