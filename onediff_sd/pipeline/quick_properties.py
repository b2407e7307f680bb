"""A diffusers model's `dtype` and `device`, which its pipelines ask for several times an image.

diffusers first searches every submodule for casting and offloading hooks, which takes milliseconds.
"""

from typing import Any

from torch import Tensor, nn


def quick_properties(kind: Any) -> dict[str, object]:
    """For a subclass of `kind`. There are none unless it has diffusers' own."""
    if not all(_is_diffusers_own(kind, name) for name in ("dtype", "device")):
        return {}

    def quick(name: str) -> property:
        def get(model: nn.Module) -> object:
            weight = _typical_weight(model)
            return getattr(kind, name).fget(model) if weight is None else getattr(weight, name)

        return property(get)

    return {name: quick(name) for name in ("dtype", "device")}


def all_modules(root: nn.Module) -> list[nn.Module]:
    """Several times quicker than `Module.modules`, which names each. A shared one comes more than once."""
    modules = [root]
    for module in modules:
        if module._modules:
            modules += [child for child in module._modules.values() if child is not None]
    return modules


def first_parameter(module: nn.Module) -> Tensor | None:
    """Several times quicker than the first of `Module.parameters`."""
    for parameter in module._parameters.values():
        if parameter is not None:
            return parameter
    for child in module._modules.values():
        if child is not None and (first := first_parameter(child)) is not None:
            return first
    return None


def _is_diffusers_own(kind: type, name: str) -> bool:
    getter = getattr(getattr(kind, name, None), "fget", None)
    return getattr(getter, "__module__", None) == "diffusers.models.modeling_utils"


def _typical_weight(model: nn.Module) -> Tensor | None:
    """The one that diffusers would go by. None where it might go by something else."""
    if model._keep_in_fp32_modules or any("_diffusers_hook" in vars(module) for module in all_modules(model)):
        return None
    first = first_parameter(model)
    return first if first is not None and first.is_floating_point() else None
