"""Small Flux and Qwen-Image-Edit pipelines with the real classes."""

import diffusers
import torch
import transformers

from onediff_sd.bench.transformer_architectures import transformer
from tests import models


def flux():
    parts = models.sd_pipeline().components
    t5 = transformers.T5Config(vocab_size=len(parts["tokenizer"]), d_model=48, d_kv=8, d_ff=32, num_layers=1)
    sizes = {"block_out_channels": (8, 8), "norm_num_groups": 2, "latent_channels": 16, "shift_factor": 0.1}
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    pipe = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(**sizes, **blocks).eval(),
        text_encoder=parts["text_encoder"],
        tokenizer=parts["tokenizer"],
        text_encoder_2=transformers.T5EncoderModel(t5).eval(),
        tokenizer_2=parts["tokenizer"],
        transformer=transformer("flux", tiny=True, depth=2),
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def process(text, images, **_):
    """For Qwen2VLProcessor, which needs torchvision: a token for each byte, and four for an image of 4x4 patches."""
    before, after = text[0].encode().split(b"<|image_pad|>")
    ids = torch.tensor([[*before, *[256] * 4, *after]])
    pixels = torch.tensor(list(images.resize((8, 8)).tobytes())).view(16, 12) / 255
    image = {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, 4]])}
    return transformers.BatchFeature({"input_ids": ids, "attention_mask": torch.ones_like(ids), **image})


def qwen_image_edit():
    torch.manual_seed(0)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 4, 4]}
    text = {"vocab_size": 260, "hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 1}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text | heads | {"rope_parameters": rope},
        vision_config=vision | {"patch_size": 2, "temporal_patch_size": 1, "window_size": 8},
        image_token_id=256,
    )
    pipe = diffusers.QwenImageEditPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKLQwenImage(base_dim=4, dim_mult=[1, 1, 2, 2], num_res_blocks=1).eval(),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config).eval(),
        tokenizer=None,
        processor=None,
        transformer=transformer("qwen-image-edit", tiny=True, depth=1),
    )
    pipe.processor = process
    pipe.set_progress_bar_config(disable=True)
    return pipe
