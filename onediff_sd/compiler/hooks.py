"""Says whether a user's hooks run around a module's `forward`."""

from torch import nn
from torch.nn.modules import module as torch_modules

HARMLESS_HOOKS = ("onediff_sd.", "transformers.utils.output_capturing")  # by their Python module


def has_foreign_hooks(module: nn.Module) -> bool:
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return not all(getattr(hook, "__module__", "").startswith(HARMLESS_HOOKS) for hook in hooks)


def has_global_hooks() -> bool:
    return bool(torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks)
