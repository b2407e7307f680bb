"""Images on their way in and out. None of this runs on the GPU's thread."""

import dataclasses
import io
from collections.abc import Callable

import pybase64
from PIL import Image, ImageOps
from transformers import BaseImageProcessor

from onediff_sd.generation import start_images
from onediff_sd.generation.request import FIELDS, Request
from onediff_sd.serve import jpeg
from onediff_sd.serve.errors import ApiError
from onediff_sd.utils.types import Kwargs

FORMATS = ("PNG", "JPEG", "WEBP")  # OpenAI's; every other decoder is kept away from strangers' files
MAX_ASPECT = 16  # of an IP-Adapter's image, of which the encoder sees only the middle square


def has_uploads(fields: Kwargs) -> bool:
    return any(FIELDS[name].kind == "image" for name in fields)


def decode_uploads(fields: Kwargs, max_pixels: int) -> Kwargs:
    """The fields of a `Body`, with an image in place of each file."""
    decoded = _with_images(fields, lambda name, contents: _decode(name, contents, max_pixels))
    if "mask" in decoded:
        decoded["mask"] = _white_where_transparent(decoded["mask"])
    return decoded


def with_blank_uploads(fields: Kwargs) -> Kwargs:
    """With a small blank image in place of each file, which is enough to tell whether the model can take them."""
    return _with_images(fields, lambda *_: Image.new("1", (8, 8)))


def _with_images(fields: Kwargs, image_of: Callable[[str, bytes], Image.Image]) -> Kwargs:
    replaced = dict(fields)
    for name, value in fields.items():
        if FIELDS[name].kind == "image" and FIELDS[name].repeatable:
            replaced[name] = [image_of(name, contents) for contents in value]
        elif FIELDS[name].kind == "image":
            replaced[name] = image_of(name, value)
    return replaced


def fitted(request: Request) -> Request:
    """A resolved request with its input images at the output's size, which is how they wait in the queue."""
    assert request.width and request.height
    size = (request.width, request.height)
    return dataclasses.replace(
        request,
        image=request.image and start_images.read_image(request.image, size),
        mask=request.mask and start_images.read_mask(request.mask, size),
        control_image=tuple(start_images.read_control_image(image, size) for image in request.control_image),
    )


def fitted_to_encoder(image: Image.Image, processor: BaseImageProcessor) -> Image.Image:
    """An IP-Adapter's image, resized as `processor` would. It gives the same pixels for this as for the original."""
    if max(image.size) > MAX_ASPECT * min(image.size):  # its short side is scaled up, however long the other gets
        message = f"The ip_adapter_image is over {MAX_ASPECT} times as long as it is wide. Crop it to a square."
        raise ApiError(message, "ip_adapter_image")
    only_resize = {"do_center_crop": False, "do_rescale": False, "do_normalize": False}
    (pixels,) = processor(start_images.read_image(image), return_tensors="pt", **only_resize).pixel_values
    return Image.fromarray(pixels.permute(1, 2, 0).byte().numpy())


def to_base64(image: Image.Image, output_format: str, quality: int) -> bytes:
    """Without the text fields that `generate` writes, since they hold the prompt."""
    if output_format == "jpeg":
        return pybase64.b64encode(jpeg.encode(image, quality))
    file = io.BytesIO()
    image.save(file, output_format, quality=quality, compress_level=1)  # PNG's quickest
    return pybase64.b64encode(file.getbuffer())


def _decode(name: str, contents: bytes, max_pixels: int) -> Image.Image:
    too_large = ApiError(f"The {name} is over the limit of {max_pixels:,} pixels. Scale it down first.", name)
    try:
        image = Image.open(io.BytesIO(contents), formats=FORMATS)
        if image.width * image.height > max_pixels:
            raise too_large
        return start_images.upright(image)
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError):  # Pillow's decoders raise all three
        raise ApiError(f"The {name} is not a whole PNG, JPEG or WebP file.", name) from None


def _white_where_transparent(mask: Image.Image) -> Image.Image:
    """OpenAI's meaning, whatever the colours. `Engine` would take a white mask with a hole for white strokes."""
    hole = ImageOps.invert(mask.convert("RGBA").getchannel("A"))
    return hole if any(hole.histogram()[128:]) else mask
