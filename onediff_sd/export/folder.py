"""Writes a pipeline in Optimum's layout. No reader ever finds part of an export."""

import os
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
from diffusers import DiffusionPipeline

from onediff_sd.errors import OneDiffError, log
from onediff_sd.export.converting import optimize, trace
from onediff_sd.export.parts import Part, parts_of
from onediff_sd.export.settings import write_settings
from onediff_sd.utils.files import check_writable
from onediff_sd.utils.partials import publish, staged_folder

MODEL = "model.onnx"
WEIGHTS = "model.onnx_data"
INLINE_BYTES = 1_900_000_000  # a protobuf holds 2 GiB, and the graph needs some of that


def check_free(folder: Path) -> None:
    """Refuses any but a new or an empty folder."""
    place = Path(os.path.realpath(folder))
    check_writable(place / MODEL)
    if place.is_dir() and any(place.iterdir()):
        raise OneDiffError(f"{folder} is not empty. Choose a new folder, or remove this one.")
    if place == Path.cwd() or place.is_mount():
        raise OneDiffError(f"{folder} is the working directory or a mount point. Choose a new folder inside it.")
    check_writable(place.with_name(".partial"))


def export(pipe: DiffusionPipeline, folder: Path, text_outputs: Sequence[str] = ()) -> None:
    """Writes a pipeline that `load_pipeline` put on the CPU, in its dtype and with its 8-bit layers."""
    check_free(folder)
    parts = parts_of(pipe, text_outputs)
    place = Path(os.path.realpath(folder))
    try:
        # No parent folder is made until the export has succeeded.
        nearest = next(filter(Path.exists, place.parents))
        with staged_folder(nearest) as staged:
            write_settings(pipe, parts, staged)
            for name, part in parts.items():
                write_part(name, part, staged / name)
            publish(staged, place)
    except OSError as error:
        raise OneDiffError(f"Cannot write {folder}: {error.strerror or error}.") from error


def write_part(name: str, part: Part, folder: Path) -> None:
    log.info("Exporting the %s...", name)
    model = trace(name, part)
    traced = len(model.graph)
    optimize(model, part)
    weights = [value.const_value for value in model.graph.initializers.values()]
    size = sum(weight.nbytes for weight in weights if weight is not None)
    folder.mkdir(exist_ok=True)
    ir.save(model, folder / MODEL, external_data=WEIGHTS if size > INLINE_BYTES else None)
    try:
        onnx.checker.check_model(folder / MODEL, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise OneDiffError(f"The exported {name} fails ONNX's checker: {str(error)[:1000]}") from error
    log.info("%s/%s: %d nodes traced, %d after optimizing, %.1f MB", name, MODEL, traced, len(model.graph), size / 1e6)
