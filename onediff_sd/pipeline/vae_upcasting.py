"""Makes it cheap that SDXL's pipelines move a float16 VAE to float32 and back, for each use.

`Module.to` allocates every weight anew, so a compiled VAE would bind its weights and record its CUDA
graph again for each image. Here the float32 weights return to the memory that they had last time,
in one fused copy, so the compiled halves find nothing changed and a changed weight is never missed.
An 8-bit weight keeps its integers where they are, and only reports the other type.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from onediff_sd.quant.weights.tensor import QuantizedWeight

# The memory of each VAE's float32 weights. It is empty while the VAE uses them.
_float32_memory: weakref.WeakKeyDictionary[nn.Module, list[Tensor]] = weakref.WeakKeyDictionary()


def vae_members(kind: type[nn.Module]) -> dict[str, object]:
    @functools.wraps(kind.to)
    def to(vae: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        arguments = [*args, *kwargs.values()]
        # Pipelines run without gradients. A user's own cast is meant to last, and to free the old weights.
        is_cast = len(arguments) == 1 and isinstance(arguments[0], torch.dtype) and not torch.is_grad_enabled()
        if is_cast and arguments[0] == torch.float32 and _is_all(vae, torch.float16):
            _upcast(vae)
        elif is_cast and arguments[0] == torch.float16 and vae in _float32_memory and _is_all(vae, torch.float32):
            _downcast(vae)
        else:
            return kind.to(vae, *args, **kwargs)
        return vae

    def apply(vae: nn.Module, *args: object, **kwargs: object) -> nn.Module:
        """Every other move comes through here, and gives the memory back."""
        _float32_memory.pop(vae, None)
        return kind._apply(vae, *args, **kwargs)

    return {"to": to, "_apply": apply}


def _is_all(vae: nn.Module, dtype: torch.dtype) -> bool:
    """Whether the VAE holds nothing but plain or 8-bit weights of this type."""
    known = (nn.Parameter, QuantizedWeight)
    plain = all(type(p) in known and p.dtype == dtype and p.grad is None for p in vae.parameters())
    return plain and next(vae.buffers(), None) is None


def _upcast(vae: nn.Module) -> None:
    weights = _retype_8_bit_weights(vae, torch.float32)
    memory = _float32_memory.get(vae, [])
    if [(x.shape, x.device) for x in memory] != [(x.shape, x.device) for x in weights]:
        memory = [torch.empty_like(weight, dtype=torch.float32) for weight in weights]
    _move(weights, memory)
    _float32_memory[vae] = []


def _downcast(vae: nn.Module) -> None:
    weights = _retype_8_bit_weights(vae, torch.float16)
    _float32_memory[vae] = [weight.data for weight in weights]  # as the compiler has laid them out
    _move(weights, [torch.empty_like(weight, dtype=torch.float16) for weight in weights])


def _retype_8_bit_weights(vae: nn.Module, dtype: torch.dtype) -> list[nn.Parameter]:
    """Returns the other weights."""
    floats = []
    for weight in vae.parameters():
        if isinstance(weight, QuantizedWeight):
            weight.data = QuantizedWeight.holding(weight.int8, dtype, weight.history)
        else:
            floats.append(weight)
    return floats


def _move(weights: list[nn.Parameter], memory: list[Tensor]) -> None:
    with torch.inference_mode():  # which may write to tensors made in any mode
        torch._foreach_copy_(memory, weights)  # type: ignore[arg-type]
    for weight, target in zip(weights, memory):
        weight.data = target
