"""The images that a prompt file asks for, and which of them can be generated together."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from onediff_sd.batch.prompt_files import read_records
from onediff_sd.errors import OneDiffError
from onediff_sd.generation.fields import FieldError
from onediff_sd.generation.request import FIELDS, Request, nth_seed
from onediff_sd.utils.prompt_text import MAX_PROMPTS, refuse
from onediff_sd.utils.types import Kwargs

FIELD_NAMES = {field.flag: name for name, field in FIELDS.items()} | {name: name for name in FIELDS}  # by column
COLUMNS = (*FIELD_NAMES, "size")


class Row(NamedTuple):
    """One image."""

    number: int  # counts the images from 1, and names this one
    line: int  # of the prompt file
    request: Request
    shared_loras: int = 0  # how many of its LoRAs, which come first, are the whole job's


class Outcome(NamedTuple):
    """A row's PNG, or why it has none."""

    number: int
    png: bytes = b""
    error: str = ""


def read_rows(path: Path, defaults: Mapping[str, Any], ignored: Collection[str] = ()) -> list[Row]:
    """`defaults` are fields of `Request`, for what a record leaves out. Their seed counts up with each image."""
    defaults = {name: value for name, value in defaults.items() if value not in (None, [])}
    shared_loras = tuple(defaults.get("loras", ()))
    first_seed = defaults.get("seed", FIELDS["seed"].default)
    rows: list[Row] = []
    faults = []
    for line, columns in read_records(path, COLUMNS, ignored):
        try:
            given = _fields(columns)
            given["loras"] = shared_loras + given.get("loras", ())
            request = Request(**{**defaults, "seed": nth_seed(first_seed, len(rows)), **given})
        except OneDiffError as fault:
            faults.append((line, str(fault)))
            continue
        for single in request.one_for_each_image():
            rows.append(Row(len(rows) + 1, line, single, len(shared_loras)))
        if len(rows) > MAX_PROMPTS:
            raise OneDiffError(f"{path} asks for over {MAX_PROMPTS:,} images, which is the limit of one job.")
    refuse(path, faults)
    return rows


def _fields(columns: Mapping[str, object]) -> Kwargs:
    given: Kwargs = {}
    for column, value in columns.items():
        if value == "" and column != "negative_prompt":
            continue
        try:
            parsed = _parse_column(column, value.strip() if isinstance(value, str) else value)
        except FieldError as fault:
            raise OneDiffError(f"{column}: {fault}.") from None
        for name in parsed.keys() & given.keys():
            raise OneDiffError(f"{column} gives the {name}, and so does another column. Give one, but not both.")
        given |= parsed
    return given


def _parse_column(column: str, value: object) -> dict[str, object]:
    """The fields that this value sets."""
    if column == "size":
        sides = re.fullmatch(r"(\d+)(?:\.0|\s*[xX\u00d7]\s*(\d+))?", str(value))
        if not sides:
            raise FieldError(f"{value!r:.40} is not WIDTHxHEIGHT, as 768x512")
        return _parse_column("width", sides[1]) | _parse_column("height", sides[2] or sides[1])
    name = FIELD_NAMES[column]
    if name == "negative_prompt" and value == "":
        return {name: None}
    return {name: FIELDS[name].parse(value)}


def batches(rows: Iterable[Row], size: int) -> list[list[Row]]:
    """Of resolved rows. They come LoRA by LoRA and then size by size, so that each is set up once."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.request.batch_key()].append(row)
    ordered = sorted(groups.values(), key=lambda group: _setup(group[0].request))
    return [group[start : start + size] for group in ordered for start in range(0, len(group), size)]


def _setup(request: Request) -> tuple[object, ...]:
    return request.loras, request.height, request.width, request.steps
