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

from onediff_sd.pipeline.quick_properties import all_modules, quick_properties
from onediff_sd.quant.weights.tensor import QuantizedWeight

# The memory of each VAE's float32 weights. It is empty while the VAE uses them.
_float32_memory: weakref.WeakKeyDictionary[nn.Module, list[Tensor]] = weakref.WeakKeyDictionary()


def vae_members(kind: type[nn.Module]) -> dict[str, object]:
    @functools.wraps(kind.to)
    def to(vae: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        arguments = [*args, *kwargs.values()]
        # Pipelines run without gradients. A user's own cast is meant to last, and to free the old weights.
        is_cast = len(arguments) == 1 and isinstance(arguments[0], torch.dtype) and not torch.is_grad_enabled()
        dtype = arguments[0] if is_cast else None
        if dtype == torch.float32 and (weights := _weights_if_all(vae, torch.float16)):
            _upcast(vae, weights)
        elif dtype == torch.float16 and vae in _float32_memory and (weights := _weights_if_all(vae, torch.float32)):
            _downcast(vae, weights)
        else:
            return kind.to(vae, *args, **kwargs)
        return vae

    def apply(vae: nn.Module, *args: object, **kwargs: object) -> nn.Module:
        """Every other move comes through here, and gives the memory back."""
        _float32_memory.pop(vae, None)
        return kind._apply(vae, *args, **kwargs)

    return {"to": to, "_apply": apply} | quick_properties(kind)


def _weights_if_all(vae: nn.Module, dtype: torch.dtype) -> list[nn.Parameter]:
    """Its weights, if the VAE holds nothing but plain or 8-bit weights of this type. Otherwise none."""
    modules = all_modules(vae)
    by_id = {id(weight): weight for module in modules for weight in module._parameters.values() if weight is not None}
    known = (nn.Parameter, QuantizedWeight)
    plain = all(type(weight) in known and weight.dtype == dtype and weight.grad is None for weight in by_id.values())
    has_buffers = any(buffer is not None for module in modules for buffer in module._buffers.values())
    return list(by_id.values()) if plain and not has_buffers else []


def _upcast(vae: nn.Module, weights: list[nn.Parameter]) -> None:
    floats = _retype_8_bit_weights(weights, torch.float32)
    memory = _float32_memory.get(vae, [])
    if [(x.shape, x.device) for x in memory] != [(x.shape, x.device) for x in floats]:
        memory = [torch.empty_like(weight, dtype=torch.float32) for weight in floats]
    _move(floats, memory)
    _float32_memory[vae] = []


def _downcast(vae: nn.Module, weights: list[nn.Parameter]) -> None:
    floats = _retype_8_bit_weights(weights, torch.float16)
    _float32_memory[vae] = [weight.data for weight in floats]  # as the compiler has laid them out
    _move(floats, [torch.empty_like(weight, dtype=torch.float16) for weight in floats])


def _retype_8_bit_weights(weights: list[nn.Parameter], dtype: torch.dtype) -> list[nn.Parameter]:
    """Returns the other weights."""
    floats = []
    for weight in weights:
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
