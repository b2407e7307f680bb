"""Writes a pipeline in Optimum's layout. No reader ever finds part of an export."""

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from transformers import CLIPTokenizer

from onediff_sd.errors import OneDiffError, log
from onediff_sd.export.converting import optimize, trace
from onediff_sd.export.parts import TEXT_ENCODERS, Part, parts_of
from onediff_sd.utils.files import check_writable

MODEL, WEIGHTS = "model.onnx", "model.onnx_data"
INLINE_BYTES = 1_900_000_000  # a protobuf holds 2 GiB, and the graph needs some of that
HELPERS = ("scheduler", "tokenizer", "tokenizer_2")


def check_free(folder: Path) -> None:
    """Refuses any but a new or an empty folder."""
    place = Path(os.path.realpath(folder))
    check_writable(place / MODEL)
    if place.is_dir() and any(place.iterdir()):
        raise OneDiffError(f"{folder} is not empty. Choose a new folder, or remove this one.")
    if place == Path.cwd() or place.is_mount():
        raise OneDiffError(f"{folder} is the working directory or a mount point. Choose a new folder inside it.")
    check_writable(place.with_name(".partial"))


def export(pipe: Any, folder: Path, text_outputs: Sequence[str] = ()) -> None:
    """Writes a pipeline that `load_pipeline` put on the CPU, in its dtype and with its 8-bit layers."""
    check_free(folder)
    parts, place = parts_of(pipe, text_outputs), Path(os.path.realpath(folder))
    try:
        nearest = next(filter(Path.exists, place.parents))
        with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=nearest) as scratch:
            new = Path(scratch, "new")
            _write_settings(pipe, parts, new)
            for name, part in parts.items():
                write_part(name, part, new / name)
            place.parent.mkdir(parents=True, exist_ok=True)
            new.rename(place)
    except OSError as error:
        raise OneDiffError(f"Cannot write {folder}: {error.strerror or error}.") from error


def write_part(name: str, part: Part, folder: Path) -> None:
    log.info("Exporting the %s...", name)
    model = trace(name, part)
    traced = len(model.graph)
    optimize(model, part)
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    folder.mkdir(exist_ok=True)
    ir.save(model, folder / MODEL, external_data=WEIGHTS if size > INLINE_BYTES else None)
    try:
        onnx.checker.check_model(folder / MODEL, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise OneDiffError(f"The exported {name} fails ONNX's checker: {str(error)[:1000]}") from error
    log.info("%s/%s: %d nodes traced, %d after optimizing, %.1f MB", name, MODEL, traced, len(model.graph), size / 1e6)


def _write_settings(pipe: Any, parts: dict[str, Part], folder: Path) -> None:
    _write_config(pipe, folder / "model_index.json")
    for name, part in parts.items():
        _write_config(part.module.config if name in TEXT_ENCODERS else part.module, folder / name / "config.json")
    for name in HELPERS:
        if (helper := getattr(pipe, name, None)) is not None:
            helper.save_pretrained(folder / name)
        if isinstance(helper, CLIPTokenizer):  # Optimum runs on transformers 4, which reads vocab.json and merges.txt
            helper.backend_tokenizer.model.save(str(folder / name))


def _write_config(owner: Any, path: Path) -> None:
    """Without the path that the model was loaded from, since an export is made to be passed on."""
    config = json.loads(owner.to_json_string())
    config.pop("_name_or_path", None)
    path.parent.mkdir()
    path.write_text(json.dumps(config, indent=2) + "\n")
