"""Loads a pipeline and applies its calibration."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import DiffusionPipeline
from torch import nn

from onediff_sd.errors import CalibrationError, OneDiffError, notice_once
from onediff_sd.pipeline import hub
from onediff_sd.pipeline.calibration_files import CalibrationSearch
from onediff_sd.pipeline.checkpoints.assembly import open_checkpoint
from onediff_sd.pipeline.components import check_complete, dtype_option, explaining_failures, load_vae
from onediff_sd.pipeline.models import (
    CLIP_WEIGHTS,
    INDEX,
    OWN_CALIBRATION,
    check_model,
    file_names,
    location,
    model_file,
    read_config,
)
from onediff_sd.pipeline.packed_parts import read_clip, to_floats
from onediff_sd.pipeline.packing import Manifest, read_manifest, unpack
from onediff_sd.pipeline.placement import default_dtype, float_dtype, usable_device
from onediff_sd.pipeline.tensor_files import is_read_ahead
from onediff_sd.pipeline.variants import choose_variant
from onediff_sd.quant.calibration.file import Calibration
from onediff_sd.quant.calibration.fingerprint import changed_layer
from onediff_sd.quant.layers import check_bits, format_dtype, integer_layers, restore_floats
from onediff_sd.quant.parts import checked_ignores, quantize
from onediff_sd.quant.selection import denoiser_of
from onediff_sd.utils.types import JsonObject, Kwargs

Source = str | os.PathLike[str]
PipelineClass = type[DiffusionPipeline] | None


def load_pipeline(
    model: Source,
    *,
    bits: int = 8,
    format: str | None = None,
    calibration: Calibration | Source | None = None,
    vae: nn.Module | Source | None = None,
    ignores: Collection[str] = (),
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    **from_pretrained_kwargs: object,
) -> DiffusionPipeline:
    """A diffusers pipeline from a folder, a hub id, a .safetensors checkpoint, or "demo".

    `calibration` is by default the model's own, else the one that `onediff-sd quantize` wrote for its weights.
    `bits=16` gives float layers, and needs one only to scale back weights stored as integers. `format` is "int8" or
    "fp8": by default int8, or a packed model's own. `ignores` keeps "vae", "controlnet" or "transformer_2" at 16 bits.

    `vae` replaces the model's own: a folder, a hub id, a .safetensors file, or a module, which is left as it is.
    The default is CUDA, in float16 for a UNet and bfloat16 for a transformer, else the CPU and float32.
    """
    options = from_pretrained_kwargs | {"vae": vae, "device": device, "dtype": dtype}
    return load_calibrated(None, model, bits, format, calibration, ignores, **options)[0]


class QuantPipeline:
    """OneDiff's name for loading an 8-bit model."""

    @staticmethod
    def from_quantized(
        pipeline_class: PipelineClass, model: Source, **from_pretrained_kwargs: Any
    ) -> DiffusionPipeline:
        """`load_pipeline`, for a pipeline class of the caller's choice."""
        return load_calibrated(pipeline_class, model, **from_pretrained_kwargs)[0]


def load_as_stored(model: str, pipeline_class: PipelineClass = None, **options: object) -> DiffusionPipeline:
    """The pipeline on its device. Weights stored as integers are not yet scaled."""
    return _open(pipeline_class, model, **_with_placement(model, options))


def integer_scales(model: str, **options: object) -> Calibration:
    """The calibration that a model stored as integers must bring with it."""
    path = model_file(model, OWN_CALIBRATION, **options)
    if path is None:
        raise CalibrationError(
            f"{model} stores weights as integers, but has no {OWN_CALIBRATION} to give their scales. "
            "Put the file that came with the model into its folder."
        )
    return Calibration.load(path)


def load_calibrated(
    pipeline_class: PipelineClass,
    model: Source,
    bits: int = 8,
    format: str | None = None,
    calibration: Calibration | Source | None = None,
    ignores: Collection[str] = (),
    **options: Any,
) -> tuple[DiffusionPipeline, Calibration | None]:
    """`load_pipeline`, and the calibration that it applied. Of a packed model's, only the path is known."""
    model = os.fspath(model)
    check_bits(bits)
    if format and bits == 16:
        raise OneDiffError(f"The format {format} is one of 8 bits, so it cannot go with 16 bits. Leave one out.")
    ignored = checked_ignores(ignores)
    options = _with_placement(model, options)
    format_dtype(format or "int8", options["device"])
    check_model(model, **options)

    pipe, applied = _open_any(pipeline_class, model, bits, format, calibration, ignored, options)
    if isinstance(options.get("vae"), str | os.PathLike) and (bits == 16 or "vae" in ignored):
        to_floats(pipe.vae)  # it may come from a packed model
    return pipe, applied


def _open_any(
    pipeline_class: PipelineClass,
    model: str,
    bits: int,
    format: str | None,
    calibration: Calibration | Source | None,
    ignored: set[str],
    options: Kwargs,
) -> tuple[DiffusionPipeline, Calibration | None]:
    if manifest := read_manifest(model, **options):
        _check_packed(model, manifest.format, format, calibration, options)
        pipe = _open_packed(pipeline_class, model, manifest, bits, ignored, options)
        return pipe, Calibration({}, model_file(model, OWN_CALIBRATION, **options)) if bits == 8 else None

    named = Calibration.load(calibration) if isinstance(calibration, str | os.PathLike) else calibration
    if bits == 8:
        if isinstance(options.get("vae"), nn.Module):  # it is the caller's, and may serve other pipelines
            ignored = ignored | {"vae"}
        return _open_and_quantize(pipeline_class, model, named, format or "int8", ignored, options)
    pipe = _open(pipeline_class, model, **options)
    denoiser = denoiser_of(pipe)
    if integer_layers(denoiser):
        restore_floats(denoiser, named or integer_scales(model, **options))
    return pipe, None


def _open_and_quantize(
    pipeline_class: PipelineClass,
    model: str,
    calibration: Calibration | None,
    format: str,
    ignored: Collection[str],
    options: Kwargs,
) -> tuple[DiffusionPipeline, Calibration]:
    if calibration is None:
        search = CalibrationSearch(model, **options)
        pipe = _open(pipeline_class, model, **options)
        calibration = search.find(denoiser_of(pipe))
    else:
        pipe = _open(pipeline_class, model, **options)
        if changed_layer(calibration, denoiser_of(pipe)):
            notice_once(
                f"{calibration.path or 'The calibration'} was made for other weights than those of {model}. "
                "That suits a fine-tune of them, but no images of this model have been checked with it."
            )
    return quantize(pipe, calibration, format, ignores=ignored), calibration


def _open_packed(
    pipeline_class: PipelineClass,
    model: str,
    manifest: Manifest,
    bits: int,
    ignored: Collection[str],
    options: Kwargs,
) -> DiffusionPipeline:
    if bits == 8:
        format_dtype(manifest.format, options["device"])
    index = read_config(model, INDEX, **options)
    components = [name for name in index if options.get(name) is None]
    is_direct = bits == 8 and not options.get("device_map")  # floats are made on the CPU, which has more room
    placement = {"device": options["device"]} if is_direct else {}
    packed = unpack(model, manifest, components, options["dtype"], **placement, **hub.own_options(options))
    for name, module in packed.items():
        if bits == 16 or name in ignored:
            to_floats(module)
    encoders = _encoders_read_ahead(model, index, options["dtype"], options["device"])
    # `DiffusionPipeline` itself would read an optional part, such as Wan's transformers, even though it is given.
    own_class = getattr(diffusers, str(index.get("_class_name")), None)
    return _open(pipeline_class or own_class, model, **options | packed | encoders)


def _encoders_read_ahead(model: str, index: JsonObject, dtype: torch.dtype, device: torch.device) -> Kwargs:
    """Any other is left to `from_pretrained`, which heeds all of the caller's options."""
    encoders = {}
    for part, entry in index.items():
        path = Path(model, part, CLIP_WEIGHTS)
        if is_read_ahead(path, device):
            _library, class_name = entry
            if encoder := read_clip(path, class_name, dtype, device):
                encoders[part] = encoder
    return encoders


def _check_packed(
    model: str, packed_as: str, format: str | None, calibration: Calibration | Source | None, options: Kwargs
) -> None:
    if format not in (None, packed_as):
        raise OneDiffError(f"{model} is packed as {packed_as}. For {format}, start from the float model.")
    if calibration is None:
        return
    own = model_file(model, OWN_CALIBRATION, **options)
    if isinstance(calibration, Calibration) or own is None or Path(calibration).resolve() != own.resolve():
        raise CalibrationError(f"{model} is packed with its calibration. To use another, start from the float model.")


def _with_placement(model: str, options: Kwargs) -> Kwargs:
    """`options`, with `device` and `dtype` settled."""
    rest = dict(options)
    device = usable_device(rest.pop("device", None))
    older_name = rest.pop("torch_dtype", None)
    dtype = rest.pop("dtype", None) or older_name or default_dtype(model, device, **rest)
    return rest | {"device": device, "dtype": float_dtype(dtype)}


def _open(
    pipeline_class: PipelineClass,
    model: str,
    *,
    device: torch.device,
    dtype: torch.dtype,
    config: Source | None = None,
    vae: nn.Module | Source | None = None,
    **options: object,
) -> DiffusionPipeline:
    if isinstance(vae, nn.Module):
        options["vae"] = vae
        vae = None
    vae = os.fspath(vae) if vae else None
    with explaining_failures("model", model):
        if Path(location(model)).is_file():
            config = os.fspath(config) if config else None
            pipe = open_checkpoint(Path(model), pipeline_class, config=config, vae=vae, dtype=dtype, options=options)
        else:
            pipe = _open_folder(pipeline_class or DiffusionPipeline, model, vae, dtype, options)
    if options.get("device_map") and getattr(pipe, "hf_device_map", None):
        return pipe
    for part, module in pipe.components.items():
        if isinstance(module, nn.Module) and part not in options:
            check_complete(model, part, module)
    return pipe.to(device)


def _open_folder(
    pipeline_class: type[DiffusionPipeline], model: str, vae: str | None, dtype: torch.dtype, options: Kwargs
) -> DiffusionPipeline:
    """A part that is given is neither downloaded nor read."""
    options = dict(options)
    index = read_config(model, INDEX, **options)
    if "safety_checker" not in index:  # SDXL has none to turn off
        unchecked = ("safety_checker", "requires_safety_checker")
        options = {name: value for name, value in options.items() if value or name not in unchecked}
    if vae:
        options["vae"] = load_vae(vae, read_config(model, "vae/config.json", **options), dtype, **options)
    if "variant" not in options:
        options["variant"] = choose_variant(file_names(model, **options), index.keys() - options.keys(), dtype)
    return pipeline_class.from_pretrained(location(model), **dtype_option(dtype), **options)
