"""A packed model: a diffusers folder whose denoiser holds its 8-bit weights as they run."""

import json
from pathlib import Path
from typing import Any

import accelerate
import diffusers
from diffusers import DiffusionPipeline
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from onediff_sd.errors import OneDiffError
from onediff_sd.kernels.int8 import Int8Weight
from onediff_sd.pipeline.config_files import remove_local_paths
from onediff_sd.pipeline.models import OWN_CALIBRATION, model_file
from onediff_sd.quant.calibration.file import Calibration
from onediff_sd.quant.layers import FORMATS, quantized_copy
from onediff_sd.quant.selection import denoiser_name, denoiser_of, layers_of
from onediff_sd.quant.weights.rounding import laid_out
from onediff_sd.quant.weights.tensor import QuantizedWeight, install, ordinary_tensors
from onediff_sd.utils.files import check_writable
from onediff_sd.utils.partials import publish, remove_leftovers, staged_folder

MANIFEST = "packed.json"
VERSION = 1
PARTS = ("values", "scale", "gain")  # of an `Int8Weight`, each stored as a tensor
REPACK = "Pack the float model again."

Manifest = dict[str, Any]


def read_manifest(model: str, **options: Any) -> Manifest | None:
    """None for a model that is not packed."""
    path = model_file(model, MANIFEST, **options)
    if path is None:
        return None
    try:
        manifest = json.loads(path.read_bytes())
    except (OSError, ValueError):
        manifest = None
    match manifest:
        case {
            "version": version,
            "format": str(format),
            "denoiser": "unet" | "transformer",
            "run_time": [*_],
            "files": [*_],
        }:
            if version == VERSION and format in FORMATS:
                return manifest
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
    ours = [MANIFEST, *manifest["files"]] if manifest else []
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


@ordinary_tensors()
def unpack(model: str, manifest: Manifest, bits: int, **options: Any) -> nn.Module:
    """The denoiser, on the CPU. At 8 bits its float weights never exist."""
    part = manifest["denoiser"]
    dtype = options["dtype"]
    config = model_file(model, f"{part}/config.json", **options)
    weights = model_file(model, _weights(manifest), **options)
    if config is None or weights is None:
        raise OneDiffError(f"{model} lacks {part}/config.json or {_weights(manifest)}. {REPACK}")
    try:
        settings = json.loads(config.read_bytes())
        stored = load_file(weights)
        with accelerate.init_empty_weights(include_buffers=False):
            denoiser = getattr(diffusers, settings["_class_name"]).from_config(settings)
        layers = {name: layer for name, layer in layers_of(denoiser).items() if f"{name}.weight.values" in stored}
        rounded = {name: QuantizedWeight.holding(_pop_weight(stored, name, manifest), dtype) for name in layers}
        state = {name: x.to(dtype) if x.is_floating_point() else x for name, x in stored.items()}
        state |= {f"{name}.weight": weight if bits == 8 else weight.floats() for name, weight in rounded.items()}
        denoiser.load_state_dict(state, assign=True)
    except (AttributeError, KeyError, OSError, RuntimeError, SafetensorError, ValueError) as error:
        raise OneDiffError(f"Cannot load the packed {part} of {model}: {str(error)[:300]}") from error
    if bits == 8:
        for name, layer in layers.items():
            install(layer, rounded[name])
    return denoiser.eval()


def _pop_weight(stored: dict[str, Tensor], name: str, manifest: Manifest) -> Int8Weight:
    values, scale, gain = (stored.pop(f"{name}.weight.{part}") for part in PARTS)
    if values.dtype != FORMATS[manifest["format"]] or (*scale.shape, *gain.shape) != values.shape[:2]:
        raise OneDiffError(f"The packed weight of {name} is damaged. {REPACK}")
    # The gain of a layer that was packed as static holds its input scale too, which float16 may not fit.
    step = 1 if name in manifest["run_time"] else gain.float().min()
    return laid_out(Int8Weight(values, scale.float() * step, gain.float() / step, static=False))


def _write(pipe: DiffusionPipeline, calibration: Calibration, folder: Path, format: str) -> None:
    part = denoiser_name(pipe)
    denoiser = quantized_copy(denoiser_of(pipe), calibration, format)
    pipe.save_config(folder)
    for name, component in pipe.components.items():
        if name != part and component is not None:
            component.save_pretrained(folder / name)
    denoiser_of(pipe).save_config(folder / part)  # type: ignore[operator]
    remove_local_paths(folder)
    calibration.save(folder / OWN_CALIBRATION)

    tensors: dict[str, Tensor] = {}
    dynamic_layers = []
    for name, tensor in denoiser.state_dict(keep_vars=True).items():
        if isinstance(tensor, QuantizedWeight):
            tensors |= {f"{name}.{field}": getattr(tensor.int8, field) for field in PARTS}
            if not tensor.int8.static:
                dynamic_layers.append(name.removesuffix(".weight"))
        else:
            tensors[name] = tensor.detach()
    manifest = {"version": VERSION, "format": format, "denoiser": part, "run_time": dynamic_layers}
    save_file({name: x.cpu().contiguous() for name, x in tensors.items()}, folder / _weights(manifest))
    (folder / MANIFEST).write_text(json.dumps(manifest | {"files": _files(folder)}, indent=2))


def _weights(manifest: Manifest) -> str:
    """A variant of its own, so that plain `from_pretrained` fails instead of generating noise."""
    return f"{manifest['denoiser']}/diffusion_pytorch_model.{manifest['format']}.safetensors"


def _files(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)
