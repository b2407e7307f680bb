"""The kinds of value that flags take, as argparse types."""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
LONGEST_SIDE = 8192
LONGEST_TEXT = 10_000  # characters; CLIP reads 77 tokens


def boolean(given: str) -> bool:
    if given.lower() not in BOOLEANS:
        raise ArgumentTypeError(f"{given!r} is none of {', '.join(BOOLEANS)}")
    return BOOLEANS[given.lower()]


def at_least(least: int) -> Callable[[str], int]:
    def integer(given: str) -> int:
        if int(given) < least:
            raise ArgumentTypeError(f"{given} is less than {least}")
        return int(given)

    return integer


def pixels(given: str) -> int:
    if (size := int(given)) > LONGEST_SIDE:
        raise ArgumentTypeError(f"{size} is over the limit of {LONGEST_SIDE}")
    if size < 8 or size % 8:
        below = max(8, size - size % 8)
        raise ArgumentTypeError(f"{size} is not a positive multiple of 8; try {below} or {below + 8}")
    return size


def seed(given: str) -> int:
    if not -(2**63) <= int(given) < 2**64:
        raise ArgumentTypeError(f"{given} does not fit in 64 bits")
    return int(given)


def number(given: str) -> float:
    if not math.isfinite(float(given)):
        raise ArgumentTypeError(f"{given} is not a finite number")
    return float(given)


def text(given: str) -> str:
    if len(given) > LONGEST_TEXT:
        raise ArgumentTypeError(f"it is over the limit of {LONGEST_TEXT:,} characters")
    try:
        given.encode()  # Python keeps undecodable bytes of the command line as surrogates, which no tokenizer takes
    except UnicodeEncodeError:
        raise ArgumentTypeError("it has bytes that are not UTF-8") from None
    return given


def device(given: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", given):
        raise ArgumentTypeError(f"{given!r} is none of cpu, cuda and cuda:N")
    return given


def weighted_path(given: str) -> tuple[Path, float]:
    """PATH[:WEIGHT]. A colon that no number follows is part of the path."""
    path, _, weight = given.rpartition(":")
    try:
        return (Path(path), number(weight)) if path else (Path(given), 1.0)
    except ValueError:
        return Path(given), 1.0
