"""Where a model's files are: in the package, a folder, a single checkpoint or a hub repository."""

import hashlib
import re
import shlex
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

from onediff_sd.errors import CalibrationError, OneDiffError, notice_once

DEMO = Path(__file__).parents[1] / "data" / "demo"
OWN_CALIBRATION = "calibrate_info.txt"
HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only")
CHOICES = "A model is a diffusers folder, a .safetensors checkpoint, a hub id such as owner/name, or `demo`."


def location(model: str) -> str:
    """What diffusers calls this model."""
    return str(DEMO) if model == "demo" else model


def check_model(model: str, **options: Any) -> None:
    """Refuse a model that is not there, without loading it. `options` are `from_pretrained`'s."""
    path = Path(location(model))
    if path.is_file():
        if path.suffix != ".safetensors":
            raise OneDiffError(f"{model} is not a .safetensors file. {CHOICES}")
    elif path.is_dir():
        if not (path / "model_index.json").is_file():
            raise OneDiffError(f"The folder {model} has no model_index.json. {CHOICES}")
    elif path.suffix == ".safetensors" or model.count("/") != 1 or model.startswith(("/", ".", "~")):
        raise OneDiffError(f"There is no model {model}. {CHOICES}")
    elif model_file(model, "model_index.json", **options) is None:
        raise OneDiffError(
            f"There is no folder {model}, and no such diffusers model could be fetched from the hub. "
            "Check the name and the network; a private or gated model needs `hf auth login`."
        )
    if config := options.get("config"):
        if not path.is_file():
            raise OneDiffError(f"{model} has its own configs. --config is for a .safetensors checkpoint: leave it out.")
        if model_file(config, "model_index.json", **options) is None:
            raise OneDiffError(f"The config {config} is not a diffusers folder, nor one that could be fetched.")


def model_file(model: str, name: str, **options: Any) -> Path | None:
    """A file of the model's folder or repository, fetched if need be. None if there is none to be had."""
    if (path := Path(location(model))).exists():
        return path / name if (path / name).is_file() else None
    options = {key: options[key] for key in HUB_OPTIONS if key in options}
    try:
        return Path(huggingface_hub.hf_hub_download(model, name, **options))
    except (EntryNotFoundError, HfHubHTTPError, HFValidationError):
        return None


def calibration_path(model: str) -> Path:
    """Where `onediff-sd quantize` writes for this model. The digest tells apart models whose names are alike."""
    identity = model if model == "demo" or not Path(model).exists() else str(Path(model).resolve())
    name = re.sub(r"[^\w.-]+", "_", Path(identity).name, flags=re.ASCII)[:60]
    digest = hashlib.sha256(identity.encode(errors="surrogateescape")).hexdigest()[:12]
    return Path("calibration") / f"{name}-{digest}.txt"


def find_calibration(model: str, **options: Any) -> Path:
    """The model's own calibration file, else the one that `onediff-sd quantize` wrote for it."""
    own, written = model_file(model, OWN_CALIBRATION, **options), calibration_path(model)
    if own and written.is_file():
        notice_once(f"{model} has its own calibration, which wins over {written} unless --calibration names that.")
    if own or written.is_file():
        return own or written
    raise CalibrationError(
        f"{model} has no {OWN_CALIBRATION}, and there is no {written}.\n"
        f"Make one with `onediff-sd quantize --model {shlex.quote(model)}`, or run without 8 bits: --bits 16."
    )
