"""The arguments with which a caller of diffusers' `from_single_file` says more of a file than it says itself."""

import dataclasses

import torch
from diffusers.loaders import single_file_utils

from onediff_sd.errors import OneDiffError
from onediff_sd.pipeline.checkpoints.file import Checkpoint, Config
from onediff_sd.pipeline.checkpoints.unet import PREFIX
from onediff_sd.utils.types import Kwargs

VAE_SCALE = 8  # pixels to a latent
NAMES = (
    "original_config",
    "original_config_file",
    "prediction_type",
    "scheduler_type",
    "image_size",
    "scaling_factor",
    "extract_ema",
    "load_safety_checker",
)
SCHEDULER_TYPES = {
    "ddim": "DDIMScheduler",
    "dpm": "DPMSolverMultistepScheduler",
    "euler": "EulerDiscreteScheduler",
    "euler-ancestral": "EulerAncestralDiscreteScheduler",
    "heun": "HeunDiscreteScheduler",
    "lms": "LMSDiscreteScheduler",
    "pndm": "PNDMScheduler",
}


def original_config(options: Kwargs) -> Config:
    """The trainer's YAML file, from a path or a URL. Empty if none is given."""
    source = options.get("original_config") or options.get("original_config_file")
    if not source:
        return {}
    config = single_file_utils.fetch_original_config(str(source), options.get("local_files_only", False))
    try:
        config["model"]["params"].keys()
    except (AttributeError, KeyError, TypeError):
        raise OneDiffError(f"{source} is not a Stable Diffusion config: it has no model.params.") from None
    return config


def checkpoint_with(checkpoint: Checkpoint, original: Config, options: Kwargs) -> Checkpoint:
    """With the prediction type that the caller states, and the averaged weights if those are asked for."""
    prediction = options.get("prediction_type")
    if not prediction and original and original["model"]["params"].get("parameterization") == "v":
        prediction = "v_prediction"
    tensors = dict(checkpoint.tensors)
    if options.get("extract_ema"):
        for name in checkpoint.under(PREFIX):
            averaged = f"model_ema.diffusion_model{name.replace('.', '')}"
            tensors[PREFIX + name] = tensors.get(averaged, tensors[PREFIX + name])
    return dataclasses.replace(checkpoint, tensors=tensors, given_prediction=prediction)


def update_configs(configs: dict[str, Config], checkpoint: Checkpoint, original: Config, options: Kwargs) -> None:
    """From the trainer's config comes only what the tensors cannot tell."""
    if original:
        try:
            unet = single_file_utils.create_unet_diffusers_config_from_ldm(original, checkpoint.tensors)
        except KeyError as error:
            raise OneDiffError(f"The original_config of {checkpoint.path} lacks {error}.") from error
        if unet["attention_head_dim"]:
            configs["unet"]["attention_head_dim"] = unet["attention_head_dim"]
        if factor := original["model"]["params"].get("scale_factor"):
            configs["vae"]["scaling_factor"] = factor
    if size := options.get("image_size"):
        configs["unet"]["sample_size"] = size // VAE_SCALE
        configs["vae"]["sample_size"] = size
    if factor := options.get("scaling_factor"):
        configs["vae"]["scaling_factor"] = factor
    if kind := options.get("scheduler_type"):
        if kind not in SCHEDULER_TYPES:
            raise OneDiffError(f"There is no scheduler_type {kind!r}. Choose one of {', '.join(SCHEDULER_TYPES)}.")
        configs["scheduler"]["_class_name"] = SCHEDULER_TYPES[kind]


def safety_checker(dtype: torch.dtype, options: Kwargs) -> Kwargs:
    """It and its feature extractor, if they are asked for."""
    if not options.get("load_safety_checker"):
        return {}
    return single_file_utils._legacy_load_safety_checker(options.get("local_files_only", False), dtype)
