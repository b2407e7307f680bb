"""The kinds of value that flags take, as argparse types."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import TypeVar

from onediff_sd.generation import fields
from onediff_sd.generation.request import FIELDS

Value = TypeVar("Value")

BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def flag_type(parse: Callable[[str], Value]) -> Callable[[str], Value]:
    """A parser of `generation.fields`, with the error that argparse prints."""

    def parse_flag(given: str) -> Value:
        try:
            return parse(given)
        except fields.FieldError as fault:
            raise ArgumentTypeError(str(fault)) from None

    return parse_flag


number = flag_type(fields.number)
text = flag_type(fields.text)
pixels = flag_type(FIELDS["width"].parse)
seed = flag_type(FIELDS["seed"].parse)


def at_least(least: int) -> Callable[[str], object]:
    return flag_type(fields.Field("integer", "", minimum=least).parse)


def boolean(given: str) -> bool:
    if given.lower() not in BOOLEANS:
        raise ArgumentTypeError(f"{given!r} is none of {', '.join(BOOLEANS)}")
    return BOOLEANS[given.lower()]


def device(given: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", given):
        raise ArgumentTypeError(f"{given!r} is none of cpu, cuda and cuda:N")
    return given
