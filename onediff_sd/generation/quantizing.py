"""From a float model to a checked calibration and its report, as `onediff-sd quantize` makes them."""

import copy
import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline

from onediff_sd.errors import CalibrationError, OneDiffError
from onediff_sd.generation.calibration_images import (
    CHECK_PHOTOGRAPHS,
    PHOTOGRAPHS,
    takes_a_photograph,
    with_photographs,
)
from onediff_sd.generation.loras import check_lora, set_loras
from onediff_sd.generation.sampling import native_size
from onediff_sd.generation.schedulers import scheduler_for
from onediff_sd.generation.transformer_prompts import is_qwen
from onediff_sd.pipeline.loading import integer_scales, load_as_stored
from onediff_sd.pipeline.packing import read_manifest
from onediff_sd.quant.calibration.file import Calibration, LayerCalibration
from onediff_sd.quant.calibration.prompts import CHECK_PROMPTS, listed, read_prompts
from onediff_sd.quant.calibration.quality_gate import MIN_PSNR, Verdict, gate
from onediff_sd.quant.calibration.report import write_report
from onediff_sd.quant.calibration.runs import STEPS, accepts, calls_for, takes_prompts
from onediff_sd.quant.calibration.statistics import calibrate_calls
from onediff_sd.quant.layers import format_dtype, integer_layers, restore_floats
from onediff_sd.quant.selection import denoiser_of, layers_of
from onediff_sd.utils.files import check_writable

UNPROMPTED_CHECKS = 4


@dataclass(frozen=True)
class Usage:
    """How the model will be used, and so how it is calibrated. None stands for the default."""

    prompts: Sequence[str] | None = None
    width: int | None = None
    height: int | None = None
    steps: int = STEPS
    guidance_scale: float | None = None
    scheduler: str | None = None
    timestep_spacing: str | None = None
    loras: Sequence[tuple[Path, float]] = ()


@dataclass(frozen=True)
class Check:
    """How a calibration is judged."""

    format: str
    min_psnr: float
    report: Path | None
    prompts: Sequence[str] | None
    seed: int


def calibrate_and_check(
    pipe: DiffusionPipeline,
    *,
    format: str = "int8",
    min_psnr: float = MIN_PSNR,
    report: str | os.PathLike[str] | None = None,
    check_prompts: Sequence[str] | None = None,
    seed: int = 0,
    **call_kwargs: Any,
) -> Verdict:
    """`calibrate`, then keep at 8 bits what stays within `min_psnr` of the float model, or raise `CalibrationError`.

    The verdict holds the calibration and its figures. The HTML `report` is written on failure too.
    The pipeline is left as it was.
    """
    denoiser_of(pipe)  # refuses what is no pipeline
    name = Path(pipe.name_or_path or type(pipe).__name__).name
    check = Check(format, min_psnr, Path(report) if report else None, check_prompts, seed)
    return _calibrate_and_check(pipe, name, call_kwargs, check, stored={})


def calibrate_model(
    model: str, loading: Mapping[str, Any], usage: Usage, check: Check
) -> tuple[DiffusionPipeline, Verdict]:
    """Load a model as floats, and calibrate and check it as it will be used.

    The pipeline that is returned, and the weight scales, are those of the bare model.
    """
    if read_manifest(model):
        raise OneDiffError(
            f"{model} is already packed, and rounding it again would lose quality. Give the float model."
        )
    for path, _ in usage.loras:
        check_lora(path)
    pipe = load_as_stored(model, **loading)
    stored = _restore_floats(pipe, model)
    arguments = _call_arguments(pipe, usage)
    as_used = copy.copy(pipe)
    as_used.scheduler = scheduler_for(pipe.scheduler, usage.scheduler, usage.steps, usage.timestep_spacing)
    if not usage.loras:
        return pipe, _calibrate_and_check(as_used, model, arguments, check, stored)

    set_loras(pipe, usage.loras)
    verdict = _calibrate_and_check(as_used, model, arguments, check, stored)
    set_loras(pipe, [])
    return pipe, replace(verdict, calibration=_with_own_weight_scales(pipe, verdict.calibration, stored))


def _restore_floats(pipe: DiffusionPipeline, model: str) -> dict[str, LayerCalibration]:
    """Scale the layers that are stored as integers, and return their lines of the model's own calibration."""
    denoiser = denoiser_of(pipe)
    integers = integer_layers(denoiser)
    if not integers:
        return {}
    own = integer_scales(model)
    restore_floats(denoiser, own)
    return {name: own.layers[name] for name in integers}


def _with_own_weight_scales(
    pipe: DiffusionPipeline, calibration: Calibration, stored: Mapping[str, LayerCalibration]
) -> Calibration:
    layers = layers_of(denoiser_of(pipe))
    entries = dict(calibration.layers)
    for name in entries.keys() - stored.keys():
        largest = layers[name].weight.detach().flatten(1).abs().amax(1).float().cpu()
        entries[name] = replace(entries[name], weight_scales=(largest / 127).numpy())
    return Calibration(entries)


def _calibrate_and_check(
    pipe: DiffusionPipeline, name: str, arguments: dict[str, Any], check: Check, stored: dict[str, LayerCalibration]
) -> Verdict:
    """Layers `stored` as integers keep their lines and weight scales: the model cannot be read without them."""
    format_dtype(check.format, pipe.device)  # refuses one that the device cannot run
    if check.report:
        check_writable(check.report)
    calls = calls_for(pipe, {"generator": torch.Generator().manual_seed(check.seed)} | arguments)
    check_calls = with_photographs(pipe, _check_calls(pipe, arguments, check.prompts), CHECK_PHOTOGRAPHS)

    entries = stored | calibrate_calls(pipe, with_photographs(pipe, calls, PHOTOGRAPHS)).layers
    for layer, entry in stored.items():
        entries[layer] = replace(entries[layer], weight_scales=entry.weight_scales)
    calibration = Calibration(entries)

    unseen_seed = (check.seed + 1) % 2**64
    verdict = gate(pipe, calibration, check_calls, unseen_seed, check.format, check.min_psnr, fixed=stored)
    if check.report:
        write_report(verdict, name, check.report)
    if not verdict.passed:
        see = f"The images are in {check.report}. " if check.report else ""
        raise CalibrationError(
            f"{name} came no closer to its float images than {verdict.psnr:.1f} dB, "
            f"with {len(verdict.returned)} of {len(calibration.layers)} layers returned to 16 bits; "
            f"--min_psnr asks for {check.min_psnr:g}.\n"
            f"{see}Lower --min_psnr, or calibrate on more prompts."
        )
    return verdict


def _check_calls(
    pipe: DiffusionPipeline, arguments: dict[str, Any], prompts: Sequence[str] | None
) -> list[dict[str, Any]]:
    """The calls that judge a calibration: its own, with other prompts where there are any."""
    arguments = {name: value for name, value in arguments.items() if name != "latents"}  # they would pin the noise
    if takes_prompts(pipe, arguments):
        return calls_for(pipe, arguments, read_prompts(CHECK_PROMPTS) if prompts is None else listed(prompts))
    if prompts:
        raise OneDiffError(f"This {type(pipe).__name__} is given no prompts, so it cannot be checked with any.")
    if accepts(pipe, "batch_size"):
        return calls_for(pipe, arguments | {"batch_size": UNPROMPTED_CHECKS})
    return calls_for(pipe, arguments)


def _call_arguments(pipe: DiffusionPipeline, usage: Usage) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "prompt": usage.prompts,
        "width": usage.width,
        "height": usage.height,
        "num_inference_steps": usage.steps,
        "guidance_scale": usage.guidance_scale,
    }
    given = {name: value for name, value in arguments.items() if value is not None}
    _check_accepted(pipe, given)
    if "guidance_scale" in given and is_qwen(pipe):  # it has another name for it, and needs a negative prompt
        given |= {"true_cfg_scale": given.pop("guidance_scale"), "negative_prompt": " "}
    if ("height" in given) != ("width" in given) and hasattr(pipe, "unet"):
        return native_size(pipe) | given  # given one side alone, diffusers would replace both
    return given


def _check_accepted(pipe: DiffusionPipeline, given: Mapping[str, object]) -> None:
    kind = type(pipe).__name__
    parameters = inspect.signature(pipe.__call__).parameters
    supplied = {*given, "prompt"}
    if takes_a_photograph(pipe):
        supplied |= {"image", "mask_image"}
    for name, parameter in parameters.items():
        is_required = parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        if (is_required or name == "image") and name not in supplied:
            raise OneDiffError(f"A {kind} needs `{name}`. Calibrate it in Python: `calibrate(pipe, {name}=...)`.")
    for name in given:
        if name not in parameters:
            raise OneDiffError(f"A {kind} takes no {name}. Leave that flag out.")
