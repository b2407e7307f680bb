"""Reads `batch`'s prompts: plain text, JSON Lines or CSV. A row's values are checked as the flags are."""

import argparse
import csv
import io
import json
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from onediff_sd.batch.rows import Row, refuse
from onediff_sd.cli import flags, values
from onediff_sd.errors import OneDiffError

NUMBERS: dict[str, Callable[[str], int]] = {
    "seed": values.seed,
    "steps": values.at_least(1),
    "width": values.pixels,
    "height": values.pixels,
}
FIELDS = ("prompt", "negative_prompt", *NUMBERS, "size", "lora")
SEPARATORS = "\t;,"

Fields = dict[str, Any]
Records = Iterator[tuple[int, Fields | str]]  # a line's number, and its fields or what is wrong with it


def read(path: Path, args: argparse.Namespace) -> list[Row]:
    """What a row leaves out comes from `args`."""
    records = _records(path, {*map(_name, args.ignore_fields)})
    rows, faults = list[Row](), []
    for line, fields in records:
        try:
            if isinstance(fields, str):
                raise ArgumentTypeError(fields)
            rows.append(_row(len(rows) + 1, line, fields, args))
        except ArgumentTypeError as fault:
            faults.append((line, f"{fault}."))
    refuse(path, faults)
    if not rows:
        raise OneDiffError(f"{path} has no prompts.")
    return rows


def _records(path: Path, ignored: set[str]) -> Records:
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return _json_lines(_lines(path), ignored)
    if path.suffix.lower() in (".csv", ".tsv"):
        return _table(_lines(path), ignored)
    return _plain_text(_lines(path))


def _lines(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise OneDiffError(f"Cannot read the prompts in {path}: {error.strerror}.") from error
    if stray := re.search("[\0\udc80-\udcff]", text):
        refuse(path, [(text.count("\n", 0, stray.start()) + 1, "this is not UTF-8 text. Save the file as UTF-8.")])
    return io.StringIO(text).readlines()  # `splitlines` would also end a line inside a prompt, at U+2028


def _filled(lines: list[str]) -> Iterator[tuple[int, str]]:
    return ((number, text) for number, line in enumerate(lines, 1) if (text := line.strip()))


def _plain_text(lines: list[str]) -> Records:
    for index, (number, text) in enumerate(_filled(lines)):
        if index == 0 and (re.match(r'\[?\{\s*"', text) or "prompt" in map(_name, re.split(f'["{SEPARATORS}]', text))):
            yield number, "this looks like JSON or a table's header. If so, end the file's name in .jsonl or .csv"
        yield number, {"prompt": text}


def _json_lines(lines: list[str], ignored: set[str]) -> Records:
    constants = {"NaN": None, "Infinity": "inf", "-Infinity": "-inf"}  # pandas fills a gap with NaN
    decoder = json.JSONDecoder(object_pairs_hook=tuple, parse_int=str, parse_float=str, parse_constant=constants.get)
    for number, text in _filled(lines):
        try:
            if not text.startswith("{"):
                raise ArgumentTypeError(
                    'write one object on each line, as {"prompt": "a cat"}, and no list around them'
                )
            yield number, _named(decoder.decode(text), ignored)
        except ArgumentTypeError as fault:
            yield number, str(fault)
        except (json.JSONDecodeError, RecursionError) as error:
            yield number, f"this is not one whole JSON object ({getattr(error, 'msg', 'too deeply nested')})"


def _table(lines: list[str], ignored: set[str]) -> Records:
    """The header shows the separator. A table of one column has none, so its prompts may hold any."""
    start, header = next(((n, text) for n, text in _filled(lines) if not text.lower().startswith("sep=")), (1, ""))
    separator = next((mark for mark in SEPARATORS if mark in header), "\x1f")
    reader = csv.reader(lines[start - 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    names, number = list[str](), start
    try:
        for cells in ([cell.strip() for cell in cells] for cells in reader):
            if any(cells) and not names:
                names = cells
                if "prompt" not in _named(((name, None) for name in names if name), ignored):
                    raise ArgumentTypeError("none is called prompt")
            elif any(cell and not name for name, cell in zip_longest(names[1:], cells[1:])):  # pandas' index has none
                yield number, f"a value has no column. Put a prompt that holds {separator!r} in double quotes"
            elif any(cells):
                yield number, _named(((name, cell) for name, cell in zip(names, cells) if name and cell), ignored)
            number = start + reader.line_num
    except ArgumentTypeError as fault:
        yield number, f"a table's first row names its columns, and {fault}"
    except csv.Error as error:
        yield number, f'its quotes do not pair up ({error}). Inside double quotes, write " as ""'


def _name(given: str) -> str:
    return "_".join(given.lower().replace("-", " ").split())


def _named(pairs: Iterable[tuple[str, Any]], ignored: set[str]) -> Fields:
    fields = {}
    for given, value in pairs:
        if (name := _name(given)) in ignored:
            continue
        if name not in FIELDS:
            raise ArgumentTypeError(f"{given[:40]!r} is none of {', '.join(FIELDS)}. --ignore_fields can leave it out")
        if name in fields:
            raise ArgumentTypeError(f"{name} is there twice")
        fields[name] = value
    return fields


def _row(number: int, line: int, fields: Fields, args: argparse.Namespace) -> Row:
    given: Fields = {}
    for name, value in fields.items():
        if value is not None and (value != "" or name == "negative_prompt"):
            try:
                parsed = _parsed(name, value)
            except ArgumentTypeError as fault:
                raise ArgumentTypeError(f"{name}: {fault}") from None
            if given.keys() & parsed.keys():
                raise ArgumentTypeError("give a size, or a width and a height, but not both")
            given |= parsed
    if not given.get("prompt"):
        raise ArgumentTypeError("it has no prompt")
    if given.get("negative_prompt") and not flags.is_guided(args):
        raise ArgumentTypeError("a negative prompt needs a --guidance_scale above 1")
    defaults = {name: getattr(args, name) for name in ("negative_prompt", "steps", "height", "width")}
    defaults["seed"] = flags.nth_seed(args, number - 1)
    return Row(number, line, **defaults | given)


def _parsed(name: str, value: Any) -> Fields:
    """The fields of a `Row` that this value sets. JSON's numbers come as text."""
    texts = value if name == "lora" and isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise ArgumentTypeError("it is neither text nor a number")
    texts = [values.text(text.strip()) for text in texts]
    if name == "lora":
        return {name: tuple(map(values.weighted_path, texts))}
    if name == "size":
        if not (sides := re.fullmatch(r"(\d+)(?:\.0|\s*[xX\u00d7]\s*(\d+))?", texts[0])):
            raise ArgumentTypeError(f"{texts[0][:40]!r} is not WIDTHxHEIGHT, as 768x512")
        return _parsed("width", sides[1]) | _parsed("height", sides[2] or sides[1])
    if name in NUMBERS:
        # pandas writes 7.0 in a column with gaps. A longer float has lost digits, and 1.000 may be a thousand.
        if not (whole := re.fullmatch(r"([+-]?\d{1,30})|(-?\d{1,15})\.0", texts[0])):
            raise ArgumentTypeError(f"{texts[0][:40]!r} is not a whole number in plain digits")
        return {name: NUMBERS[name](whole[1] or whole[2])}
    return {name: texts[0] or None}
