"""One image to generate, and which of them can be generated together."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from onediff_sd.errors import OneDiffError

MOST_LISTED = 10


class Row(NamedTuple):
    number: int  # counts the prompts from 1, and names the image
    line: int  # of the prompts file
    prompt: str
    seed: int
    steps: int
    negative_prompt: str | None = None
    height: int | None = None  # None is the model's own
    width: int | None = None
    lora: tuple[tuple[Path, float], ...] = ()  # on top of the whole job's


class Outcome(NamedTuple):
    """A row's PNG, or why it has none."""

    number: int
    png: bytes = b""
    error: str = ""


def sized(rows: Iterable[Row], height: int, width: int) -> list[Row]:
    """With the model's own sides where a row gives none."""
    return [row._replace(height=row.height or height, width=row.width or width) for row in rows]


def batches(rows: Iterable[Row], size: int) -> list[list[Row]]:
    """Each is one call of a pipeline. They come LoRA by LoRA and then size by size, so that each is set up once."""
    groups = defaultdict(list)
    for row in rows:
        # SDXL's missing negative prompt is zeros, which no text stands for.
        groups[row.lora, row.height, row.width, row.steps, row.negative_prompt is None].append(row)
    return [group[start : start + size] for _, group in sorted(groups.items()) for start in range(0, len(group), size)]


def refuse(file: Path, faults: list[tuple[int, str]]) -> None:
    """Raise if there are any `faults`, which are a line of the file and what is wrong with it."""
    if faults:
        lines = [f"{file}, line {line}: {fault}" for line, fault in faults[:MOST_LISTED]]
        more = [f"And {len(faults) - MOST_LISTED:,} more."] if len(faults) > MOST_LISTED else []
        raise OneDiffError("\n".join([*lines, *more]))
