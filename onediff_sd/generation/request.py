"""All that can be asked of one call of an `Engine`. Flags, a batch's columns and HTTP bodies derive from it."""

# ruff: noqa: RUF009
# `_field` returns a `dataclasses.field`, which that rule cannot see.

import dataclasses
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from onediff_sd.errors import OneDiffError
from onediff_sd.generation.fields import Field, FieldError, ImageSource, Kind, Lora
from onediff_sd.generation.prompts import check_prompt
from onediff_sd.generation.schedulers import SCHEDULERS, SPACINGS

LONGEST_SIDE = 8192
SIDE = {"minimum": 8, "maximum": LONGEST_SIDE, "multiple_of": 8}
# The first of each pair means nothing without the second.
NEEDS = (
    ("mask", "image"),
    ("strength", "image"),
    ("control_scale", "control_image"),
    ("ip_adapter_scale", "ip_adapter_image"),
)
# The requests of one batch may differ in these.
PER_IMAGE = ("prompt", "negative_prompt", "seed", "num_images", "image", "mask")


def _field(kind: Kind, help: str, default: object = None, **limits: object) -> Any:
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help, **limits})


@dataclass(frozen=True, slots=True)
class Request:
    """None stands for the model's own value. Values are checked, and text is parsed, on construction.

    An image is a path or a PIL image. A LoRA is (path, weight), a path, or "PATH:WEIGHT".
    """

    prompt: str = _field("text", "what the image should show; (words:1.3) weights them", dataclasses.MISSING)
    negative_prompt: str | None = _field("text", "what the image should not show")
    width: int | None = _field("integer", "a multiple of 8 (default: the image's, else the model's own)", **SIDE)
    height: int | None = _field("integer", "a multiple of 8 (default: the image's, else the model's own)", **SIDE)
    steps: int = _field("integer", "of denoising", 30, minimum=1, maximum=1000)
    seed: int = _field("integer", "of the first image; the others count up from it", 1, minimum=-(2**63))
    guidance_scale: float | None = _field("number", "1 or less turns guidance off (default: the pipeline's own)")
    scheduler: str | None = _field(
        "text", "default: the model's own, but up to 8 steps euler in place of pndm", choices=tuple(SCHEDULERS)
    )
    timestep_spacing: str | None = _field(
        "text", "default: trailing up to 8 steps, else the model's own", choices=tuple(SPACINGS)
    )
    clip_skip: int | None = _field(
        "integer", "how many of CLIP's last layers to skip; 1 is a web UI's Clip skip 2", minimum=0, maximum=32
    )
    num_images: int = _field("integer", "with consecutive seeds", 1, minimum=1, maximum=1024)
    loras: tuple[Lora, ...] = _field("lora", "a LoRA or LyCORIS file", (), repeatable=True, flag="lora")
    image: ImageSource | None = _field("image", "to start from: img2img, or with a mask inpainting")
    mask: ImageSource | None = _field("image", "white, or transparent, where the image is to be repainted")
    strength: float | None = _field(
        "number", "how far to go from the image, up to 1 (default: the pipeline's own)", minimum=0, maximum=1
    )
    control_image: tuple[ImageSource, ...] = _field("image", "one for each ControlNet", (), repeatable=True)
    control_scale: tuple[float, ...] = _field(
        "number", "one for all ControlNets, or one for each (default: the pipeline's own)", (), repeatable=True
    )
    ip_adapter_image: ImageSource | None = _field("image", "an image as a prompt, for the IP-Adapter")
    ip_adapter_scale: float | None = _field("number", "how much that image counts (default: 1)")
    cache_interval: int | None = _field(
        "integer",
        "step caching: one step in this many runs in full, which changes the image a little (default: 1, off)",
        minimum=1,
        maximum=10,
    )

    def __post_init__(self) -> None:
        for name, field in FIELDS.items():
            value = getattr(self, name)
            if value is field.default and name != "prompt":
                continue
            try:
                parsed = field.default if value is None and name != "prompt" else field.parse(value)
            except FieldError as fault:
                raise OneDiffError(f"{field.flag}: {fault}.") from None
            object.__setattr__(self, name, parsed)
        if self.cache_interval == 1:  # the same request as one without, in a batch and in its records
            object.__setattr__(self, "cache_interval", None)
        self._check_together()

    def _check_together(self) -> None:
        check_prompt(self.prompt)
        if self.negative_prompt:
            check_prompt(self.negative_prompt)
            if self.guidance_scale is not None and self.guidance_scale <= 1:
                raise OneDiffError("A negative prompt works through guidance, so it needs a --guidance_scale above 1.")
        for name, needed in NEEDS:
            if self._has(name) and not self._has(needed):
                raise OneDiffError(f"{name} needs {needed}: give both, or neither.")
        if len(self.control_scale) not in (0, 1, len(self.control_image)):
            raise OneDiffError("Give one control_scale for all control images, or one for each.")

    def _has(self, name: str) -> bool:
        return getattr(self, name) not in (None, ())

    @property
    def images(self) -> list[ImageSource]:
        sources = (self.image, self.mask, *self.control_image, self.ip_adapter_image)
        return [source for source in sources if source is not None]

    @property
    def files(self) -> list[Path]:
        return [path for path, _ in self.loras] + [source for source in self.images if isinstance(source, Path)]

    def one_for_each_image(self) -> list["Request"]:
        if self.num_images == 1:
            return [self]
        seeds = [nth_seed(self.seed, index) for index in range(self.num_images)]
        return [self._with_checked(seed=seed, num_images=1) for seed in seeds]

    def with_text_and_seed_of(self, other: "Request") -> "Request":
        return self._with_checked(prompt=other.prompt, negative_prompt=other.negative_prompt, seed=other.seed)

    def _with_checked(self, **values: object) -> "Request":
        """`dataclasses.replace` would parse every field again, which a job of many rows waits for."""
        request = object.__new__(Request)
        for name in FIELDS:
            object.__setattr__(request, name, values[name] if name in values else getattr(self, name))
        return request

    def batch_key(self) -> Hashable:
        """Requests with equal keys fit in one batch, as far as can be told without the model."""
        images = [_hashable(image) for image in (self.ip_adapter_image, *self.control_image)]
        return (_shared_values(self), *images, self.image is None, self.mask is None)

    def described(self, file: Callable[[ImageSource], object]) -> dict[str, object]:
        """The fields that are set, as JSON under their flags' names. `file` says what stands for a file or an image."""
        described: dict[str, object] = {}
        for name, field in FIELDS.items():
            value = getattr(self, name)
            if value is None or value == () or name == "num_images":
                continue
            if field.kind == "lora":
                value = [[file(path), weight] for path, weight in value]
            elif field.kind == "image":
                value = [file(item) for item in value] if field.repeatable else file(value)
            elif field.repeatable:
                value = list(value)
            described[field.flag] = value
        return described


def _specification(field: dataclasses.Field[object]) -> Field:
    default = None if field.default is dataclasses.MISSING else field.default
    return Field(**{"flag": field.name, "default": default, **field.metadata})


FIELDS = {field.name: _specification(field) for field in dataclasses.fields(Request)}
_shared_values = operator.attrgetter(
    *(name for name in FIELDS if name not in PER_IMAGE and FIELDS[name].kind != "image")
)


def nth_seed(first: int, index: int) -> int:
    seed = first + index
    return seed if seed < 2**64 else seed - 2**64


def _hashable(source: ImageSource | None) -> Hashable:
    return id(source) if isinstance(source, Image.Image) else source
