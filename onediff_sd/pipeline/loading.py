"""Loads a pipeline and applies its calibration."""

import json
import os
from pathlib import Path
from typing import Any

import diffusers
import safetensors
import torch
from diffusers.loaders.single_file_utils import SingleFileComponentError

from onediff_sd.errors import CalibrationError, OneDiffError
from onediff_sd.pipeline.checkpoints import open_checkpoint
from onediff_sd.pipeline.models import OWN_CALIBRATION, check_model, find_calibration, location, model_file
from onediff_sd.pipeline.packing import read_manifest, unpack
from onediff_sd.quant.calibration.file import Calibration
from onediff_sd.quant.layers import check_bits, format_dtype, integer_layers, quantize_module, restore_floats
from onediff_sd.quant.selection import denoiser_of

DTYPES = ("float16", "bfloat16", "float32")
FP16_WEIGHTS = [
    f"{denoiser}/diffusion_pytorch_model.{ending}"
    for ending in ("fp16.safetensors", "safetensors.index.fp16.json", "fp16.bin")
    for denoiser in ("unet", "transformer")
]


def load_pipeline(
    model: str | os.PathLike[str],
    *,
    bits: int = 8,
    format: str | None = None,
    calibration: Calibration | str | os.PathLike[str] | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    **from_pretrained_kwargs: Any,
) -> Any:
    """A diffusers pipeline from a folder, a hub id, a .safetensors checkpoint, or "demo".

    `calibration` is by default the model's own, else the one that `onediff-sd quantize` wrote for it. `bits=16` gives
    float layers, and needs one only to scale back weights stored as integers. `format` is "int8" or "fp8": by
    default int8, or a packed model's own. The default is CUDA and float16, else the CPU and float32.
    """
    return _load(None, model, bits, format, calibration, device=device, dtype=dtype, **from_pretrained_kwargs)


class QuantPipeline:
    """OneDiff's name for loading an 8-bit model."""

    @staticmethod
    def from_quantized(pipeline_class: Any, model: str | os.PathLike[str], **from_pretrained_kwargs: Any) -> Any:
        """`load_pipeline`, for a pipeline class of the caller's choice."""
        return _load(pipeline_class, model, **from_pretrained_kwargs)


def _load(
    pipeline_class: Any, model: Any, bits: int = 8, format: str | None = None, calibration: Any = None, **options: Any
) -> Any:
    model = os.fspath(model)
    check_bits(bits)
    if format and bits == 16:
        raise OneDiffError(f"The format {format} is one of 8 bits, so it cannot go with 16 bits. Leave one out.")
    options = _placed(options)
    format_dtype(format or "int8", options["device"])
    check_model(model, **options)
    if manifest := read_manifest(model, **options):
        _check_packed(model, manifest, bits, format, calibration, options)
        options[manifest["denoiser"]] = unpack(model, manifest, bits, **options)
        return _on_device(pipeline_class, model, **options)
    if calibration is None and bits == 8:
        calibration = find_calibration(model, **options)
    if calibration is not None and not isinstance(calibration, Calibration):
        calibration = Calibration.load(calibration)
    pipe = _on_device(pipeline_class, model, **options)
    denoiser = denoiser_of(pipe)
    if bits == 8:
        quantize_module(denoiser, calibration, format or "int8")
    elif integer_layers(denoiser):
        restore_floats(denoiser, calibration or integer_scales(model, **options))
    return pipe


def load_as_stored(model: str, pipeline_class: Any = None, **options: Any) -> Any:
    """The pipeline on its device. Weights stored as integers are not yet scaled."""
    return _on_device(pipeline_class, model, **_placed(options))


def _on_device(pipeline_class: Any, model: str, device: torch.device, **options: Any) -> Any:
    pipe = _open(pipeline_class, model, **options)
    if options.get("device_map"):
        return pipe
    for part, module in pipe.components.items():
        weights = module.named_parameters() if isinstance(module, torch.nn.Module) and part not in options else ()
        if missing := [name for name, weight in weights if weight.is_meta]:
            raise OneDiffError(f"{model} is incomplete: it has no weights for {part}.{missing[0]}.")
    return pipe.to(device)


def integer_scales(model: str, **options: Any) -> Calibration:
    """The calibration that a model stored as integers must bring with it."""
    if (path := model_file(model, OWN_CALIBRATION, **options)) is None:
        raise CalibrationError(
            f"{model} stores weights as integers, but has no {OWN_CALIBRATION} to give their scales. "
            "Put the file that came with the model into its folder."
        )
    return Calibration.load(path)


def _check_packed(
    model: str, manifest: dict[str, Any], bits: int, format: str | None, calibration: Any, options: dict[str, Any]
) -> None:
    own, packed_as = model_file(model, OWN_CALIBRATION, **options), manifest["format"]
    if format not in (None, packed_as):
        raise OneDiffError(f"{model} is packed as {packed_as}. For {format}, start from the float model.")
    if isinstance(calibration, Calibration) or (calibration and Path(calibration).resolve() != (own and own.resolve())):
        raise CalibrationError(f"{model} is packed with its calibration. To use another, start from the float model.")
    if bits == 8:
        format_dtype(packed_as, options["device"])


def _placed(options: dict[str, Any]) -> dict[str, Any]:
    """`options`, with `device` and `dtype` settled."""
    rest = dict(options)
    device, older_name = _usable(rest.get("device")), rest.pop("torch_dtype", None)
    default = torch.float16 if device.type == "cuda" else torch.float32
    return rest | {"device": device, "dtype": _float_type(rest.get("dtype") or older_name or default)}


def _float_type(dtype: Any) -> torch.dtype:
    """diffusers would take float32 in place of anything that it does not know."""
    if dtype in DTYPES:
        return getattr(torch, dtype)
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise OneDiffError(f"{dtype!r} is not a float dtype. Choose from: {', '.join(DTYPES)}.")
    return dtype


def _usable(device: torch.device | str | None) -> torch.device:
    try:
        chosen = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    except RuntimeError:
        raise OneDiffError(f"{device!r} is not a device. Choose cpu, cuda or cuda:N.") from None
    present = getattr(torch.accelerator.current_accelerator(check_available=True), "type", None)
    count = torch.accelerator.device_count() if chosen.type == present else 0
    if chosen.type != "cpu" and (chosen.index or 0) >= count:
        raise OneDiffError(f"There is no {chosen}: PyTorch sees {count} such devices. Choose another.")
    return chosen


def _open(pipeline_class: Any, model: str, config: str | None = None, **options: Any) -> Any:
    try:
        if (index := model_file(model, "model_index.json", **options)) is None:
            return open_checkpoint(model, pipeline_class, config and location(config), options)
        if "safety_checker" not in json.loads(index.read_bytes()):  # SDXL has none to turn off
            unchecked = ("safety_checker", "requires_safety_checker")
            options = {name: value for name, value in options.items() if value or name not in unchecked}
        if "variant" not in options and any(model_file(model, name, **options) for name in FP16_WEIGHTS):
            options = options | {"variant": "fp16"}
        return (pipeline_class or diffusers.DiffusionPipeline).from_pretrained(location(model), **options)
    except (OSError, ValueError, safetensors.SafetensorError, SingleFileComponentError) as error:
        raise OneDiffError(f"Cannot load the model {model}: {error}") from error
