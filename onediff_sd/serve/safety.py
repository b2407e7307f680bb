"""The safety checker that SD 1.x models ship with."""

import logging

import torch
from PIL import Image

from onediff_sd.errors import OneDiffError
from onediff_sd.generation.engine import Engine
from onediff_sd.pipeline.models import file_names, location


class SafetyChecker:
    """It is kept out of the pipeline, where a flagged image would silently turn black."""

    def __init__(self, engine: Engine) -> None:
        # Imported late, because they warn before a replica's log filters are in place.
        from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
        from transformers import CLIPImageProcessor

        model = engine.options.model
        variant = "fp16" if "safety_checker/model.fp16.safetensors" in file_names(model) else None
        try:
            self._processor = CLIPImageProcessor.from_pretrained(location(model), subfolder="feature_extractor")
            checker = StableDiffusionSafetyChecker.from_pretrained(
                location(model), subfolder="safety_checker", variant=variant
            )
        except (OSError, ValueError) as error:
            raise OneDiffError(f"Cannot load the safety checker of {model}: {error}") from error
        self._checker = checker.to(engine.device, engine.dtype)
        logging.getLogger(StableDiffusionSafetyChecker.__module__).disabled = True  # it announces a black image

    def __call__(self, images: list[Image.Image]) -> list[bool]:
        pixels = self._processor(images, return_tensors="pt").pixel_values
        to_blacken = torch.zeros(len(images), 1)
        _, flags = self._checker(pixels.to(self._checker.device, self._checker.dtype), to_blacken)
        return flags


def check_present(model: str) -> None:
    if "safety_checker/config.json" not in file_names(model):
        raise OneDiffError(f"{model} comes with no safety checker. Leave out --safety_checker.")
