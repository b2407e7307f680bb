"""Reads a batch's prompt file, which is plain text, JSON, JSON Lines or a table, into records.

Only the format is checked here. What a value means is the business of whoever takes the records.
"""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from onediff_sd.utils import prompt_text
from onediff_sd.utils.prompt_text import Line, column_name, filled_lines, refuse

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")
SEPARATORS = "\t;,"
NO_SEPARATOR = "\x1f"
ADVICE = (
    "Write one prompt on each line, or save a table with a `prompt` column as .csv, "
    "or JSON as .json. Those two can hold any prompt."
)

Pairs = Iterable[tuple[str, object]]


class Record(NamedTuple):
    """One row of a prompt file. It has a `prompt`; empty cells and nulls are left out.

    JSON's numbers are text, as in a table, so that no digit is lost.
    """

    line: int
    fields: dict[str, object]


class FormatError(Exception):
    """What is wrong with one row."""


class Columns:
    """The names that a file may use."""

    def __init__(self, known: Collection[str], ignored: Collection[str]) -> None:
        self.known = known
        self.ignored = {column_name(name) for name in ignored}

    def fields(self, pairs: Pairs) -> dict[str, object]:
        fields = {}
        for given, value in pairs:
            name = column_name(given)
            if name in self.ignored:
                continue
            if name not in self.known:
                raise FormatError(
                    f"{given[:40]!r} is none of {', '.join(self.known)}. --ignore_fields can leave it out."
                )
            if name in fields:
                raise FormatError(f"{name} is there twice.")
            fields[name] = value
        return fields

    def record(self, line: int, pairs: Pairs) -> Record:
        fields = {name: value for name, value in self.fields(pairs).items() if value is not None}
        if not str(fields.get("prompt", "")).strip():
            raise FormatError("it has no prompt.")
        return Record(line, fields)


def read_records(path: Path, known_columns: Collection[str], ignored: Collection[str] = ()) -> list[Record]:
    """The suffix tells the format. One error lists the bad rows, with their lines."""
    suffix = path.suffix.lower()
    if suffix not in JSON_SUFFIXES + TABLE_SUFFIXES:
        lines = prompt_text.read_plain_prompts(path, ADVICE)
        return [Record(line, {"prompt": text}) for line, text in lines]

    read = _read_json if suffix in JSON_SUFFIXES else _read_table
    rows = read(prompt_text.read_text(path), Columns(known_columns, ignored))
    results = list(islice(rows, prompt_text.MAX_PROMPTS + 1))
    prompt_text.check_count(path, len(results))
    refuse(path, [result for result in results if not isinstance(result, Record)])
    return [result for result in results if isinstance(result, Record)]


def _read_json(text: str, columns: Columns) -> Iterator[Record | Line]:
    """An array, or values one after another, as in JSON Lines. Each is an object or a prompt."""
    constants = {"NaN": None, "Infinity": "inf", "-Infinity": "-inf"}  # pandas fills gaps with NaN
    decoder = json.JSONDecoder(
        object_pairs_hook=_unique_keys, parse_int=str, parse_float=str, parse_constant=constants.get
    )
    value_start = re.compile(r"\S")
    start = 0
    end = 0
    if text.lstrip().startswith("["):
        try:
            json.loads(text, parse_int=str)
        except (json.JSONDecodeError, RecursionError) as error:
            yield getattr(error, "lineno", 1), f"this is not one whole JSON array ({_cause(error)})."
            return
        # `json` tells no positions, so the items are decoded again, one by one.
        end = text.index("[") + 1
        value_start = re.compile(r"[^\s,\]]")

    line = 1
    while found := value_start.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError, FormatError) as error:
            yield line, f"this is not one whole JSON object ({_cause(error)})."
            return
        try:
            if text[start] not in '{"':
                raise FormatError('write each row as an object, such as {"prompt": "a cat"}.')
            yield columns.record(line, value.items() if isinstance(value, dict) else [("prompt", value)])
        except FormatError as fault:
            yield line, str(fault)


def _unique_keys(pairs: Pairs) -> dict[str, object]:
    fields = {}
    for key, value in pairs:
        if key in fields:
            raise FormatError(f"{key[:40]!r} is there twice")
        fields[key] = value
    return fields


def _cause(error: Exception) -> str:
    return "too deeply nested" if isinstance(error, RecursionError) else str(error)


def _read_table(text: str, columns: Columns) -> Iterator[Record | Line]:
    """The header shows the separator. A table of one column has none, so its prompts may hold any."""
    headers = (line for line in filled_lines(text) if not line[1].lower().startswith("sep="))
    header_line, header = next(headers, (0, ""))
    if not header:
        return
    separator = next((mark for mark in SEPARATORS if mark in header), NO_SEPARATOR)
    lines = islice(io.StringIO(text), header_line - 1, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)

    names: list[str] = []
    line = header_line
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not names:
                _check_header(cells, columns)
                names = cells
            elif any(cells):
                yield _table_row(line, names, cells, separator, columns)
            line = header_line + reader.line_num
    except FormatError as fault:
        yield line, f"a table's first row names its columns, and {fault}"
    except csv.Error as error:
        yield line, f'its quotes do not pair up ({error}). Inside double quotes, write " as "".'


def _check_header(names: list[str], columns: Columns) -> None:
    if "prompt" not in columns.fields((name, None) for name in names if name):
        raise FormatError("none is called prompt.")


def _table_row(line: int, names: list[str], cells: list[str], separator: str, columns: Columns) -> Record | Line:
    quote_it = f"Put a prompt that holds {separator!r} in double quotes"
    # The first column may have no name: that is how pandas writes its index.
    if any(cell and not name for name, cell in zip_longest(names[1:], cells[1:])):
        return line, f"a value has no column. {quote_it}."
    # A short row may be one prompt, cut at its commas. No prompt is cut at a tab.
    if len(cells) > 1 and any(names[len(cells) :]) and separator != "\t":
        return line, (
            f"it has {len(cells)} values for {len(names)} columns. "
            f"{quote_it}, and write a {separator!r} for each empty column."
        )
    if _holds_other_rows(cells[: len(names)], separator):
        return line, (
            "a quote opens here and takes in what looks like the next row. "
            'Close it, or write this value on one line. Inside double quotes, write " as "".'
        )
    try:
        return columns.record(line, [(name, cell) for name, cell in zip(names, cells) if name and cell])
    except FormatError as fault:
        return line, str(fault)


def _holds_other_rows(cells: list[str], separator: str) -> bool:
    """Two stray quotes make one cell of the rows between them, and that is valid CSV.

    Such a cell holds the end of a row like this one, a line break, and the start of another.
    """
    if not any("\n" in cell for cell in cells):
        return False
    number = r" *-?\d[\d.x]* *"
    shapes = [number if re.fullmatch(number, cell) else f"[^{separator}\n]*" for cell in cells]
    for index, cell in enumerate(cells):
        if "\n" in cell:
            row_end = "".join(separator + shape for shape in shapes[index + 1 :])
            row_start = "".join(shape + separator for shape in shapes[:index])
            if re.search(f"{row_end}\n{row_start}", cell):
                return True
    return False
