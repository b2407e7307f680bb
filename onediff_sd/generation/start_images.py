"""Reads start images, masks and control images as a viewer shows them: upright, in sRGB, at 8 bits."""

import contextlib
import io
import struct
import threading
import weakref
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from onediff_sd.errors import OneDiffError
from onediff_sd.generation.fields import ImageSource

Size = tuple[int, int]  # width, height

MAX_PIXELS = 8192 * 8192
SAFE_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")
QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height

# A PIL image reads its file on first use, which breaks if two threads' requests share it.
_image_locks: weakref.WeakValueDictionary[int, threading.Lock] = weakref.WeakValueDictionary()  # by id, while in use
_finding_lock = threading.Lock()


def upright_size(source: ImageSource) -> Size:
    with _opened(source) as image:
        turned = _orientation(image) in QUARTER_TURNS
        swapped = turned and image.format != "TIFF"  # Pillow gives a TIFF's size upright
        return (image.height, image.width) if swapped else image.size


def upright(image: Image.Image) -> Image.Image:
    """A copy without the metadata, which Pillow would write again and fail on where it is damaged."""
    bare = image.copy()  # a TIFF turns itself as it loads
    bare.info = {name: image.info[name] for name in ("icc_profile", "transparency") if name in image.info}
    bare.getexif()[ExifTags.Base.Orientation] = _orientation(image)
    ImageOps.exif_transpose(bare, in_place=True)
    return bare


def _orientation(image: Image.Image) -> object:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except (IndexError, SyntaxError, struct.error):  # viewers show such a file as it is stored
        return None


def read_image(source: ImageSource, size: Size | None = None) -> Image.Image:
    """In RGB. What is transparent becomes white."""
    return _resized(_flattened(_read(source), "white"), size)


def read_control_image(source: ImageSource, size: Size) -> Image.Image:
    """In RGB. What is transparent becomes black, as in pose and edge maps, unless the lines themselves are black."""
    image = _read(source)
    if image.mode == "RGB":
        return _resized(image, size)
    on_black = _flattened(image, "black")
    is_blank = on_black.convert("L").point(lambda level: level > 32).getbbox() is None
    return _resized(_flattened(image, "white") if is_blank else on_black, size)


def read_mask(source: ImageSource, size: Size) -> Image.Image:
    """In gray, white where to repaint.

    A mask is white on black, or white strokes on a transparent layer, or any image with a transparent hole.
    """
    image = _read(source)
    mask = ImageOps.invert(image.getchannel("A")) if _has_hole(image) else _flattened(image, "black").convert("L")
    if np.asarray(mask).max() < 128:
        raise OneDiffError(f"{_name(source, 'mask')} marks nothing. A mask is white, or transparent, where to repaint.")
    return _resized(mask, size)


def _has_hole(image: Image.Image) -> bool:
    if image.mode == "RGB":
        return False
    opaque = np.asarray(image.getchannel("A")) >= 128
    return not (opaque.all() or _is_drawn_in_white(np.asarray(image.convert("L"))[opaque]))


def _is_drawn_in_white(levels: np.ndarray) -> bool:
    white = levels >= 240
    return bool(white.any() and (white | (levels < 16)).mean() > 0.95)


@contextlib.contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    """The size is checked before any pixel is decoded."""
    too_large = f"{_name(source)} is over the limit of {MAX_PIXELS:,} pixels. Scale it down first."
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(source, Image.Image):
                stack.enter_context(_lock_of(source))
                image = source
            else:
                image = stack.enter_context(Image.open(source, formats=_formats()))
            if image.width * image.height > MAX_PIXELS:
                raise OneDiffError(too_large)
            if not image.width * image.height:
                raise OneDiffError(f"{_name(source)} has no pixels.")
            yield image
    except Image.DecompressionBombError:
        raise OneDiffError(too_large) from None
    except UnidentifiedImageError:
        raise OneDiffError(f"{_name(source)} is not an image in one of the formats {', '.join(_formats())}.") from None
    except (OSError, SyntaxError, ValueError) as error:  # Pillow's decoders raise all three
        raise OneDiffError(f"Cannot read {_name(source)}: {getattr(error, 'strerror', None) or error}.") from error


def _lock_of(image: Image.Image) -> threading.Lock:
    """Each has its own, so that reading a large image stalls no thread that reads another."""
    with _finding_lock:
        return _image_locks.setdefault(id(image), threading.Lock())


def _read(source: ImageSource) -> Image.Image:
    """In RGBA if it can be transparent, else in RGB."""
    with _opened(source) as opened:
        image = _at_8_bits(upright(opened))
        mode = "RGBA" if image.has_transparency_data else "RGB"
        result = image if image.mode == mode else image.convert(mode)
        if profile := opened.info.get("icc_profile"):
            colours = _in_srgb(image, profile).convert("RGB")
            if mode == "RGBA":
                colours.putalpha(result.getchannel("A"))
            result = colours
        result.info = {}
        return result


def _at_8_bits(image: Image.Image) -> Image.Image:
    """Pillow narrows 16-bit colour as it reads, but `convert` would clip deeper grays at 255."""
    if not image.mode.startswith(("I", "F")):
        return image
    levels = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = 65535
    if image.mode == "F" and levels.max() <= 255:  # floats have no agreed range
        white = 1 if levels.max() <= 1 else 255
    return Image.fromarray((levels * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    colours = image.convert({"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB"))
    try:
        converted = ImageCms.profileToProfile(
            colours, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
    except ImageCms.PyCMSError:  # viewers also ignore a profile that is damaged, or is for other channels
        return colours
    return converted or colours


def _flattened(image: Image.Image, background: str) -> Image.Image:
    if image.mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image).convert("RGB")


def _resized(image: Image.Image, size: Size | None) -> Image.Image:
    return image.resize(size, Image.Resampling.LANCZOS) if size and size != image.size else image


def _formats() -> list[str]:
    """AVIF needs Pillow 11.3. Asking imports all of its plugins, which text-to-image need not wait for."""
    return [name for name in SAFE_FORMATS if name in Image.registered_extensions().values()]


def _name(source: ImageSource, role: str = "image") -> str:
    return f"The {role}" if isinstance(source, Image.Image) else str(source)
