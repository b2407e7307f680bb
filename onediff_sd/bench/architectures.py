"""The published UNet pipelines, with random weights: speed does not depend on training."""

import contextlib
from collections.abc import Iterator

import diffusers
import torch
import transformers
from diffusers import ControlNetModel, DiffusionPipeline, UNet2DConditionModel
from torch import Tensor, nn

from onediff_sd.pipeline.models import location
from onediff_sd.utils.types import Kwargs

UNETS: dict[str, Kwargs] = {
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

# What differs in the tiny models, which try the command on a CPU.
TINY_WIDTH = 64  # of a text encoder
TINY_UNET = {
    "sample_size": 8,
    "block_out_channels": (32, 32),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "transformer_layers_per_block": 1,
    "attention_head_dim": 2,
    "norm_num_groups": 4,
}
TINY_TEXT = {
    "sd15": {"cross_attention_dim": TINY_WIDTH},
    "sdxl": {
        "cross_attention_dim": 2 * TINY_WIDTH,
        "projection_class_embeddings_input_dim": TINY_WIDTH + 6 * 256,
    },
}
TINY_VAE = {"block_out_channels": (8,) * 4, "layers_per_block": 1, "norm_num_groups": 2}


@contextlib.contextmanager
def _building_on(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """New modules draw their weights where they will run, with no float32 copy."""
    default = torch.get_default_dtype()
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            yield
    finally:
        torch.set_default_dtype(default)


def unet(name: str, device: torch.device, dtype: torch.dtype, *, tiny: bool = False) -> UNet2DConditionModel:
    config = UNETS[name] | TINY_UNET | TINY_TEXT[name] if tiny else UNETS[name]
    with _building_on(device, dtype):
        return UNet2DConditionModel(**config).eval()


def pipeline(name: str, device: torch.device, dtype: torch.dtype, *, tiny: bool = False) -> DiffusionPipeline:
    """It has the demo's tokenizer and scheduler, which is SDXL's."""
    demo = location("demo")
    parts = {
        "unet": unet(name, device, dtype, tiny=tiny),
        "tokenizer": transformers.CLIPTokenizer.from_pretrained(demo, subfolder="tokenizer"),
        "scheduler": diffusers.EulerDiscreteScheduler.from_pretrained(demo, subfolder="scheduler"),
    }
    vae = VAE | TINY_VAE if tiny else VAE
    side = 8 * parts["unet"].config.sample_size
    with _building_on(device, dtype):
        parts["vae"] = diffusers.AutoencoderKL(**vae, sample_size=side).eval()
        parts["text_encoder"] = transformers.CLIPTextModel(_clip(768, 12, "quick_gelu", tiny)).eval()
        if name == "sdxl":
            second = transformers.CLIPTextModelWithProjection(_clip(1280, 32, "gelu", tiny)).eval()
            return diffusers.StableDiffusionXLPipeline(
                **parts, text_encoder_2=second, tokenizer_2=parts["tokenizer"], add_watermarker=False
            )
    return diffusers.StableDiffusionPipeline(
        **parts, safety_checker=None, feature_extractor=None, requires_safety_checker=False
    )


def flux_pipeline(transformer: diffusers.ModelMixin, *, tiny: bool = False) -> DiffusionPipeline:
    """It has no text encoders, so it takes a prompt's embeddings."""
    vae = (VAE | TINY_VAE if tiny else VAE) | {"latent_channels": 16, "shift_factor": 0.1159}
    with _building_on(transformer.device, transformer.dtype):
        autoencoder = diffusers.AutoencoderKL(**vae).eval()
    no_text = dict.fromkeys(["text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(scheduler=scheduler, vae=autoencoder, transformer=transformer, **no_text)


def _clip(width: int, depth: int, activation: str, tiny: bool) -> transformers.CLIPTextConfig:
    width = TINY_WIDTH if tiny else width
    return transformers.CLIPTextConfig(
        hidden_size=width,
        projection_dim=width,
        intermediate_size=4 * width,
        num_hidden_layers=2 if tiny else depth,
        num_attention_heads=width // 64,
        hidden_act=activation,
    )


def controlnet(model: UNet2DConditionModel) -> ControlNetModel:
    """A new ControlNet's last layers are zeros, which cost a GPU less power than trained ones."""
    with _building_on(model.device, model.dtype):
        net = ControlNetModel.from_unet(model).eval()
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d) and not layer.weight.any():
            layer.reset_parameters()
    return net


def step_arguments(
    model: UNet2DConditionModel,
    batch: int,
    seed: int,
    timestep: float = 500.0,
    side: int | tuple[int, int] = 0,
    tokens: int = 77,
) -> Kwargs:
    """One call of a UNet as a pipeline makes it.

    `side` is that of the latents, or their height and width; by default the native one.
    """
    config = model.config
    generator = torch.Generator().manual_seed(seed)
    side = side or config.sample_size
    height, width = (side, side) if isinstance(side, int) else side

    def noise(*shape: int) -> Tensor:
        return torch.randn(batch, *shape, generator=generator).to(model.device, model.dtype)

    arguments = {
        "sample": noise(config.in_channels, height, width),
        "timestep": torch.tensor(timestep, device=model.device),
        "encoder_hidden_states": noise(tokens, config.cross_attention_dim),
        "return_dict": False,
        **dict.fromkeys(["timestep_cond", "cross_attention_kwargs", "added_cond_kwargs"]),
    }
    if config.addition_embed_type == "text_time":
        pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        arguments["added_cond_kwargs"] = {"text_embeds": noise(pooled), "time_ids": noise(6)}
    return arguments
