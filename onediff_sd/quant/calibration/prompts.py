"""The prompts to calibrate on and to check with: a text file with one on each line."""

import os
from collections.abc import Iterable
from pathlib import Path

from onediff_sd.errors import OneDiffError

SHIPPED_PROMPTS = Path(__file__).parents[2] / "data" / "prompts.txt"
DEMO_PROMPTS = SHIPPED_PROMPTS.with_name("demo_prompts.txt")
CHECK_PROMPTS = SHIPPED_PROMPTS.with_name("check_prompts.txt")
DEMO_CHECK_PROMPTS = SHIPPED_PROMPTS.with_name("demo_check_prompts.txt")


def read_prompts(path: str | os.PathLike[str]) -> list[str]:
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise OneDiffError(f"Cannot read the prompts in {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise OneDiffError(f"Cannot read the prompts in {path}: it is not UTF-8 text.") from error
    if not (prompts := [" ".join(words) for line in lines if (words := line.split())]):
        raise OneDiffError(f"{path} has no prompts. Write one on each line.")
    return prompts


def listed(prompts: str | Iterable[str]) -> list[str]:
    if not (prompts := [prompts] if isinstance(prompts, str) else list(prompts)):
        raise OneDiffError("The list of prompts is empty. Give at least one, or none for the shipped ones.")
    return prompts
