"""The calls on which 8-bit layers are checked against float. They are fixed, so no image depends on an earlier one."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from onediff_sd.comfyui.hints import family_of

SIDE = 32  # of the latents
TOKENS = 77


def denoiser_probe(
    model: nn.Module, config: Mapping[str, Any], device: torch.device, dtype: torch.dtype
) -> Callable[[], object] | None:
    """An early and a late step of a model with this `unet_config`. None for a kind that is not known."""
    family = family_of(model)
    if family is None or config.get("use_temporal_attention"):
        return None
    levels = torch.tensor([0.9, 0.2], device=device)
    if family == "flux":
        timesteps = levels
        text_width = config["context_in_dim"]
        pooled_width = config.get("vec_in_dim")
        others = {"guidance": torch.full((2,), 3.5, device=device, dtype=dtype)}
    else:
        timesteps = 1000 * levels
        text_width = config["context_dim"]
        pooled_width = config.get("adm_in_channels")
        others = {}
    if not text_width:
        return None
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(2, *shape, generator=generator).to(device, dtype)

    latents = noise(config["in_channels"], SIDE, SIDE)
    context = noise(TOKENS, text_width)
    y = noise(pooled_width) if pooled_width else None
    if isinstance(config.get("num_classes"), int):  # the x4 upscaler takes its image's noise level as a class
        y = torch.arange(2, device=device)
    return lambda: model(latents, timesteps, context=context, y=y, transformer_options={}, **others)


def decoder_probe(decoder: Any, device: torch.device, dtype: torch.dtype) -> Callable[[], object]:
    shape = (1, decoder.conv_in.in_channels, SIDE // 2, SIDE // 2)
    latents = 4 * torch.randn(shape, generator=torch.Generator().manual_seed(0))  # about an image's spread
    return lambda: decoder(latents.to(device, dtype))
