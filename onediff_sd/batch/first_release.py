"""Folders that the first release began. They resume under the same command, though some defaults have changed."""

from collections.abc import Sequence
from pathlib import Path

from onediff_sd.errors import log
from onediff_sd.generation import fingerprints
from onediff_sd.generation.prompt_syntax import parse_prompt
from onediff_sd.generation.request import Request
from onediff_sd.generation.schedulers import FEW_STEPS
from onediff_sd.pipeline.models import DEMO, OWN_CALIBRATION
from onediff_sd.utils.types import JsonObject

VERSION = 1  # its plans carry none
ROW = ("prompt", "negative_prompt", "seed", "steps", "height", "width", "lora")
LATER_SETTINGS: dict[str, object] = {"controlnet": [], "embeddings": [], "vae_tiling": False, "vae_bits": 8}
DEMO_CALIBRATION = "0bd72e58e603b298"  # the fingerprint of the file that it shipped


def converted(stored: JsonObject) -> JsonObject:
    """Its rows were lists, and the guidance, the scheduler and `--lora` were among its settings."""
    settings: JsonObject = LATER_SETTINGS | dict(stored["settings"])
    shared = {name: settings.pop(name, None) for name in ("guidance_scale", "scheduler")}
    shared_loras = settings.pop("lora", [])
    rows = []
    for values in stored["rows"]:
        row: JsonObject = shared | dict(zip(ROW, values, strict=True))
        row["lora"] = shared_loras + row["lora"]
        rows.append({name: value for name, value in row.items() if value not in (None, [])})
    return {"settings": settings, "rows": rows}


def new_defaults(old: JsonObject, new: JsonObject) -> tuple[str, ...]:
    """The settings that differ although the command is the same."""
    names = []
    if new.get("compile_text_encoder") and not old.get("compile_text_encoder"):
        names.append("compile_text_encoder")
    if old.get("calibration") == DEMO_CALIBRATION:
        shipped = fingerprints.of_option("calibration", DEMO / OWN_CALIBRATION)
        if shipped != DEMO_CALIBRATION and new.get("calibration") == shipped:
            names.append("calibration")
    return tuple(names)


def notice_changes(
    folder: Path, old: JsonObject, new: JsonObject, remaining: Sequence[Request], long_prompts: bool
) -> None:
    defaults = new_defaults(old, new)
    texts = [text for request in remaining for text in (request.prompt, request.negative_prompt) if text]
    reasons = []
    if any(request.steps <= FEW_STEPS and request.timestep_spacing is None for request in remaining):
        reasons.append(f"up to {FEW_STEPS} steps now have trailing spacing, unless --timestep_spacing says otherwise")
    if long_prompts:
        reasons.append("prompts are no longer cut at 77 tokens")
    if any(parse_prompt(text).text != text for text in texts):
        reasons.append("(words:1.3) now weights the words")
    if any(request.loras for request in remaining):
        reasons.append("each layer of a LoRA now gets its own alpha")
    if "compile_text_encoder" in defaults:
        reasons.append("the text encoders are now compiled, unless --compile_text_encoder is false")
    if "calibration" in defaults:
        reasons.append("the demo has a new calibration")
    if reasons:
        log.warning(
            "An earlier release began %s. Its images stay, but the rest will differ from that release's: %s.",
            folder,
            "; ".join(reasons),
        )
