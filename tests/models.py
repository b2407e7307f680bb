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


def sd21_pipeline():
    pipe = sd_pipeline(use_linear_projection=True, upcast_attention=True, attention_head_dim=(1, 2))
    pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config, prediction_type="v_prediction")
    return pipe


def lcm_pipeline():
    pipe = sd_pipeline(time_cond_proj_dim=32)
    pipe.scheduler = diffusers.LCMScheduler.from_config(pipe.scheduler.config)
    return _quiet(diffusers.LatentConsistencyModelPipeline.from_pipe(pipe))


def inpainting_pipeline():
    return _quiet(diffusers.StableDiffusionInpaintPipeline.from_pipe(sd_pipeline(in_channels=9)))


def refiner_pipeline():
    parts = sdxl_pipeline(cross_attention_dim=32, projection_class_embeddings_input_dim=72).components
    parts |= {"text_encoder": None, "tokenizer": None, "requires_aesthetics_score": True, "add_watermarker": False}
    return _quiet(diffusers.StableDiffusionXLImg2ImgPipeline(**parts))


def controlnet(seed=0):
    """For `sd_pipeline`. A new ControlNet's last layers are zeros, so these are given weights."""
    torch.manual_seed(seed)
    config = {name: value for name, value in UNET.items() if name not in ("sample_size", "up_block_types")}
    net = diffusers.ControlNetModel(**config, conditioning_embedding_out_channels=(16, 16, 16, 16)).eval()
    for layer in net.modules():
        if isinstance(layer, torch.nn.Conv2d) and not layer.weight.any():
            layer.reset_parameters()
    return net


def ip_adapter(unet):
    """What `load_ip_adapter` takes, for image embeddings of width 32."""
    torch.manual_seed(0)
    width = unet.config.cross_attention_dim
    layers = torch.nn.ModuleDict({"proj": torch.nn.Linear(32, 4 * width), "norm": torch.nn.LayerNorm(width)})
    crossing = [unet.get_submodule(n.removesuffix(".processor")) for n in unet.attn_processors if ".attn2." in n]
    weights = {
        f"{2 * index + 1}.{name}.weight": torch.randn(attention.inner_dim, width) / width**0.5
        for index, attention in enumerate(crossing)
        for name in ("to_k_ip", "to_v_ip")
    }
    return {"image_proj": layers.state_dict(), "ip_adapter": weights}


def lora(module, targets, rank=4, size=0.3, part="unet", seed=0):
    """What `load_lora_weights` takes. It changes each layer whose name ends in a target by `size` of its weight."""
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, layer in module.named_modules():
        if name.endswith(targets):
            rows, *rest = layer.weight.shape
            down, up = (torch.randn(shape, generator=generator) for shape in ((rank, *rest), (rows, rank)))
            down /= down[0].numel() ** 0.5
            up *= size * layer.weight.float().norm().item() / (up @ down.flatten(1)).norm()
            weights[f"{part}.{name}.lora_A.weight"] = down
            weights[f"{part}.{name}.lora_B.weight"] = up.view(rows, rank, *[1] * (down.ndim - 2))
    return weights


def fine_tuned(module, seed=0):
    """The state of another checkpoint, near enough to this one to share its calibration."""
    generator = torch.Generator().manual_seed(seed)
    state = module.state_dict()
    return {name: x * (1 + 0.2 * torch.randn(x.shape, generator=generator)).to(x) for name, x in state.items()}


def projection(actual, expected):
    """How much of `expected` is in `actual`. Noise hardly moves it."""
    actual = actual.double().flatten()
    expected = expected.double().flatten()
    return (actual @ expected / (expected @ expected)).item()


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
