"""Names and writes the files that images go to, with a record of how each was generated."""

import io
import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path

from PIL import Image, PngImagePlugin

from onediff_sd.errors import OneDiffError
from onediff_sd.generation.request import Request
from onediff_sd.utils.files import write_atomically

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".bmp": "BMP", ".tiff": "TIFF"}
TEXT_FIELDS = ("prompt", "settings")
ALWAYS_RECORDED: dict[str, object] = {"negative_prompt": None, "scheduler": None, "lora": []}


def paths(first: Path, count: int) -> list[Path]:
    """a.png, a_2.png, a_3.png and so on."""
    if first.suffix.lower() not in FORMATS:
        raise OneDiffError(f"Cannot tell what kind of image {first} is: end its name in one of {', '.join(FORMATS)}.")
    return [first, *(first.with_stem(f"{first.stem}_{number}") for number in range(2, count + 1))]


def file_names(source: object) -> object:
    """What is recorded of a file, a folder or several: names alone, since images get shared. A hub id stays whole."""
    if isinstance(source, tuple):
        return [file_names(item) for item in source]
    if isinstance(source, Image.Image):
        return f"<image of {source.width}x{source.height}>"
    if isinstance(source, Path) or (isinstance(source, str) and Path(source).exists()):
        return Path(os.path.normpath(Path(source).absolute())).name
    return source


def record(image: Image.Image, request: Request, model_settings: Mapping[str, object]) -> None:
    """Put into `image.info` the text fields of its PNG: `prompt`, and `settings` as JSON."""
    settings = ALWAYS_RECORDED | request.described(file_names) | dict(model_settings)
    settings["num_inference_steps"] = settings.pop("steps")
    image.info["prompt"] = request.prompt
    image.info["settings"] = json.dumps(settings)


def encoded(image: Image.Image, suffix: str = ".png") -> bytes:
    """The file of an image that an `Engine` returned."""
    fields = PngImagePlugin.PngInfo()
    for name in TEXT_FIELDS:
        fields.add_text(name, image.info[name])
    file = io.BytesIO()
    # A photograph has few repeats for zlib to find. Coding only runs is 4 times as fast, and the PNG is about as small.
    image.save(file, FORMATS[suffix.lower()], pnginfo=fields, compress_type=zlib.Z_RLE)
    return file.getvalue()


def save(image: Image.Image, path: Path) -> None:
    try:
        write_atomically(path, encoded(image, path.suffix))
    except OSError as error:
        raise OneDiffError(f"Cannot write {path}: {error.strerror}.") from error
