"""A VAE from a single file: its own, or a whole model's."""

import torch
from diffusers import AutoencoderKL
from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

from onediff_sd.errors import OneDiffError
from onediff_sd.pipeline.checkpoints.file import Checkpoint, Config, Weights, count_numbered

PREFIXES = ("first_stage_model.", "vae.")
PARTS = ("encoder.", "decoder.", "quant_conv.", "post_quant_conv.")  # a trainer's file also has its loss and EMA
# How the denoiser's latents relate to the VAE's. No tensor of the VAE tells.
LATENT_SETTINGS = ("scaling_factor", "shift_factor", "latents_mean", "latents_std")
EARLY_DIFFUSERS_NAMES = {".query.": ".to_q.", ".key.": ".to_k.", ".value.": ".to_v.", ".proj_attn.": ".to_out.0."}


def build_vae(checkpoint: Checkpoint, config: Config, dtype: torch.dtype) -> AutoencoderKL:
    """From the original layout or diffusers'. `config` is that of the VAE that the model was made for."""
    stored = {name: tensor for name, tensor in checkpoint.under(*PREFIXES, "").items() if name.startswith(PARTS)}
    if "decoder.conv_in.weight" not in stored:
        raise OneDiffError(
            f"{checkpoint.path} holds no VAE of Stable Diffusion's kind. "
            "Name one with --vae: a folder, a hub id or a .safetensors file."
        )
    weights = _in_diffusers_layout(stored)
    found = _architecture(weights)
    if found["block_out_channels"] != list(config.get("block_out_channels", ())):
        config = {name: config[name] for name in (*LATENT_SETTINGS, "sample_size") if name in config}
    return checkpoint.build("vae", lambda: AutoencoderKL.from_config(config | found), weights, dtype)


def _in_diffusers_layout(stored: Weights) -> Weights:
    levels = count_numbered(stored, "decoder.up")
    if levels:
        return convert_ldm_vae_checkpoint(stored, dict.fromkeys(("down_block_types", "up_block_types"), range(levels)))
    for early, present in EARLY_DIFFUSERS_NAMES.items():
        stored = {name.replace(early, present): tensor for name, tensor in stored.items()}
    return stored


def _architecture(weights: Weights) -> Config:
    levels = count_numbered(weights, "decoder.up_blocks")
    widths = [len(weights[f"encoder.down_blocks.{level}.resnets.0.conv1.weight"]) for level in range(levels)]
    return {
        "block_out_channels": widths,
        "down_block_types": ["DownEncoderBlock2D"] * levels,
        "up_block_types": ["UpDecoderBlock2D"] * levels,
        "layers_per_block": count_numbered(weights, "encoder.down_blocks.0.resnets"),
        "latent_channels": weights["decoder.conv_in.weight"].shape[1],
        "use_quant_conv": "quant_conv.weight" in weights,
        "use_post_quant_conv": "post_quant_conv.weight" in weights,
    }
