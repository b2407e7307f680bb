"""Reads PEFT's LoRA layers as changes to a weight."""

from typing import Any

from torch import nn

from onediff_sd.compiler.hints import LowRank, SlowPath


def unwrap(module: Any) -> tuple[nn.Module, list[LowRank]]:
    """The layer inside a PEFT wrapper and the adapters that its `forward` would apply; any other module as it is."""
    if "base_layer" not in module._modules or not type(module).__module__.startswith("peft."):
        return module, []
    layer = module.base_layer
    if module.disable_adapters and module.merged:
        module.unmerge()  # as its `forward` would
    if module.disable_adapters or module.merged:
        return layer, []
    is_lora = type(module).__module__ == "peft.tuners.lora.layer" and isinstance(layer, nn.Linear | nn.Conv2d)
    if not is_lora or getattr(layer, "groups", 1) != 1:
        raise SlowPath("has a kind of adapter that cannot be merged")
    adapters = []
    for name in module.active_adapters:
        if name in module.lora_A:
            dropout = module.lora_dropout[name]
            if name in module.lora_variant or module.lora_bias[name] or (dropout.training and hasattr(dropout, "p")):
                raise SlowPath(f"has adapter {name}, whose DoRA, bias or dropout cannot be merged")
            adapters.append(LowRank(module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name]))
    return layer, adapters
