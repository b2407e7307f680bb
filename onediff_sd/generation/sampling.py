"""One seeded call of a pipeline, and its output as PIL images."""

from collections.abc import Sequence

import torch
from diffusers import DiffusionPipeline
from PIL import Image

from onediff_sd.errors import OneDiffError
from onediff_sd.pipeline.pixels import to_pil
from onediff_sd.quant.selection import denoiser_of


def native_size(pipe: DiffusionPipeline) -> dict[str, int]:
    size = pipe.unet.config.sample_size if hasattr(pipe, "unet") else pipe.default_sample_size
    height, width = (size, size) if isinstance(size, int) else size
    return {"height": height * pipe.vae_scale_factor, "width": width * pipe.vae_scale_factor}


def generate(
    pipe: DiffusionPipeline, seeds: Sequence[int], device: torch.device | None = None, **call_kwargs: object
) -> list[Image.Image]:
    """One image for each seed, in one batch. Each starts from the noise that `torch.manual_seed` would give it.

    `prompt` is one for all. Otherwise there is one prompt, or one embedding, for each seed.
    `device` is where the pipeline runs, which with offloading is not where it is.
    """
    copies = len(seeds) if isinstance(call_kwargs.get("prompt"), str) else 1
    device = device or pipe.device
    generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
    output = pipe(**call_kwargs, num_images_per_prompt=copies, generator=generators, output_type="pt")
    return to_images(output.images, next(denoiser_of(pipe).parameters()).dtype)


def to_images(images: torch.Tensor, model_dtype: torch.dtype) -> list[Image.Image]:
    """`images` is [N, 3, H, W], from 0 to 1."""
    has_nans = images.isnan().any()  # queued now, and read when the GPU is done in any case
    result = to_pil(images)
    if has_nans:
        cause = (
            "The likely cause is an overflow of float16 in the VAE or in attention: try --dtype bfloat16."
            if model_dtype == torch.float16
            else "The likely cause is a damaged checkpoint or LoRA, or an extreme LoRA weight, guidance or step count."
        )
        raise OneDiffError(f"The image came out as NaNs. {cause}")
    return result
