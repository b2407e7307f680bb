"""Tells whether a model, a calibration or a LoRA is still the one that a folder's pictures were drawn with."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from onediff_sd.pipeline.models import location, model_file

BLOCK, BLOCKS = 1 << 14, 256  # a longer file is sampled, so that gigabytes take no time


def of_files(paths: Iterable[Path]) -> str:
    """It depends on their contents alone, so a moved or copied file keeps it."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        digest.update(size.to_bytes(8, "little"))
        with path.open("rb") as file:
            for offset in range(0, size, max(BLOCK, size // BLOCKS)):
                file.seek(offset)
                digest.update(file.read(BLOCK))
    return digest.hexdigest()[:16]


def of_model(model: str) -> str:
    if (index := model_file(model, "model_index.json")) is None:
        return of_files([Path(model)])
    if not Path(location(model)).exists():
        return index.parent.name  # the hub's cache names a snapshot after its commit
    parts = (index.parent / name for name in sorted(json.loads(index.read_bytes())))
    return of_files([index, *(path for part in parts for path in sorted(part.glob("[!.]*")) if path.is_file())])


def of_lora(path: Path) -> str:
    """PEFT keeps a LoRA's strength in a file beside it."""
    return of_files(file for file in (path, path.with_name("adapter_config.json")) if file.is_file())
