"""Small models with the real classes, and how tests compare what they compute."""

import copy
from importlib import resources

import diffusers
import torch
import transformers

DEMO = resources.files("onediff_sd") / "data" / "demo"
UNET = {
    "sample_size": 16,
    "block_out_channels": (16, 32),
    "layers_per_block": 1,
    "attention_head_dim": 2,
    "cross_attention_dim": 32,
    "norm_num_groups": 4,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
}
XL = {
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 80,
    "cross_attention_dim": 64,
}


def unet(**config):
    torch.manual_seed(0)
    return diffusers.UNet2DConditionModel(**UNET | config).eval()


def _parts(**unet_config):
    tokenizer = transformers.CLIPTokenizer.from_pretrained(str(DEMO / "tokenizer"))
    text = transformers.CLIPTextConfig.from_pretrained(
        str(DEMO / "text_encoder"), hidden_size=32, intermediate_size=32, projection_dim=32, dtype="float32"
    )
    return {
        "unet": unet(**unet_config),
        "vae": diffusers.AutoencoderKL(
            block_out_channels=(8, 8, 16, 16),
            norm_num_groups=2,
            sample_size=128,
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
        ).eval(),
        "text_encoder": transformers.CLIPTextModel(text).eval(),
        "tokenizer": tokenizer,
        "scheduler": diffusers.EulerDiscreteScheduler.from_pretrained(str(DEMO / "scheduler")),
    }


def _quiet(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe


def sd_pipeline(**unet_config):
    unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return _quiet(diffusers.StableDiffusionPipeline(**_parts(**unet_config), **unchecked))


def sdxl_pipeline(**unet_config):
    parts = _parts(**XL | unet_config)
    second = transformers.CLIPTextModelWithProjection(copy.deepcopy(parts["text_encoder"].config)).eval()
    pipe = diffusers.StableDiffusionXLPipeline(
        **parts, text_encoder_2=second, tokenizer_2=parts["tokenizer"], add_watermarker=False
    )
    return _quiet(pipe)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
