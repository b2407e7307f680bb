"""Tells whether a model, a calibration or a LoRA is still the one that a folder's images were generated with."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from onediff_sd.errors import OneDiffError
from onediff_sd.pipeline.models import location, model_file

BLOCK = 1 << 23  # bytes that a thread hashes at a time


def of_files(paths: Iterable[Path]) -> str:
    """It depends on their contents alone, so a moved or copied file keeps it."""
    try:
        blocks = [(path, offset) for path in paths for offset in range(0, path.stat().st_size, BLOCK)]
        with ThreadPoolExecutor() as threads:
            return hashlib.sha256(b"".join(threads.map(_digest, blocks))).hexdigest()[:16]
    except OSError as error:
        raise OneDiffError(f"Cannot read {error.filename}: {error.strerror}.") from error


def of_model(model: str) -> str:
    if (index := model_file(model, "model_index.json")) is None:
        return of_files([Path(model)])
    if not Path(location(model)).exists():
        return index.parent.name  # the hub's cache names a snapshot after its commit
    parts = (index.parent / name for name in sorted(json.loads(index.read_bytes())))
    return of_files([index, *(path for part in parts for path in sorted(part.glob("[!.]*")) if _may_be_loaded(path))])


def of_lora(path: Path) -> str:
    """PEFT keeps a LoRA's strength in a file beside it."""
    return of_files(file for file in (path, path.with_name("adapter_config.json")) if file.is_file())


def _digest(block: tuple[Path, int]) -> bytes:
    path, offset = block
    with path.open("rb") as file:
        file.seek(offset)
        return hashlib.sha256(file.read(BLOCK)).digest()


def _may_be_loaded(path: Path) -> bool:
    """A clone of a repository also holds its weights as pickles, and for ONNX, OpenVINO and Flax."""
    if path.suffix == ".bin":
        return "pytorch_model" in path.name and not path.with_suffix(".safetensors").exists()
    return path.suffix in (".json", ".safetensors", ".txt") and path.is_file()
