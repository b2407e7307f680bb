"""A packed model: a diffusers folder whose denoiser, and any other 8-bit part, holds its weights as they run."""

import copy
import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline, ModelMixin
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from onediff_sd.errors import OneDiffError
from onediff_sd.pipeline.config_files import remove_local_paths
from onediff_sd.pipeline.models import OWN_CALIBRATION, file_names, model_file
from onediff_sd.pipeline.packed_parts import REPACK, format_held, in_source_type, packed_format, read_part, write_part
from onediff_sd.quant.calibration.file import Calibration
from onediff_sd.quant.layers import FORMATS, format_for, quantized_copy
from onediff_sd.quant.parts import DECODER, SECOND_DENOISER, controlnets_of, float_parts, format_of, part_calibration
from onediff_sd.quant.selection import denoiser_name, denoiser_of
from onediff_sd.utils.files import check_writable
from onediff_sd.utils.partials import publish, remove_leftovers, staged_folder

MANIFEST = "packed.json"
VERSION = 2
OTHER_COMPONENTS = (SECOND_DENOISER, "controlnet", "vae")


@dataclass(frozen=True)
class Manifest:
    format: str  # of the denoiser
    denoiser: str
    files: list[str]
    dynamic_layers: list[str] | None  # in version 1, whose other layers were static; None stands for all


def read_manifest(model: str, **options: object) -> Manifest | None:
    """None for a model that is not packed."""
    path = model_file(model, MANIFEST, **options)
    if path is None:
        return None
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError):
        stored = None
    match stored:
        case {"format": str(format), "denoiser": "unet" | "transformer" as denoiser, "files": [*files]}:
            if format in FORMATS and stored.get("version") == VERSION:
                return Manifest(format, denoiser, files, None)
            if format in FORMATS and stored.get("version") == 1 and isinstance(stored.get("run_time"), list):
                return Manifest(format, denoiser, files, stored["run_time"])
    raise OneDiffError(f"{path} is damaged or from another release. {REPACK}")


def check_packable(folder: Path) -> None:
    """Only an empty folder or an earlier packed model, with nothing added to it, is ever replaced."""
    place = folder.resolve()
    remove_leftovers(place.parent)
    check_writable(place / MANIFEST)
    check_writable(place.with_name(".partial"))
    if Path.cwd().is_relative_to(place):
        raise OneDiffError(f"Cannot replace {folder}, because the working directory is in it. Choose a new folder.")
    if not place.exists():
        return
    manifest = read_manifest(str(place))
    ours = [MANIFEST, *manifest.files] if manifest else []
    others = [name for name in _files(place) if name not in ours]
    if others:
        raise OneDiffError(f"{folder} holds {others[0]}, which is no part of a packed model. Choose a new folder.")


def pack(pipe: DiffusionPipeline, calibration: Calibration, folder: Path, format: str = "int8") -> None:
    """Write a float pipeline as an 8-bit model. No reader ever finds part of one in `folder`."""
    check_packable(folder)
    folder = folder.resolve()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with staged_folder(folder.parent) as staged:
            _write(pipe, calibration, staged, format)
            check_packable(folder)  # writing takes a while, and something may have been added
            publish(staged, folder, replace=True)
    except (OSError, SafetensorError) as error:
        raise OneDiffError(f"Cannot write {folder}: {error}") from error


def unpack(
    model: str, manifest: Manifest, components: Collection[str], dtype: torch.dtype, **options: Any
) -> dict[str, ModelMixin]:
    """Those of these components that are packed. `options` are `read_part`'s."""
    names = file_names(model, **options)
    modules = {}
    for name in components:
        if name == manifest.denoiser:
            dynamic = manifest.dynamic_layers
            modules[name] = read_part(model, name, manifest.format, dtype, dynamic_layers=dynamic, **options)
        elif name in OTHER_COMPONENTS and (format := packed_format(names, name)):
            modules[name] = read_part(model, name, format, dtype, **options)
    return modules


def _write(pipe: DiffusionPipeline, calibration: Calibration, folder: Path, format: str) -> None:
    format = format_for(denoiser_of(pipe), calibration, format)
    pipe.save_config(folder)
    components = pipe.components | controlnets_of(pipe) | _rounded_copies(pipe, calibration, format)
    for name, component in components.items():
        if isinstance(component, nn.Module) and (held := format_held(component)):
            write_part(component, folder / name, held)
        elif component is not None:
            component.save_pretrained(folder / name)
            for path in (folder / name).glob("*.safetensors"):
                _restore_source_type(path)
    remove_local_paths(folder)
    calibration.save(folder / OWN_CALIBRATION)
    manifest = {"version": VERSION, "format": format, "denoiser": denoiser_name(pipe), "files": _files(folder)}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2))


def _rounded_copies(pipe: DiffusionPipeline, calibration: Calibration, format: str) -> dict[str, nn.Module]:
    """Of the components that have a calibration, by their folders."""
    copies = {denoiser_name(pipe): quantized_copy(denoiser_of(pipe), calibration, format)}
    for name, module in float_parts(pipe).items():
        if own := part_calibration(calibration, name, module):
            copies[name] = quantized_copy(module, own, format_of(name, format))
    if DECODER in copies:
        copies["vae"] = copy.deepcopy(pipe.vae, memo={id(pipe.vae.decoder): copies.pop(DECODER)})
    return copies


def _restore_source_type(path: Path) -> None:
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    saved = load_file(path)
    tensors = in_source_type(saved)
    if any(tensors[name].dtype != tensor.dtype for name, tensor in saved.items()):
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}  # some are still views of the file
        del saved
        save_file(tensors, path, metadata)


def _files(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)
