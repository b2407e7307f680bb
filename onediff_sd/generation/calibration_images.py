"""Photographs to calibrate on, for a model that starts from an image: an inpainting model, or a refiner."""

import inspect
import itertools
from collections.abc import Sequence

import skimage.data
from diffusers import DiffusionPipeline
from PIL import Image, ImageDraw, ImageOps

from onediff_sd.generation.sampling import native_size
from onediff_sd.quant.calibration.prompts import listed
from onediff_sd.quant.calibration.runs import accepts
from onediff_sd.utils.types import Kwargs

# All come with scikit-image, so nothing is downloaded.
PHOTOGRAPHS = ("astronaut", "chelsea", "hubble_deep_field", "brick", "rocket")
CHECK_PHOTOGRAPHS = ("coffee", "camera")
# Left, top, right and bottom, as shares of the image.
MASKS = ((0.25, 0.25, 0.75, 0.75), (0, 0, 1, 0.5), (0, 0, 1, 1), (0.6, 0.5, 0.9, 0.9))


def takes_a_photograph(pipe: DiffusionPipeline) -> bool:
    """An upscaler wants an image of another kind."""
    return accepts(pipe, "strength") and hasattr(pipe, "unet")


def with_photographs(pipe: DiffusionPipeline, calls: list[Kwargs], names: Sequence[str]) -> list[Kwargs]:
    """A call that lacks its image gets one for each prompt, and a mask if the pipeline takes one."""
    first = calls[0]
    if not takes_a_photograph(pipe) or first.get("image") is not None:
        return calls
    size = image_size(pipe, first)
    sources = {"image": itertools.cycle([photograph(name, size) for name in names])}
    if accepts(pipe, "mask_image"):
        sources["mask_image"] = itertools.cycle([_mask(box, size) for box in MASKS])
    usual_strength = inspect.signature(pipe.__call__).parameters["strength"].default
    strength = max(usual_strength, 1 / first["num_inference_steps"])  # so that at least one step runs

    completed = []
    for call in calls:
        count = len(listed(call.get("prompt") or ""))
        images = {name: list(itertools.islice(source, count)) for name, source in sources.items()}
        completed.append({"strength": strength} | images | call)
    return completed


def image_size(pipe: DiffusionPipeline, call: Kwargs) -> tuple[int, int]:
    native = native_size(pipe)
    return call.get("width") or native["width"], call.get("height") or native["height"]


def photograph(name: str, size: tuple[int, int]) -> Image.Image:
    pixels = getattr(skimage.data, name)()
    return ImageOps.fit(Image.fromarray(pixels).convert("RGB"), size)


def _mask(box: Sequence[float], size: tuple[int, int]) -> Image.Image:
    mask = Image.new("L", size)
    ImageDraw.Draw(mask).rectangle([share * side for share, side in zip(box, size * 2)], fill=255)
    return mask
