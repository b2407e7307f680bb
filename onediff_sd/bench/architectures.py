"""The published architectures, with random weights: speed does not depend on training."""

from typing import Any

import diffusers
import torch
import transformers
from torch import nn

from onediff_sd.pipeline.models import location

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
VAE = {
    "block_out_channels": (128, 256, 512, 512),
    "layers_per_block": 2,
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
}


def unet(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    with device:
        return _cast(diffusers.UNet2DConditionModel(**UNETS[name]), dtype)


def pipeline(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    """It has the demo's tokenizer and scheduler, which is SDXL's."""
    demo = location("demo")
    parts = {
        "unet": unet(name, device, dtype),
        "tokenizer": transformers.CLIPTokenizer.from_pretrained(demo, subfolder="tokenizer"),
        "scheduler": diffusers.EulerDiscreteScheduler.from_pretrained(demo, subfolder="scheduler"),
    }
    with device:
        parts["vae"] = _cast(diffusers.AutoencoderKL(**VAE, sample_size=8 * UNETS[name]["sample_size"]), dtype)
        parts["text_encoder"] = _cast(transformers.CLIPTextModel(_clip(768, 12, "quick_gelu")), dtype)
        if name == "sdxl":
            second = _cast(transformers.CLIPTextModelWithProjection(_clip(1280, 32, "gelu")), dtype)
            more = {"text_encoder_2": second, "tokenizer_2": parts["tokenizer"], "add_watermarker": False}
            return diffusers.StableDiffusionXLPipeline(**parts, **more)
    unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return diffusers.StableDiffusionPipeline(**parts, **unchecked)


def _clip(width: int, depth: int, activation: str) -> Any:
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 4 * width}
    return transformers.CLIPTextConfig(
        **sizes, num_hidden_layers=depth, num_attention_heads=width // 64, hidden_act=activation
    )


def _cast(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    return nn.Module.to(model, dtype).eval()  # diffusers' own `to` warns of layers that these models do not have


def step_arguments(model: Any, batch: int, seed: int, timestep: float = 500.0, side: int = 0) -> dict[str, Any]:
    """One call of a UNet as a pipeline makes it, by default at its native size."""
    config, generator = model.config, torch.Generator().manual_seed(seed)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(model.device, model.dtype)

    arguments = {
        "sample": noise(batch, config.in_channels, *[side or config.sample_size] * 2),
        "timestep": torch.tensor(timestep, device=model.device),
        "encoder_hidden_states": noise(batch, 77, config.cross_attention_dim),
        "return_dict": False,
        **dict.fromkeys(["timestep_cond", "cross_attention_kwargs", "added_cond_kwargs"]),
    }
    if config.addition_embed_type == "text_time":
        pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        arguments["added_cond_kwargs"] = {"text_embeds": noise(batch, pooled), "time_ids": noise(batch, 6)}
    return arguments
