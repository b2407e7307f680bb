"""Generates the same images with two models, and says how alike they are."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from diffusers import DiffusionPipeline
from numpy.typing import NDArray
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from tqdm.auto import tqdm

from onediff_sd.quant.calibration.prompts import listed
from onediff_sd.quant.calibration.runs import Arguments

Pixels = NDArray[np.float32]  # [height, width, channels], from 0 to 1

FRAMES = 4  # of a video, which is judged as one image of these


@dataclass(frozen=True, eq=False)
class Pair:
    """One image from the float model and from the 8-bit one."""

    prompt: str
    expected: Pixels
    actual: Pixels
    psnr: float

    @classmethod
    def of(cls, prompt: str, expected: Pixels, actual: Pixels) -> "Pair":
        actual = np.nan_to_num(actual)  # black, as diffusers would save it
        with np.errstate(divide="ignore"):  # equal images are infinitely good
            psnr = peak_signal_noise_ratio(expected, actual, data_range=1)
        return cls(prompt, expected, actual, float(psnr))

    @functools.cached_property
    def ssim(self) -> float:
        """It takes far longer than the PSNR, and only the attempt that is kept needs it."""
        return float(structural_similarity(self.expected, self.actual, data_range=1, channel_axis=-1))


def generate(pipe: DiffusionPipeline, calls: Sequence[Arguments], seed: int, title: str) -> list[tuple[str, Pixels]]:
    """Each image with its prompt."""
    fixed = {"generator": torch.Generator().manual_seed(seed), "output_type": "np"}
    generated: list[tuple[str, Pixels]] = []
    for arguments in tqdm(calls, title, unit="run"):
        prompts = listed(arguments.get("prompt") or "")
        output = pipe(**arguments | fixed)
        images = output.images if hasattr(output, "images") else [_film_strip(video) for video in output.frames]
        generated += [(prompts[index * len(prompts) // len(images)], image) for index, image in enumerate(images)]
    return generated


def _film_strip(video: Pixels) -> Pixels:
    """Frames from the first to the last, one below the other."""
    chosen = np.linspace(0, len(video) - 1, min(FRAMES, len(video))).round().astype(int)
    return np.concatenate(video[chosen])
