"""Tells which kind of Stable Diffusion a single file holds."""

from dataclasses import dataclass, field

from onediff_sd.errors import OneDiffError
from onediff_sd.pipeline.checkpoints import unet
from onediff_sd.pipeline.checkpoints.file import Checkpoint, Config
from onediff_sd.pipeline.checkpoints.text_encoders import SD1_CLIP, SD2_CLIP, SDXL_CLIP, SDXL_OPEN_CLIP, TextEncoder

FIRST_LAYER = "input_blocks.0.0.weight"
# What else comes as a single file, by a piece of a tensor's name. The first match counts.
OTHER_FILES = {
    "a LoRA. Give it to --lora": ("lora_", ".lora.", "hada_w1", "lokr_w1"),
    "a ControlNet. Give it to --controlnet": ("input_hint_block.", "controlnet_cond_embedding."),
    "a Flux model. Use its diffusers folder or hub id": ("double_blocks.",),
    "an SD3 model. Use its diffusers folder or hub id": ("joint_blocks.",),
    "a Qwen-Image model. Use its diffusers folder or hub id": (".img_mod.1.",),
    "a UNet alone, in diffusers' layout": ("time_embedding.linear_1.",),
    "a VAE. Give it to --vae": ("decoder.conv_in.",),
}

_SD_PIPELINES = {
    4: "StableDiffusionPipeline",
    8: "StableDiffusionInstructPix2PixPipeline",
    9: "StableDiffusionInpaintPipeline",
}
_SDXL_PIPELINES = {
    4: "StableDiffusionXLPipeline",
    8: "StableDiffusionXLInstructPix2PixPipeline",
    9: "StableDiffusionXLInpaintPipeline",
}
_BETAS = {
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "steps_offset": 1,
    # These three are for DDIM and PNDM. Other schedulers carry them along, for when one of those is chosen.
    "clip_sample": False,
    "set_alpha_to_one": False,
    "skip_prk_steps": True,
}
_SDXL_SCHEDULER = _BETAS | {"_class_name": "EulerDiscreteScheduler", "timestep_spacing": "leading"}


@dataclass(frozen=True)
class Family:
    """What stands in for the configs where none are given."""

    name: str
    pipelines: dict[int, str]  # by the UNet's input channels
    text_encoders: dict[str, TextEncoder]
    scheduler: Config
    image_size: int
    scaling_factor: float
    pipeline_settings: Config = field(default_factory=dict)


SD1 = Family(
    name="SD 1.x",
    pipelines=_SD_PIPELINES,
    text_encoders={"text_encoder": SD1_CLIP},
    scheduler=_BETAS | {"_class_name": "PNDMScheduler"},
    image_size=512,
    scaling_factor=0.18215,
)
SD2 = Family(
    name="SD 2.x",
    pipelines=_SD_PIPELINES,
    text_encoders={"text_encoder": SD2_CLIP},
    scheduler=_BETAS | {"_class_name": "DDIMScheduler"},
    image_size=512,
    scaling_factor=0.18215,
)
SDXL = Family(
    name="SDXL",
    pipelines=_SDXL_PIPELINES,
    text_encoders={"text_encoder": SDXL_CLIP, "text_encoder_2": SDXL_OPEN_CLIP},
    scheduler=_SDXL_SCHEDULER,
    image_size=1024,
    scaling_factor=0.13025,
)
REFINER = Family(
    name="SDXL refiner",
    pipelines={4: "StableDiffusionXLImg2ImgPipeline"},
    text_encoders={"text_encoder_2": SDXL_OPEN_CLIP},
    scheduler=_SDXL_SCHEDULER,
    image_size=1024,
    scaling_factor=0.13025,
    pipeline_settings={"requires_aesthetics_score": True, "force_zeros_for_empty_prompt": False},
)


def identify(checkpoint: Checkpoint) -> tuple[Family, str]:
    """The file's family, and the name of diffusers' pipeline for it."""
    weights = checkpoint.under(unet.PREFIX)
    if FIRST_LAYER not in weights:
        raise OneDiffError(
            f"{checkpoint.path} is not a whole SD 1.x, 2.x or SDXL checkpoint: {_what_else(checkpoint)}."
        )
    if checkpoint.under("embedder.model.visual."):
        raise OneDiffError(f"{checkpoint.path} is an unCLIP model, which cannot be loaded from a single file.")

    open_clip_comes_first = bool(checkpoint.under(*SD2_CLIP.prefixes))
    if "label_emb.0.0.weight" in weights:  # the embedding of the image's size
        family = REFINER if open_clip_comes_first else SDXL
    else:
        family = SD2 if open_clip_comes_first else SD1

    channels = weights[FIRST_LAYER].shape[1]
    if channels not in family.pipelines:
        raise OneDiffError(
            f"The UNet of {checkpoint.path} takes {channels} channels, as depth, upscaling and video models do. "
            "Those cannot be loaded from a single file: use the model's diffusers folder."
        )
    return family, family.pipelines[channels]


def _what_else(checkpoint: Checkpoint) -> str:
    for kind, pieces in OTHER_FILES.items():
        if any(piece in name for name in checkpoint.tensors for piece in pieces):
            return f"it is {kind}"
    return f"it has no {unet.PREFIX}{FIRST_LAYER}"
