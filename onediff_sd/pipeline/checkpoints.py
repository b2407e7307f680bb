"""A whole model in one `.safetensors` file, in Stable Diffusion's original layout."""

import inspect
from pathlib import Path
from typing import Any

import diffusers
import safetensors
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from onediff_sd.errors import OneDiffError

FIRST_LAYER = "model.diffusion_model.input_blocks.0.0.weight"  # as such a file names `conv_in`
# Trainers add these empty tensors to say how the model was trained. diffusers ignores them, and would generate noise.
MARKERS: dict[str, dict[str, Any]] = {
    "v_pred": {"prediction_type": "v_prediction"},
    "ztsnr": {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"},
}


def open_checkpoint(path: str, pipeline_class: Any, config: str | None, options: dict[str, Any]) -> Any:
    try:
        pipe = (pipeline_class or checkpoint_class(Path(path))).from_single_file(path, config=config, **options)
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        raise OneDiffError(
            f"{path} holds only weights, and its configs and tokenizer could not be fetched from the hub. "
            "Name a diffusers folder of the same architecture with --config, or with config= in Python."
        ) from error
    except NotImplementedError as error:  # diffusers moves a weight that the file did not fill
        raise OneDiffError(f"{path} is incomplete: it lacks some weights of its UNet or its VAE.") from error
    with safetensors.safe_open(path, "pt") as checkpoint:
        settings = {key: value for name in MARKERS.keys() & checkpoint.keys() for key, value in MARKERS[name].items()}
    if settings and "scheduler" not in options:
        takes_them = settings.keys() <= inspect.signature(type(pipe.scheduler)).parameters.keys()
        kind = type(pipe.scheduler) if takes_them else diffusers.EulerDiscreteScheduler
        pipe.scheduler = kind.from_config(pipe.scheduler.config, **settings)
    return pipe


def checkpoint_class(path: Path) -> Any:
    """The pipeline class, from the names and shapes in the file's header."""
    with safetensors.safe_open(path, "pt") as checkpoint:
        names = checkpoint.keys()
        if FIRST_LAYER not in names:
            raise OneDiffError(f"{path} is not a whole SD 1.x, 2.x or SDXL checkpoint: it has no {FIRST_LAYER}.")
        inpaints = checkpoint.get_slice(FIRST_LAYER).get_shape()[1] == 9
    if not any(name.startswith("conditioner.") for name in names):
        return diffusers.StableDiffusionInpaintPipeline if inpaints else diffusers.StableDiffusionPipeline
    if not any(name.startswith("conditioner.embedders.1.") for name in names):  # the refiner has one text encoder
        return diffusers.StableDiffusionXLImg2ImgPipeline
    return diffusers.StableDiffusionXLInpaintPipeline if inpaints else diffusers.StableDiffusionXLPipeline
