"""Names and writes the files that images go to."""

import io
import json
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from onediff_sd.errors import OneDiffError
from onediff_sd.utils.files import write_atomically

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".bmp": "BMP", ".tiff": "TIFF"}


def paths(first: Path, count: int) -> list[Path]:
    """a.png, a_2.png, a_3.png and so on."""
    if first.suffix.lower() not in FORMATS:
        raise OneDiffError(f"Cannot tell what kind of image {first} is: end its name in one of {', '.join(FORMATS)}.")
    return [first, *(first.with_stem(f"{first.stem}_{number}") for number in range(2, count + 1))]


def encoded(image: Image.Image, settings: dict[str, Any], suffix: str = ".png") -> bytes:
    """A PNG gets the text fields `prompt` and `settings`, the latter as JSON."""
    fields, file = PngImagePlugin.PngInfo(), io.BytesIO()
    fields.add_text("prompt", settings["prompt"])
    fields.add_text("settings", json.dumps(settings, default=str))
    image.save(file, FORMATS[suffix.lower()], pnginfo=fields)
    return file.getvalue()


def save(image: Image.Image, path: Path, settings: dict[str, Any]) -> None:
    try:
        write_atomically(path, encoded(image, settings, path.suffix))
    except OSError as error:
        raise OneDiffError(f"Cannot write {path}: {error.strerror}.") from error
