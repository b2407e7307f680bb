"""`(words:1.3)` in a prompt weights those words. Other brackets are text."""

import re
from typing import NamedTuple

from onediff_sd.errors import OneDiffError

MAX_CHARACTERS = 20_000
MAX_WEIGHT = 100

ADAPTER_TAG = re.compile(r"<(lora|lyco):[^<>]*>", re.IGNORECASE)
PIECE = re.compile(
    r"""
      \\(?P<escaped>[()])
    | (?!(?<=\d):\d+\s*\))  # a ratio or a time, as in (16:9), is text
      :\s*(?P<weight>[+-]?(?:\d+(?:\.\d*)?|\.\d+))\s*\)
    | [^\\():]+ | .
    """,
    re.VERBOSE | re.DOTALL,
)


class WeightedText(NamedTuple):
    text: str
    weights: list[float]  # one for each character


def check_prompt(text: str) -> None:
    """Refuse a prompt that no model could be given."""
    parse_prompt(text)


def parse_prompt(prompt: str) -> WeightedText:
    """Nested weights multiply. A backslash before a round bracket makes it text."""
    _check_text(prompt)
    if "(" not in prompt and ")" not in prompt:
        return WeightedText(prompt, [1.0] * len(prompt))
    characters: list[str] = []
    weights: list[float] = []
    opened: list[int] = []  # where the brackets that are still open stand in `characters`
    for piece in PIECE.finditer(prompt):
        if piece["weight"] and opened:
            start = opened.pop()
            del characters[start], weights[start]
            weights[start:] = [weight * float(piece["weight"]) for weight in weights[start:]]
            continue
        if piece[0] == "(":
            opened.append(len(characters))
        elif piece[0] == ")" and opened:
            opened.pop()
        text = piece["escaped"] or piece[0]
        characters += text
        weights += [1.0] * len(text)
    if not all(abs(weight) <= MAX_WEIGHT for weight in weights):
        raise OneDiffError(
            f"A weight in the prompt is past {MAX_WEIGHT}. Usual ones are 0.5 to 1.5; "
            r"to keep the brackets as text, write \( and \)."
        )
    return WeightedText("".join(characters), weights)


def _check_text(prompt: str) -> None:
    if len(prompt) > MAX_CHARACTERS:
        raise OneDiffError(f"The prompt has {len(prompt):,} characters. The limit is {MAX_CHARACTERS:,}.")
    if re.search("[\ud800-\udfff]", prompt):
        raise OneDiffError("The prompt holds bytes that are not UTF-8. Check the encoding that it came in.")
    tag = ADAPTER_TAG.search(prompt)
    if tag:
        raise OneDiffError(
            f"The prompt holds the tag {tag[0]}, which would be read as words. "
            "Remove it, and give the file with --lora PATH:WEIGHT."
        )
