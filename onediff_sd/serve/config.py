"""What the operator chooses about a server. This module imports without torch or FastAPI."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onediff_sd.generation.request import FIELDS, NEEDS, PER_IMAGE

KEY_VARIABLE = "ONEDIFF_API_KEY"
# The fields of `Request` that the operator can give another default: the settings that suit any request.
DEFAULT_FIELDS = tuple(
    name
    for name, field in FIELDS.items()
    if name not in (*PER_IMAGE, *dict(NEEDS)) and field.kind not in ("image", "lora")
)


def _limit(default: int, help: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class Limits:
    """Each field is the flag of the same name."""

    max_body_mb: int = _limit(32, "MiB in a request's body")
    max_pixels: int = _limit(2048 * 2048, "width times height of a generated image")
    max_upload_pixels: int = _limit(5120 * 5120, "width times height of an uploaded image")
    max_steps: int = _limit(100, "denoising steps")
    max_images: int = _limit(10, "n, the images of one request")
    max_loras: int = _limit(4, "LoRAs in one request")
    max_queue: int = _limit(64, "requests accepted and not yet answered, for each worker")
    max_seconds: int = _limit(600, "from accepting a request to giving up on it")


@dataclass(frozen=True)
class Config:
    model_name: str
    batch_size: int = 4
    lora_dir: Path | None = None  # absolute
    safety_checker: bool = False
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of `DEFAULT_FIELDS`
    limits: Limits = Limits()
