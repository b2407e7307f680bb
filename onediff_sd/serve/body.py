"""From the fields of OpenAI's images API to those of a `Request`. Every field of `Request` is accepted too."""

import base64
import dataclasses
import re
import secrets
from typing import Any, NamedTuple

from onediff_sd.generation import fields
from onediff_sd.generation.fields import Field, FieldError, Lora
from onediff_sd.generation.prompt_syntax import ADAPTER_TAG
from onediff_sd.generation.request import FIELDS
from onediff_sd.serve import lora_folder
from onediff_sd.serve.config import Config, Limits
from onediff_sd.serve.errors import ApiError
from onediff_sd.utils.types import JsonObject, Kwargs

# OpenAI's names, and the one that vLLM-Omni and SGLang share.
ALIASES = {"n": "num_images", "images": "image", "num_inference_steps": "steps"}
OPTIONS = {
    "model": Field("text", "the served model's name"),
    "output_format": Field("text", "of the images", choices=("png", "jpeg", "webp")),
    "output_compression": Field("integer", "the quality of a JPEG or WebP", minimum=0, maximum=100),
}
# OpenAI's fields of which only these values can be honoured. A form sends them as text.
SUPPORTED_VALUES = {
    "response_format": ("b64_json",),
    "background": ("auto", "opaque"),
    "stream": ("false",),
    "partial_images": ("0",),
}
# OpenAI's hints, which mean nothing to a diffusion model.
IGNORED = ("complexity", "input_fidelity", "moderation", "quality", "safety_identifier", "store", "style", "user")

LARGEST_SCALE = 1000  # of guidance, a LoRA and the like; far larger ones overflow
SHORTEST_SIDE = 64


class Body(NamedTuple):
    """A request that has passed every check that needs no model."""

    fields: Kwargs  # of `Request`, with a file's bytes for each image
    output_format: str = "png"
    output_compression: int = 100


def parse(payload: JsonObject, config: Config) -> Body:
    given: Kwargs = {}
    for param, value in payload.items():
        if value is None or param in IGNORED:
            continue
        try:
            parsed = _parse_param(param, value, config)
        except FieldError as fault:
            raise ApiError(f"{param}: {fault}.", param) from None
        for name in parsed.keys() & given.keys():
            raise ApiError(f"{param} gives the {name}, and so does another field. Give one, but not both.", param)
        given |= parsed

    if "prompt" not in given:
        raise missing("prompt")
    if given.pop("model", config.model_name) != config.model_name:
        raise unknown_model(config)
    if "width" in given and "height" in given:
        check_size(given["width"], given["height"], config.limits)
    output = {name: given.pop(name) for name in OPTIONS if name in given}
    return Body(_defaults(given, config) | given, **output)


def check_size(width: int, height: int, limits: Limits) -> None:
    if width * height > limits.max_pixels:
        raise ApiError(f"{width}x{height} is over the limit of {limits.max_pixels:,} pixels.", "size")
    if min(width, height) < SHORTEST_SIDE:
        raise ApiError(f"{width}x{height} has a side under the minimum of {SHORTEST_SIDE}.", "size")


def missing(param: str) -> ApiError:
    return ApiError(f"The field {param} is required.", param, code="missing_required_parameter")


def unknown_model(config: Config) -> ApiError:
    return ApiError(f"This server's only model is {config.model_name}.", "model", 404, "model_not_found")


def _defaults(given: Kwargs, config: Config) -> Kwargs:
    defaults = {**config.defaults, "seed": secrets.randbits(32)}  # JavaScript's numbers could not hold 64 bits
    if given.get("image") or given.get("control_image"):  # it brings its own size
        return {name: value for name, value in defaults.items() if name not in ("width", "height")}
    return defaults


def _parse_param(param: str, value: Any, config: Config) -> Kwargs:
    """The fields and options that this value sets."""
    name = ALIASES.get(param, param)
    if name == "size":
        return _size(fields.text(value))
    if name in OPTIONS:
        return {name: OPTIONS[name].parse(value)}
    if name in FIELDS:
        return {name: _field_value(name, value, config)}
    if name not in SUPPORTED_VALUES:
        raise ApiError(f"There is no field {param!r:.40}.", ascii(param[:40])[1:-1], code="unknown_parameter")
    if isinstance(value, list | dict) or str(value).lower() not in SUPPORTED_VALUES[name]:
        raise FieldError(f"this server supports only {' or '.join(SUPPORTED_VALUES[name])}")
    return {}


def _size(size: str) -> Kwargs:
    if size == "auto":
        return {}
    sides = re.fullmatch(r"(\d+)x(\d+)", size)
    if not sides:
        raise FieldError(f"{size!r:.40} is neither auto nor WIDTHxHEIGHT, as 768x512")
    return {"width": FIELDS["width"].parse(sides[1]), "height": FIELDS["height"].parse(sides[2])}


def _field_value(name: str, value: object, config: Config) -> object:
    field = _limited(name, config.limits)
    items = value if isinstance(value, list) else [value]
    most = config.limits.max_loras if field.kind == "lora" else 16
    if not field.repeatable and len(items) != 1:
        raise FieldError(f"it takes one value, not {len(items)}")
    if len(items) > most:
        raise FieldError(f"{len(items)} are over the limit of {most}")
    parsed = tuple(_item(field, item, config) for item in items)
    return parsed if field.repeatable else parsed[0]


def _limited(name: str, limits: Limits) -> Field:
    field = FIELDS[name]
    maximum = {"steps": limits.max_steps, "num_images": limits.max_images}.get(name)
    return field if maximum is None else dataclasses.replace(field, maximum=maximum)


def _item(field: Field, value: Any, config: Config) -> object:
    """The field's own parser would take an image or a LoRA for a path."""
    if field.kind == "image":
        return _file_contents(value)
    if field.kind == "lora":
        return _lora(value, config)
    parsed = field.parse_item(value)
    if isinstance(parsed, str) and ADAPTER_TAG.search(parsed):
        raise FieldError("a <lora:...> tag would be read as words; use the field loras")
    return _scale(parsed) if isinstance(parsed, float) else parsed


def _scale(value: float) -> float:
    if abs(value) > LARGEST_SCALE:
        raise FieldError(f"{value} is past the limit of {LARGEST_SCALE}")
    return value


def _lora(value: object, config: Config) -> Lora:
    if not (isinstance(value, dict) and "name" in value and value.keys() <= {"name", "scale"}):
        raise FieldError('give a list such as [{"name": "ink", "scale": 0.8}]')
    path = lora_folder.find(config.lora_dir, fields.text(value["name"]))
    scale = value.get("scale")
    return path, 1.0 if scale is None else _scale(fields.number(scale))


def _file_contents(value: Any) -> bytes:
    if isinstance(value, dict):  # OpenAI's reference to an image
        value = value.get("image_url")
    if isinstance(value, bytes):
        return value
    try:
        encoded = re.sub(r"^data:[\w/+.-]*;base64,", "", value).encode()
        return base64.b64decode(encoded.translate(None, delete=b" \t\r\n"), validate=True)
    except (TypeError, ValueError):
        raise FieldError("send the image as a form's file, or in base64; no path or URL is opened") from None
