"""The prompts to calibrate on and to check with: a text file with one on each line."""

import os
from collections.abc import Iterable
from pathlib import Path

from onediff_sd.errors import OneDiffError
from onediff_sd.utils.prompt_text import read_plain_prompts

SHIPPED_PROMPTS = Path(__file__).parents[2] / "data" / "prompts.txt"
DEMO_PROMPTS = SHIPPED_PROMPTS.with_name("demo_prompts.txt")
CHECK_PROMPTS = SHIPPED_PROMPTS.with_name("check_prompts.txt")
DEMO_CHECK_PROMPTS = SHIPPED_PROMPTS.with_name("demo_check_prompts.txt")


def read_prompts(path: str | os.PathLike[str]) -> list[str]:
    lines = read_plain_prompts(Path(path), advice="Give a text file with one prompt on each line.")
    return [" ".join(text.split()) for _, text in lines]


def listed(prompts: str | Iterable[str]) -> list[str]:
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    if not prompts:
        raise OneDiffError("The list of prompts is empty. Give at least one, or none for the shipped ones.")
    return prompts
