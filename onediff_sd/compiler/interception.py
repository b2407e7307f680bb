"""Says whether a user's code stands between a model and PyTorch's operators, as a mode or as a patch."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from onediff_sd.utils.patches import patches_in

PYTORCH = ("torch.", "typing.", "typing_extensions.")  # where the functions in its namespaces come from
# We run none of these. Samplers patch the noise, and transformers patches `linspace` while it loads any model.
HARMLESS = {"randn", "randn_like", "linspace"}
ARITHMETIC = vars(int).keys() - vars(object).keys()  # `Tensor` has some, such as `__rsub__`, only in Python
FUNCTIONS = vars(torch._C._VariableFunctionsClass)  # type: ignore[attr-defined]
OPERATORS = frozenset({*FUNCTIONS, *vars(torch._C.TensorBase), *ARITHMETIC} - HARMLESS)


def interception() -> str | None:
    """In words, what keeps a graph from being right.

    A mode would not see into our kernels. A patched operator is in the graph already, and we call it too.
    """
    if modes := foreign_modes():
        return f"the PyTorch mode {type(modes[0]).__name__} is active; call it outside that mode"
    name = patched_operator()
    return f"{name} is patched; undo that patch before the call" if name else None


def foreign_modes() -> list[object]:
    modes = [mode for mode in _get_current_function_mode_stack() if type(mode) is not DeviceContext]
    return modes + [mode for mode in _get_current_dispatch_mode_stack() if not mode.ignore_compile_internals()]


def is_inside_a_capture() -> bool:
    return any(type(mode).__module__.startswith("onediff_sd.") for mode in _get_current_dispatch_mode_stack())


def patched_operator() -> str | None:
    for owner in (torch, Tensor):
        if names := patches_in(owner, PYTORCH) & OPERATORS:
            return f"{owner.__name__}.{min(names)}"
    return None


def patched_wrappers() -> frozenset[str]:
    """The patches that a function mode would apply twice, since it is handed each for the function inside."""
    return patches_in(F, PYTORCH) | patches_in(Tensor, PYTORCH)
