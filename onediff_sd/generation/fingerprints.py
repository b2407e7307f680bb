"""Tells whether a model, a LoRA or another file is the same as in an earlier run, or on another machine."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from onediff_sd.errors import OneDiffError
from onediff_sd.generation.engine import Engine
from onediff_sd.generation.fields import ImageSource
from onediff_sd.generation.model_options import FILE_OPTIONS
from onediff_sd.pipeline.models import location, model_file
from onediff_sd.quant.calibration.file import part_files

BLOCK = 1 << 23  # bytes that a thread hashes at a time


def of_engine(engine: Engine) -> dict[str, object]:
    """All that decides an image, apart from its request. Files are known by their contents."""
    files = {name: of_option(name, getattr(engine.options, name)) for name in FILE_OPTIONS}
    return engine.settings | files | {"device": engine.device.type}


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


def of_option(name: str, source: str | Path | tuple[str, ...] | None) -> object:
    """Of a model option that names files. What is not on this machine is on the hub, and is known by its name."""
    if source is None:
        return None
    if isinstance(source, tuple):
        return [of_option(name, item) for item in source]
    if name in ("model", "config"):
        return of_model(str(source))
    path = Path(source)
    if name == "calibration":
        return of_files([path, *part_files(path)])
    if path.is_dir():
        return of_files(file for file in sorted(path.glob("[!.]*")) if _may_be_loaded(file))
    return of_files([path]) if path.exists() else source


def of_request_file(source: ImageSource) -> str:
    """Of an image or a LoRA. PEFT keeps a LoRA's strength in a file beside it."""
    assert isinstance(source, Path)
    config = source.with_name("adapter_config.json")
    return of_files([source, config] if source.suffix == ".safetensors" and config.is_file() else [source])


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
