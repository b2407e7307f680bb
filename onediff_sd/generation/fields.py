"""What one field of a `Request` may hold. A value is read alike from a flag, a table's cell, JSON and Python."""

import math
import numbers
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from PIL import Image

from onediff_sd.errors import OneDiffError

ImageSource = Path | Image.Image
Lora = tuple[Path, float]
Kind = Literal["text", "integer", "number", "image", "lora"]

LONGEST_TEXT = 10_000  # characters


class FieldError(OneDiffError):
    """What is wrong with a value. Whoever catches it knows where the value came from."""


@dataclass(frozen=True)
class Field:
    kind: Kind
    help: str
    minimum: float | None = None
    maximum: float | None = None
    multiple_of: int | None = None
    choices: tuple[str, ...] = ()
    repeatable: bool = False  # the value is a tuple, and the limits hold for each item
    flag: str = ""  # its name as a flag and as a column
    default: object = None

    def parse(self, value: object) -> object:
        """The value as a `Request` holds it. For a repeatable field, one item stands for a list of one."""
        if not self.repeatable:
            return self.parse_item(value)
        if not isinstance(value, list | tuple) or (self.kind == "lora" and _is_path_and_weight(value)):
            value = [value]
        return tuple(self.parse_item(item) for item in value)

    def parse_item(self, value: object) -> object:
        parsed = PARSERS[self.kind](value)
        if self.choices and parsed not in self.choices:
            raise FieldError(f"{value!r:.40} is none of {', '.join(self.choices)}")
        if isinstance(parsed, int | float):
            self._check_range(parsed)
        return parsed

    def _check_range(self, value: float) -> None:
        if self.maximum is not None and value > self.maximum:
            raise FieldError(f"{value} is over the limit of {self.maximum}")
        if (unit := self.multiple_of) and (value < unit or value % unit):
            below = max(unit, value - value % unit)
            raise FieldError(f"{value} is not a positive multiple of {unit}; try {below} or {below + unit}")
        if self.minimum is not None and value < self.minimum:
            raise FieldError(f"{value} is less than {self.minimum}")


def text(value: object) -> str:
    if not isinstance(value, str):
        raise FieldError("it is not text")
    if len(value) > LONGEST_TEXT:
        raise FieldError(f"it is over the limit of {LONGEST_TEXT:,} characters")
    try:
        value.encode()  # Python keeps undecodable bytes as surrogates, which no tokenizer takes
    except UnicodeEncodeError:
        raise FieldError("it has bytes that are not UTF-8") from None
    return value


def integer(value: object) -> int:
    if isinstance(value, int | numbers.Integral) and not isinstance(value, bool):
        if int(value).bit_length() > 64:
            raise FieldError("it does not fit in 64 bits")
        return int(value)
    digits = _number_as_text(value)
    # pandas writes 7.0 in a column with gaps. A longer float has lost digits, and 1.000 may be a thousand.
    whole = re.fullmatch(r"([+-]?\d{1,30})|(-?\d{1,15})\.0", digits)
    if not whole:
        raise FieldError(f"{digits[:40]!r} is not a whole number in plain digits")
    return integer(int(whole[1] or whole[2]))


def number(value: object) -> float:
    digits = _number_as_text(value)
    try:
        parsed = float(digits)
    except ValueError:
        raise FieldError(f"{digits[:40]!r} is not a number such as 0.5") from None
    if not math.isfinite(parsed):
        raise FieldError(f"{digits[:40]} is not a finite number")
    return parsed


def image(value: object) -> ImageSource:
    return value if isinstance(value, Image.Image) else _path(value)


def lora(value: object) -> Lora:
    """From (path, weight), a path, or PATH[:WEIGHT]. A colon that no number follows is part of the path."""
    if isinstance(value, list | tuple) and len(value) == 2:
        return _path(value[0]), number(value[1])
    if isinstance(value, str):
        path, _, weight = value.rpartition(":")
        if path and _looks_like_a_number(weight):
            return _path(path), number(weight)
    return _path(value), 1.0


PARSERS: dict[Kind, Callable[[object], object]] = {
    "text": text,
    "integer": integer,
    "number": number,
    "image": image,
    "lora": lora,
}


def _number_as_text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise FieldError("it is neither text nor a number")
    return str(value).strip()


def _path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value) or "\0" in str(value):
        raise FieldError(f"{value!r:.40} is not a path")
    return Path(value)


def _looks_like_a_number(given: str) -> bool:
    try:
        float(given)
    except ValueError:
        return False
    return True


def _is_path_and_weight(value: list[object] | tuple[object, ...]) -> bool:
    return len(value) == 2 and isinstance(value[1], numbers.Real)
