"""The published architectures, with random weights: speed does not depend on training."""

from typing import Any

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel

UNETS: dict[str, dict[str, Any]] = {
    "sd15": {"sample_size": 64, "cross_attention_dim": 768, "attention_head_dim": 8},
    "sdxl": {
        "sample_size": 128,
        "block_out_channels": (320, 640, 1280),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        "transformer_layers_per_block": (1, 2, 10),
        "attention_head_dim": (5, 10, 20),
        "cross_attention_dim": 2048,
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
}


def unet(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    with device:
        return torch.nn.Module.to(UNet2DConditionModel(**UNETS[name]), dtype).eval()


def vae(device: torch.device, dtype: torch.dtype) -> Any:
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    with device:
        model = AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks)
        return torch.nn.Module.to(model, dtype).eval()


def step_arguments(model: Any, batch: int, seed: int, timestep: float = 500.0) -> dict[str, Any]:
    """One call of a UNet at its native size, as a pipeline makes it."""
    config, generator = model.config, torch.Generator().manual_seed(seed)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(model.device, model.dtype)

    arguments = {
        "sample": noise(batch, config.in_channels, config.sample_size, config.sample_size),
        "timestep": torch.tensor(timestep, device=model.device),
        "encoder_hidden_states": noise(batch, 77, config.cross_attention_dim),
        "return_dict": False,
    }
    if config.addition_embed_type == "text_time":
        pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        arguments["added_cond_kwargs"] = {"text_embeds": noise(batch, pooled), "time_ids": noise(batch, 6)}
    return arguments
