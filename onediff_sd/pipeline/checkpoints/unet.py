"""A UNet or a ControlNet from a single file. Pruned ones, such as SSD-1B, have fewer layers in any block."""

import re

import torch
from diffusers import ControlNetModel, UNet2DConditionModel
from diffusers.loaders.single_file_utils import (
    DIFFUSERS_TO_LDM_MAPPING,
    convert_controlnet_checkpoint,
    convert_ldm_unet_checkpoint,
)

from onediff_sd.errors import OneDiffError
from onediff_sd.pipeline.checkpoints.file import Checkpoint, Config, Weights, count_numbered

PREFIX = "model.diffusion_model."
SD1_TEXT_WIDTH = 768
SD1_HEADS = 8
HEAD_WIDTH = 64  # from SD 2 on
SIZE_EMBEDDING_WIDTH = 256  # SDXL's
# Files that are offered as ControlNets but need other code, by a tensor that only they have.
OTHER_CONTROLS = {
    "lora_controlnet": "a Control-LoRA",
    "difference": "a ControlNet stored as a difference from a UNet",
    "task_embedding": "a ControlNet Union",
}


def build_unet(checkpoint: Checkpoint, config: Config, dtype: torch.dtype) -> UNet2DConditionModel:
    """`config` gives what shapes cannot tell, such as the number of heads. It is empty for the usual values."""
    original = checkpoint.under(PREFIX)
    conversion = {
        "layers_per_block": _layers_per_block(original),
        "addition_embed_type": "text_time" if "label_emb.0.0.weight" in original else None,
    }
    weights = convert_ldm_unet_checkpoint({PREFIX + name: tensor for name, tensor in original.items()}, conversion)
    found = _down_path(weights)
    found |= _up_path(weights, found)
    check_same_architecture(found, config, f"{checkpoint.path} does not fit its --config")
    settings = _usual_settings(found) | config | found
    return checkpoint.build("unet", lambda: UNet2DConditionModel.from_config(settings), weights, dtype)


def build_controlnet(checkpoint: Checkpoint, unet_config: Config, dtype: torch.dtype) -> ControlNetModel:
    """From the original layout or diffusers'. `unet_config` is that of the UNet it is for, or empty."""
    stored = checkpoint.under("control_model.", "")
    for name, kind in OTHER_CONTROLS.items():
        if name in stored or name in checkpoint.tensors:
            raise OneDiffError(f"{checkpoint.path} is {kind}, which cannot be loaded. Use a plain ControlNet.")
    if not any(name.startswith(("input_hint_block.", "controlnet_cond_embedding.")) for name in stored):
        raise OneDiffError(f"{checkpoint.path} is not a ControlNet for SD 1.x, 2.x or SDXL.")

    weights = convert_controlnet_checkpoint(stored, {"layers_per_block": _layers_per_block(stored)})
    size_embedding = DIFFUSERS_TO_LDM_MAPPING["controlnet"]["addition_embed_type"]  # the converter leaves it out
    weights |= {name: stored[original] for name, original in size_embedding.items() if original in stored}

    found = _down_path(weights)
    settings = _usual_settings(found)
    settings |= {name: unet_config[name] for name in settings if name in unet_config}
    settings |= found | _hint_path(weights)
    settings["global_pool_conditions"] = "shuffle" in checkpoint.path.name.lower()  # no tensor tells
    return checkpoint.build("controlnet", lambda: ControlNetModel.from_config(settings), weights, dtype)


def check_same_architecture(actual: Config, expected: Config, complaint: str) -> None:
    """Widths tell the families apart. Depths do not: pruned models have the widths of the full one."""
    for name in ("cross_attention_dim", "block_out_channels"):
        values = [config.get(name) for config in (actual, expected)]
        own, other = (list(value) if isinstance(value, tuple) else value for value in values)
        if own and other and own != other:
            raise OneDiffError(f"{complaint}: its {name} is {own}, not {other}. They are of different architectures.")


def _layers_per_block(original: Weights) -> int:
    """In the original layout, the first downsampler follows the input layer and one block's layers."""
    matches = filter(None, (re.match(r"input_blocks\.(\d+)\.0\.op\.", name) for name in original))
    return min((int(match[1]) for match in matches), default=count_numbered(original, "input_blocks")) - 1


def _down_path(weights: Weights) -> Config:
    """The settings that UNets and ControlNets share."""
    blocks = [f"down_blocks.{index}" for index in range(count_numbered(weights, "down_blocks"))]
    depths = [_depth(weights, block) for block in blocks]
    middle = _depth(weights, "mid_block")
    config = {
        "in_channels": weights["conv_in.weight"].shape[1],
        "block_out_channels": [len(weights[f"{block}.resnets.0.conv1.weight"]) for block in blocks],
        "layers_per_block": count_numbered(weights, "down_blocks.0.resnets"),
        "down_block_types": ["CrossAttnDownBlock2D" if depth else "DownBlock2D" for depth in depths],
        # The middle block takes its depth from the last entry, even where the last block has no attention.
        "transformer_layers_per_block": [depth or middle or 1 for depth in depths],
        "mid_block_type": _middle_type(weights),
    }
    for name, weight in weights.items():
        if name.endswith("attn2.to_k.weight"):
            config["cross_attention_dim"] = weight.shape[1]
        elif name.endswith("proj_in.weight"):
            config["use_linear_projection"] = weight.ndim == 2
        elif name == "add_embedding.linear_1.weight":
            config["addition_embed_type"] = "text_time"
            config["projection_class_embeddings_input_dim"] = weight.shape[1]
    return config


def _up_path(weights: Weights, down: Config) -> Config:
    blocks = [f"up_blocks.{index}" for index in range(count_numbered(weights, "up_blocks"))]
    depths = [_depth(weights, block) for block in blocks]
    mirrored = down["transformer_layers_per_block"][::-1]
    depths_or_unused = [depth or unused for depth, unused in zip(depths, mirrored, strict=True)]
    symmetric = depths_or_unused == mirrored and all(isinstance(depth, int) for depth in mirrored)
    return {
        "out_channels": len(weights["conv_out.weight"]),
        "up_block_types": ["CrossAttnUpBlock2D" if depth else "UpBlock2D" for depth in depths],
        "reverse_transformer_layers_per_block": None if symmetric else depths_or_unused,
    }


def _hint_path(weights: Weights) -> Config:
    """The layers that bring a control image down to the latents' size. Every second one changes the width."""
    prefix = "controlnet_cond_embedding"
    first = weights[f"{prefix}.conv_in.weight"]
    indices = range(1, count_numbered(weights, f"{prefix}.blocks"), 2)
    widths = [len(weights[f"{prefix}.blocks.{index}.weight"]) for index in indices]
    return {"conditioning_channels": first.shape[1], "conditioning_embedding_out_channels": [len(first), *widths]}


def _depth(weights: Weights, block: str) -> int | list[int]:
    """How many transformer blocks each layer of a block has: one number where all agree, 0 without attention."""
    layers = range(count_numbered(weights, f"{block}.attentions"))
    depths = [count_numbered(weights, f"{block}.attentions.{layer}.transformer_blocks") for layer in layers]
    return depths if len(set(depths)) > 1 else max(depths, default=0)


def _middle_type(weights: Weights) -> str | None:
    if count_numbered(weights, "mid_block.attentions"):
        return "UNetMidBlock2DCrossAttn"
    return "UNetMidBlock2D" if count_numbered(weights, "mid_block.resnets") else None


def _usual_settings(found: Config) -> Config:
    """What all published models have. diffusers' `attention_head_dim` is really the number of heads."""
    is_sd1 = found.get("cross_attention_dim") == SD1_TEXT_WIDTH
    heads = [max(width // HEAD_WIDTH, 1) for width in found["block_out_channels"]]
    return {
        "attention_head_dim": SD1_HEADS if is_sd1 else heads,
        "norm_num_groups": 32,
        "addition_time_embed_dim": SIZE_EMBEDDING_WIDTH if "addition_embed_type" in found else None,
    }
