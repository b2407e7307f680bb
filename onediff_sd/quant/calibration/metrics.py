"""Generates the same images with two denoisers, and says how alike they are."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from tqdm.auto import tqdm

from onediff_sd.quant.calibration.prompts import listed

Pixels = NDArray[np.float32]  # [height, width, channels], from 0 to 1


@dataclass(frozen=True)
class Pair:
    """One image from the float model and from the 8-bit one."""

    prompt: str
    expected: Pixels
    actual: Pixels
    psnr: float
    ssim: float

    @classmethod
    def of(cls, prompt: str, expected: Pixels, actual: Pixels) -> "Pair":
        actual = np.nan_to_num(actual)  # black, as diffusers would save it
        with np.errstate(divide="ignore"):  # equal images are infinitely good
            psnr = peak_signal_noise_ratio(expected, actual, data_range=1)
        ssim = structural_similarity(expected, actual, data_range=1, channel_axis=-1)
        return cls(prompt, expected, actual, float(psnr), float(ssim))


def generate(pipe: Any, calls: list[dict[str, Any]], seed: int, title: str) -> list[tuple[str, Pixels]]:
    """Each image with its prompt."""
    fixed = {"generator": torch.Generator().manual_seed(seed), "output_type": "np"}
    generated: list[tuple[str, Pixels]] = []
    for arguments in tqdm(calls, title, unit="run"):
        prompts, images = listed(arguments.get("prompt") or ""), pipe(**arguments | fixed).images
        generated += [(prompts[n * len(prompts) // len(images)], image) for n, image in enumerate(images)]
    return generated
