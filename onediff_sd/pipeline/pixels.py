"""Images cross between host and GPU as bytes, and the GPU does the arithmetic, with diffusers' rounding."""

from __future__ import annotations

import contextvars
import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from onediff_sd.pipeline.transfers import download, upload

if TYPE_CHECKING:
    from diffusers.image_processor import PipelineImageInput, VaeImageProcessor

# Set while a pipeline runs. Whoever else calls `preprocess` gets a tensor on the CPU, as from diffusers.
input_device: contextvars.ContextVar[torch.device | None] = contextvars.ContextVar("input_device", default=None)


def to_pil(images: Tensor) -> list[Image.Image]:
    """`images` is [N, 3, H, W], from 0 to 1."""
    count, _, height, width = images.shape
    # Pillow keeps four bytes for a pixel, and copies rows of those as they are.
    pixels = torch.full((count, height, width, 4), 255, dtype=torch.uint8, device=images.device)
    pixels[..., :3] = images.float().mul(255).round().permute(0, 2, 3, 1)
    results = [Image.new("RGB", (width, height)) for _ in range(count)]  # while the GPU is still at work
    for result, data in zip(results, download(pixels).numpy()):
        result.frombytes(data, "raw", "RGBX")
    return results


def image_processor_members(kind: type[VaeImageProcessor]) -> dict[str, object]:
    @functools.wraps(kind.preprocess)
    def preprocess(self: VaeImageProcessor, image: PipelineImageInput, *args: object, **kwargs: object) -> Tensor:
        device = input_device.get()
        if device is None:
            return kind.preprocess(self, image, *args, **kwargs)
        if isinstance(image[0] if isinstance(image, list) and image else image, Image.Image):
            self = copy.copy(self)
            self.resize = _unless_it_fits(functools.partial(kind.resize, self))
            self.convert_to_rgb = lambda image: image if image.mode == "RGB" else kind.convert_to_rgb(image)
            self.pil_to_numpy = np.stack
            self.numpy_to_pt = functools.partial(_from_bytes, device=device)
        # Tensors and arrays go too, since a pipeline multiplies its image by its mask.
        return upload(kind.preprocess(self, image, *args, **kwargs), device)

    @functools.wraps(kind.postprocess)
    def postprocess(
        self: VaeImageProcessor, image: Tensor, output_type: str = "pil", do_denormalize: list[bool] | None = None
    ) -> object:
        if output_type == "pil" and isinstance(image, Tensor) and image.ndim == 4 and image.shape[1] == 3:
            images = kind.postprocess(self, image, "pt", do_denormalize)
            has_nans = images.isnan().any()  # queued now, and read when the GPU is done in any case
            result = to_pil(images)
            if not has_nans:  # otherwise diffusers has its say, with a warning
                return result
        return kind.postprocess(self, image, output_type, do_denormalize)

    return {"preprocess": preprocess, "postprocess": postprocess}


def _unless_it_fits(resize: Callable[..., object]) -> Callable[..., object]:
    """Pillow would copy such an image, which takes a millisecond at 1024 x 1024."""

    def resized(image: object, height: int, width: int, resize_mode: str = "default") -> object:
        fits = resize_mode == "default" and isinstance(image, Image.Image) and image.size == (width, height)
        return image if fits else resize(image, height, width, resize_mode=resize_mode)

    return resized


def _from_bytes(pixels: np.ndarray, device: torch.device) -> Tensor:
    """From [N, H, W] or [N, H, W, C] in levels of 255, to [N, C, H, W] from 0 to 1."""
    if pixels.ndim == 3:
        pixels = pixels[..., None]
    if pixels.dtype != np.uint8:
        pixels = pixels.astype(np.float32)
    levels = upload(torch.from_numpy(pixels), device).permute(0, 3, 1, 2).float()
    return levels / levels.new_full((), 255)  # given a number, CUDA would multiply by its rounded inverse
