"""From a prompt to PIL images."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image

from onediff_sd.errors import OneDiffError


def request(pipe: Any, **given: Any) -> dict[str, Any]:
    """The call arguments `given`, with the model's own value in place of each None."""
    parameters = inspect.signature(pipe.__call__).parameters
    if "prompt" not in parameters or "image" in parameters or not hasattr(pipe, "unet"):
        raise OneDiffError(
            f"This model is a {type(pipe).__name__}. Choose a text-to-image model of the SD 1.x, SD 2.x or SDXL kind."
        )
    # Given one side alone, diffusers' Stable Diffusion pipeline would replace both.
    own = {name: parameter.default for name, parameter in parameters.items()} | native_size(pipe)
    return {name: own.get(name) if value is None else value for name, value in given.items()}


def native_size(pipe: Any) -> dict[str, int]:
    size = pipe.unet.config.sample_size
    height, width = (size, size) if isinstance(size, int) else size
    return {"height": height * pipe.vae_scale_factor, "width": width * pipe.vae_scale_factor}


def generate(pipe: Any, seeds: Sequence[int], **call_kwargs: Any) -> list[Image.Image]:
    """One image for each seed, in one batch. Each starts from the noise that `torch.manual_seed` would give it.

    `prompt` is one for all, or a list with one for each seed.
    """
    copies = 1 if isinstance(call_kwargs.get("prompt"), list) else len(seeds)
    generators = [torch.Generator(pipe.device).manual_seed(seed) for seed in seeds]
    try:
        output = pipe(**call_kwargs, num_images_per_prompt=copies, generator=generators, output_type="pt")
    except torch.OutOfMemoryError as error:
        raise OneDiffError("The GPU ran out of memory. Ask for fewer or smaller images.") from error
    return to_images(output.images, pipe.unet.dtype)


def to_images(images: torch.Tensor, model_dtype: torch.dtype) -> list[Image.Image]:
    """`images` is [N, 3, H, W] in [0, 1]. It is rounded as diffusers rounds, but on its own device."""
    pixels = (images.float() * 255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous()
    if images.isnan().any():
        cause = (
            "The likely cause is an overflow of float16 in the VAE or in attention: try --dtype bfloat16."
            if model_dtype == torch.float16
            else "The likely cause is a damaged checkpoint or LoRA, or an extreme LoRA weight, guidance or step count."
        )
        raise OneDiffError(f"The image came out as NaNs. {cause}")
    return [Image.fromarray(image) for image in pixels.cpu().numpy()]
