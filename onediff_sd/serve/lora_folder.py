"""The LoRAs that clients can ask for: the files of one folder, by name."""

import os
from pathlib import Path

from onediff_sd.generation.fields import FieldError

SUFFIX = ".safetensors"


def names(folder: Path | None) -> list[str]:
    """As the folder is now, so that files can be added to a running server."""
    files = os.listdir(folder) if folder else []  # noqa: PTH208 (a Path for each of thousands would be slow)
    return sorted(file.removesuffix(SUFFIX) for file in files if file.endswith(SUFFIX) and not file.startswith("."))


def find(folder: Path | None, name: str) -> Path:
    """A name is looked up in the folder's listing, so none can lead out of it."""
    if folder is None:
        raise FieldError("this server has none, as it was started without --lora_dir")
    name = name.removesuffix(SUFFIX)
    if name not in names(folder):
        raise FieldError(f"there is none named {name!r:.80}; the list of models has their names")
    return folder / f"{name}{SUFFIX}"
