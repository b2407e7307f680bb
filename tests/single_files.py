"""Writes diffusers' models as single files in Stable Diffusion's original layout, at any size."""

import re
from pathlib import Path

import torch
from safetensors.torch import save_file

# Patterns and their replacements, in order.
RESNET_NAMES = {
    r"(resnets\.\d+)\.norm1": r"\1.in_layers.0",
    r"(resnets\.\d+)\.conv1": r"\1.in_layers.2",
    r"(resnets\.\d+)\.norm2": r"\1.out_layers.0",
    r"(resnets\.\d+)\.conv2": r"\1.out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
OUTER_NAMES = {
    r"^time_embedding\.linear_(\d)": lambda m: f"time_embed.{2 * int(m[1]) - 2}",
    r"^add_embedding\.linear_(\d)": lambda m: f"label_emb.0.{2 * int(m[1]) - 2}",
    "^conv_in": "input_blocks.0.0",
    "^conv_norm_out": "out.0",
    "^conv_out": "out.2",
    r"^mid_block\.resnets\.(\d)": lambda m: f"middle_block.{2 * int(m[1])}",
    r"^mid_block\.attentions\.0": "middle_block.1",
}
CONTROLNET_NAMES = {
    r"^controlnet_cond_embedding\.conv_in": "input_hint_block.0",
    r"^controlnet_cond_embedding\.blocks\.(\d)": lambda m: f"input_hint_block.{2 * int(m[1]) + 2}",
    r"^controlnet_cond_embedding\.conv_out": "input_hint_block.14",
    r"^controlnet_down_blocks\.(\d+)": r"zero_convs.\1.0",
    "^controlnet_mid_block": "middle_block_out.0",
}
OPEN_CLIP_NAMES = {
    r"^embeddings\.position_embedding\.weight": "positional_embedding",
    r"^embeddings\.": "",
    "^final_layer_norm": "ln_final",
    r"^encoder\.layers": "transformer.resblocks",
    "layer_norm": "ln_",
    "fc1": "c_fc",
    "fc2": "c_proj",
    "self_attn": "attn",
}


def renamed(name, names):
    for pattern, replacement in names.items():
        name = re.sub(pattern, replacement, name)
    return name


def prefixed(prefix, weights):
    return {prefix + name: weight for name, weight in weights.items()}


def unet_names(unet):
    """Patterns for `renamed`, which turn the name of a layer or tensor of a UNet or ControlNet into the original."""
    stride = unet.config.layers_per_block + 1

    def upsampler(match):
        block = int(match[1])
        position = 2 if hasattr(unet.up_blocks[block], "attentions") else 1
        return f"output_blocks.{stride * block + stride - 1}.{position}"

    return (
        RESNET_NAMES
        | OUTER_NAMES
        | CONTROLNET_NAMES
        | {
            r"^down_blocks\.(\d)\.resnets\.(\d)": lambda m: f"input_blocks.{stride * int(m[1]) + int(m[2]) + 1}.0",
            r"^down_blocks\.(\d)\.attentions\.(\d)": lambda m: f"input_blocks.{stride * int(m[1]) + int(m[2]) + 1}.1",
            r"^down_blocks\.(\d)\.downsamplers\.0\.conv": lambda m: f"input_blocks.{stride * (int(m[1]) + 1)}.0.op",
            r"^up_blocks\.(\d)\.resnets\.(\d)": lambda m: f"output_blocks.{stride * int(m[1]) + int(m[2])}.0",
            r"^up_blocks\.(\d)\.attentions\.(\d)": lambda m: f"output_blocks.{stride * int(m[1]) + int(m[2])}.1",
            r"^up_blocks\.(\d)\.upsamplers\.0": upsampler,
        }
    )


def unet_weights(unet):
    """Of a UNet or a ControlNet, without a prefix."""
    names = unet_names(unet)
    return {renamed(name, names): weight for name, weight in unet.state_dict().items()}


def vae_weights(vae):
    """Without a prefix, as in a VAE's own file."""
    last = len(vae.config.block_out_channels) - 1
    names = {
        "conv_shortcut": "nin_shortcut",
        "conv_norm_out": "norm_out",
        "group_norm": "norm",
        r"to_out\.0": "proj_out",
        "to_([qkv])": r"\1",
        r"down_blocks\.(\d)\.resnets": r"down.\1.block",
        r"down_blocks\.(\d)\.downsamplers\.0": r"down.\1.downsample",
        r"mid_block\.resnets\.(\d)": lambda m: f"mid.block_{int(m[1]) + 1}",
        r"mid_block\.attentions\.0": "mid.attn_1",
        r"up_blocks\.(\d)\.resnets": lambda m: f"up.{last - int(m[1])}.block",
        r"up_blocks\.(\d)\.upsamplers\.0": lambda m: f"up.{last - int(m[1])}.upsample",
    }
    weights = {renamed(name, names): weight for name, weight in vae.state_dict().items()}
    # The original's attention is made of 1x1 convolutions.
    return {name: weight[..., None, None] if weight.ndim == 2 else weight for name, weight in weights.items()}


def clip_weights(encoder):
    return {name.removeprefix("text_model."): weight for name, weight in encoder.state_dict().items()}


def open_clip_weights(encoder):
    weights = {renamed(name, OPEN_CLIP_NAMES): weight for name, weight in clip_weights(encoder).items()}
    for layer in range(encoder.config.num_hidden_layers):
        attention = f"transformer.resblocks.{layer}.attn"
        for kind in ("weight", "bias"):
            projections = [weights.pop(f"{attention}.{letter}_proj.{kind}") for letter in "qkv"]
            weights[f"{attention}.in_proj_{kind}"] = torch.cat(projections)
    if "text_projection.weight" in weights:
        weights["text_projection"] = weights.pop("text_projection.weight").T
    return weights


def original_layout(pipe):
    """The tensors of a pipeline's single file. One that is not SDXL is SD 2.x if its UNet has linear projections."""
    weights = prefixed("model.diffusion_model.", unet_weights(pipe.unet))
    weights |= prefixed("first_stage_model.", vae_weights(pipe.vae))
    if not hasattr(pipe, "text_encoder_2"):
        if pipe.unet.config.use_linear_projection:
            return weights | prefixed("cond_stage_model.model.", open_clip_weights(pipe.text_encoder))
        return weights | prefixed("cond_stage_model.transformer.text_model.", clip_weights(pipe.text_encoder))
    if pipe.text_encoder is None:  # the refiner
        return weights | prefixed("conditioner.embedders.0.model.", open_clip_weights(pipe.text_encoder_2))
    weights |= prefixed("conditioner.embedders.0.transformer.text_model.", clip_weights(pipe.text_encoder))
    return weights | prefixed("conditioner.embedders.1.model.", open_clip_weights(pipe.text_encoder_2))


def save_weights(weights, path, metadata=None):
    save_file({name: weight.contiguous() for name, weight in weights.items()}, path, metadata)
    return Path(path)


def save_single_file(pipe, path, metadata=None):
    return save_weights(original_layout(pipe), path, metadata)


def save_configs(pipe, folder):
    """A diffusers folder without weights, for `--config`."""
    folder = Path(folder)
    pipe.save_config(folder)
    for name, part in pipe.components.items():
        if hasattr(part, "save_config"):
            part.save_config(folder / name)
        elif isinstance(part, torch.nn.Module):
            part.config.save_pretrained(folder / name)
        elif part is not None:
            part.save_pretrained(folder / name)
    return folder
