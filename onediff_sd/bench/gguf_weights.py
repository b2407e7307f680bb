"""Transformers whose weights are in GGUF's blocks, as diffusers loads them."""

import tempfile

import diffusers
import torch
from diffusers import ModelMixin
from torch import Tensor, nn

from onediff_sd.errors import OneDiffError
from onediff_sd.pipeline.components import dtype_option

BLOCK = 32


def load(
    model_class: type[ModelMixin], source: str | dict[str, Tensor], dtype: torch.dtype, **where: object
) -> ModelMixin:
    """`source` is a GGUF file or its tensors."""
    quantization = diffusers.GGUFQuantizationConfig(compute_dtype=dtype)
    try:
        return model_class.from_single_file(source, quantization_config=quantization, **dtype_option(dtype), **where)
    except (OSError, ValueError, KeyError) as error:
        raise OneDiffError(f"Cannot load these GGUF weights as a {model_class.__name__}: {error}") from error


def as_q8_0(model: ModelMixin) -> ModelMixin:
    """The model that a Q8_0 file of this one would give, with no trip to the host or the disk."""
    from diffusers.quantizers.gguf.utils import GGUFParameter
    from gguf import GGMLQuantizationType

    weights = model.state_dict()
    for key in quantized_keys(model):
        weights[key] = GGUFParameter(_q8_0(weights[key]), quant_type=GGMLQuantizationType.Q8_0)
    with tempfile.TemporaryDirectory() as folder:
        model.save_config(folder)
        return load(type(model), weights, model.dtype, config=folder, device=model.device)


def quantized_keys(model: nn.Module) -> list[str]:
    layers = model.named_modules()
    return [f"{name}.weight" for name, layer in layers if isinstance(layer, nn.Linear) and "blocks." in name]


def _q8_0(weight: Tensor) -> Tensor:
    """Each block of a row is a float16 scale, then its int8 values."""
    blocks = weight.float().unflatten(1, (-1, BLOCK))
    scales = blocks.abs().amax(2, keepdim=True) / 127
    values = (blocks / scales).round().to(torch.int8)
    return torch.cat([scales.half().view(torch.uint8), values.view(torch.uint8)], dim=2).flatten(1)
