"""A pipeline from a whole SD 1.x, SD 2.x or SDXL model in one file."""

import inspect
from pathlib import Path

import diffusers
import torch
from diffusers import DiffusionPipeline, UNet2DConditionModel
from transformers import CLIPTokenizer

from onediff_sd.errors import OneDiffError, notice_once
from onediff_sd.pipeline import hub
from onediff_sd.pipeline.checkpoints import noise_schedule, overrides
from onediff_sd.pipeline.checkpoints.families import SD2, Family, identify
from onediff_sd.pipeline.checkpoints.file import Checkpoint, Config
from onediff_sd.pipeline.checkpoints.text_encoders import TextEncoder, build_text_encoder
from onediff_sd.pipeline.checkpoints.unet import build_unet
from onediff_sd.pipeline.checkpoints.vae import build_vae
from onediff_sd.pipeline.components import load_vae, naming_missing_tensors
from onediff_sd.pipeline.models import INDEX, config_folder, read_config
from onediff_sd.utils.types import Kwargs

SD2_V_IMAGE_SIZE = 768
PIPELINE_SETTINGS = ("force_zeros_for_empty_prompt", "requires_aesthetics_score", "add_watermarker")
# These of `from_single_file`'s arguments ask for what is done in any case.
NEEDLESS = ("safety_checker", "use_safetensors", "low_cpu_mem_usage", "num_in_channels", "variant")


def open_checkpoint(
    path: Path,
    pipeline_class: type[DiffusionPipeline] | None,
    *,
    config: str | None,
    vae: str | None,
    dtype: torch.dtype,
    options: Kwargs,
) -> DiffusionPipeline:
    """`options` are the arguments of diffusers' `from_single_file`, such as parts to use in place of the file's."""
    original = overrides.original_config(options)
    checkpoint = overrides.checkpoint_with(Checkpoint.read(path), original, options)
    family, class_name = identify(checkpoint)
    pipeline_class = pipeline_class or getattr(diffusers, class_name)
    parameters = inspect.signature(pipeline_class).parameters
    unet_settings = options.keys() & inspect.signature(UNet2DConditionModel).parameters.keys()
    for name in options.keys() - {*parameters, *unet_settings, *hub.OPTIONS, *overrides.NAMES, *NEEDLESS}:
        notice_once(f"{name} means nothing for the single file {path}, and is ignored.")

    parts = options | overrides.safety_checker(dtype, options)
    with naming_missing_tensors(checkpoint):
        configs = _given_configs(checkpoint, family, config, options) if config else _usual_configs(checkpoint, family)
        overrides.update_configs(configs, checkpoint, original, options)
        configs["unet"] |= {name: options[name] for name in unet_settings}
        configs["vae"] |= noise_schedule.latent_settings(checkpoint)
        if "scheduler" not in parts:
            parts["scheduler"] = noise_schedule.build_scheduler(checkpoint, configs["scheduler"])
        for name, kind in family.text_encoders.items():
            tokenizer = name.replace("text_encoder", "tokenizer")
            if tokenizer not in parts:
                parts[tokenizer] = _tokenizer(path, tokenizer, kind, config, options)
            if name not in parts:
                parts[name] = build_text_encoder(checkpoint, name, kind, configs[name], parts[tokenizer], dtype)
        if "unet" not in parts:
            parts["unet"] = build_unet(checkpoint, configs["unet"], dtype)
        if vae:
            parts["vae"] = load_vae(vae, configs["vae"], dtype, **options)
        elif "vae" not in parts:
            parts["vae"] = build_vae(checkpoint, configs["vae"], dtype)

    absent = dict.fromkeys(pipeline_class._optional_components)
    arguments = absent | {"requires_safety_checker": False} | configs["pipeline"] | parts
    return pipeline_class(**{name: value for name, value in arguments.items() if name in parameters})


def _usual_configs(checkpoint: Checkpoint, family: Family) -> dict[str, Config]:
    """By part, what the family's published models have and no shape tells."""
    size = family.image_size
    scheduler = dict(family.scheduler)
    unet: Config = {}
    if family is SD2:
        prediction = noise_schedule.stated_prediction(checkpoint) or noise_schedule.guess_sd2_prediction(checkpoint)
        scheduler["prediction_type"] = prediction
        if prediction == "v_prediction":
            size = SD2_V_IMAGE_SIZE
            unet["upcast_attention"] = True  # SD 2.1's attention scores overflow float16
    return {
        "pipeline": family.pipeline_settings,
        "scheduler": scheduler,
        "unet": unet | {"sample_size": size // overrides.VAE_SCALE},
        "vae": {"sample_size": size, "scaling_factor": family.scaling_factor, "latent_channels": 4},
        **{name: {} for name in family.text_encoders},
    }


def _given_configs(checkpoint: Checkpoint, family: Family, config: str, options: Kwargs) -> dict[str, Config]:
    """By part, the configs of the folder or repository `config`."""
    files = {part: f"{part}/config.json" for part in ("unet", "vae", *family.text_encoders)}
    files |= {"scheduler": "scheduler/scheduler_config.json", "pipeline": INDEX}
    configs = {part: read_config(config, name, **options) for part, name in files.items()}
    for part, name in files.items():
        if not configs[part] and part not in options:
            raise OneDiffError(f"{checkpoint.path} is an {family.name} model, but its config {config} has no {name}.")

    index = configs["pipeline"]
    configs["pipeline"] = family.pipeline_settings | {name: index[name] for name in PIPELINE_SETTINGS if name in index}
    if configs["scheduler"] and "scheduler" in index:
        configs["scheduler"]["_class_name"] = index["scheduler"][1]  # diffusers goes by the index where they differ
        if family is SD2 and not noise_schedule.stated_prediction(checkpoint):
            _compare_predictions(checkpoint, config, configs["scheduler"].get("prediction_type", "epsilon"))
    return configs


def _compare_predictions(checkpoint: Checkpoint, config: str, configured: str) -> None:
    """The config wins, since it is how a user corrects a wrong guess."""
    guessed = noise_schedule.guess_sd2_prediction(checkpoint)
    if guessed != configured:
        notice_once(
            f"The weights of {checkpoint.path} look trained for {guessed}, but {config} says {configured}, which is "
            "used. If the images are noise or brown blots, change prediction_type in its scheduler_config.json."
        )


def _tokenizer(path: Path, name: str, kind: TextEncoder, config: str | None, options: Kwargs) -> CLIPTokenizer:
    if config:
        return CLIPTokenizer.from_pretrained(config_folder(config, name, **options))
    try:
        folder = config_folder(*kind.tokenizer, **options)
    except OneDiffError as error:
        raise OneDiffError(
            f"{path} holds only weights, and its tokenizer could not be fetched from the hub. "
            f"Name a diffusers folder of the same architecture with --config, or with config= in Python.\n{error}"
        ) from error
    return CLIPTokenizer.from_pretrained(folder)
