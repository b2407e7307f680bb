"""Reads a prompt file as text, and tells one prompt on each line from a table, JSON or YAML."""

import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from onediff_sd.errors import OneDiffError

MAX_BYTES = 100_000_000
MAX_PROMPTS = 1_000_000
MAX_LISTED_FAULTS = 10

Line = tuple[int, str]  # a line's number, and its text or what is wrong with it

OTHER_SUFFIXES = {
    *(".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".yaml", ".yml", ".toml", ".ini", ".xml"),
    *(".html", ".rtf", ".docx", ".pdf", ".xlsx", ".xls", ".ods", ".parquet"),
}
# How lines of other formats begin, and prompts do not. `{red|blue}` and `[cat:dog:0.5]` are prompts.
OTHER_FORMATS = {
    "JSON": re.compile(r'\[?\s*\{\s*"|\[\s*"[^"]*"\s*[,\]]|[\[{]+$'),
    "a table": re.compile(r"\|?\s*:?-{3,}:?\s*\||sep=.$"),
    "YAML or a list": re.compile(r"---$|-\s|\w+:$"),
    "a named setting": re.compile(r"(?i)(negative[ _])?prompts?\s*[:=]|--prompt\s"),
    "markup": re.compile(r"(?i)<\?xml|<!doctype|<html|\{\\rtf"),
}
TELLING_SHARE = 0.05  # of the lines. A long list of prompts that people wrote has a few that begin in any way.
PROMPT_COLUMNS = {"prompt", "prompts", "text", "caption", "description", "positive"}
OTHER_COLUMNS = {"negative_prompt", "negative", "seed", "steps", "width", "height", "size", "id"}


def read_text(path: Path) -> str:
    """The file's text, with "\\n" for every kind of line ending."""
    try:
        with path.open("rb") as file:
            contents = file.read(MAX_BYTES + 1)  # a pipe has no size to ask for
    except OSError as error:
        raise OneDiffError(f"Cannot read the prompts in {path}: {error.strerror}.") from error
    if len(contents) > MAX_BYTES:
        raise OneDiffError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB. Split it.")
    text = io.TextIOWrapper(io.BytesIO(contents), "utf-8-sig", "surrogateescape").read()
    if stray := re.search("[\0\udc80-\udcff]", text):
        line = text.count("\n", 0, stray.start()) + 1
        refuse(path, [(line, "this is not UTF-8 text, or holds a NUL. Save the file as UTF-8.")])
    return text


def read_plain_prompts(path: Path, advice: str) -> list[Line]:
    """The lines that are not blank. `advice` says what to do with a file of another format."""
    if path.suffix.lower() in OTHER_SUFFIXES:
        raise OneDiffError(f"{path}: prompts are not read from {path.suffix} files. {advice}")
    lines = list(islice(filled_lines(read_text(path)), MAX_PROMPTS + 1))
    check_count(path, len(lines))
    for kind, pattern in OTHER_FORMATS.items():
        alike = [number for number, text in lines if pattern.match(text)]
        opens_the_file = any(pattern.match(text) for _, text in lines[:2])
        if opens_the_file or len(alike) >= TELLING_SHARE * len(lines):
            refuse(path, [(alike[0], f"this looks like {kind}, not a prompt. {advice}")])
    first_number, first_text = lines[0]
    if _is_header(first_text):
        refuse(path, [(first_number, f"this looks like a table's header, not a prompt. {advice}")])
    if _has_columns([text for _, text in lines]):
        refuse(path, [(first_number, f"this looks like a table's row, not a prompt. {advice}")])
    return lines


def filled_lines(text: str) -> Iterator[Line]:
    # `splitlines` would also end a line inside a prompt, at U+2028.
    for number, line in enumerate(io.StringIO(text), 1):
        if line.strip():
            yield number, line.strip()


def column_name(given: str) -> str:
    """`Negative Prompt` and `negative-prompt` are `negative_prompt`."""
    return "_".join(given.lower().replace("-", " ").split())


def check_count(path: Path, count: int) -> None:
    if not count:
        raise OneDiffError(f"{path} has no prompts.")
    if count > MAX_PROMPTS:
        raise OneDiffError(f"{path} is over the limit of {MAX_PROMPTS:,} prompts. Split it.")


def refuse(path: Path, faults: list[Line]) -> None:
    """Raise if there are any `faults`, each a line of the file and what is wrong with it."""
    messages = [f"{path}, line {line}: {fault}" for line, fault in faults[:MAX_LISTED_FAULTS]]
    if len(faults) > MAX_LISTED_FAULTS:
        messages.append(f"And {len(faults) - MAX_LISTED_FAULTS:,} more.")
    if messages:
        raise OneDiffError("\n".join(messages))


def _is_header(line: str) -> bool:
    """`text, logo` and `steps, worn and mossy` are prompts, so one such word is not enough."""
    names = {column_name(cell) for cell in re.split(r'["\t;,|]', line)} - {""}
    if "prompt" in names or len(names & (PROMPT_COLUMNS | OTHER_COLUMNS)) > 1:
        return True
    return len(names) == 1 and names <= PROMPT_COLUMNS


def _has_columns(lines: list[str]) -> bool:
    """Whether tabs divide all lines alike, or a number has a column of its own."""
    tab_counts = {line.count("\t") for line in lines}
    if len(lines) > 1 and len(tab_counts) == 1 and tab_counts != {0}:
        return True
    rows = lines[1:] or lines  # the first may be a header
    for separator in "\t;,|":
        # In a prompt a space follows the comma: `portrait, 1970`.
        number = re.compile(rf"^\d+[{separator}][^\s\d]|\D[{separator}]-?\d+([{separator}]|$)")
        if separator in lines[0] and all(map(number.search, rows)):
            return True
    return False
