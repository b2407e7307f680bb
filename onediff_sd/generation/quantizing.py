"""From a float model to a checked calibration and its report, as `onediff-sd quantize` makes them."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from onediff_sd.errors import CalibrationError, OneDiffError
from onediff_sd.generation.calibration_images import (
    CHECK_PHOTOGRAPHS,
    PHOTOGRAPHS,
    takes_a_photograph,
    with_photographs,
)
from onediff_sd.generation.sampling import native_size
from onediff_sd.generation.schedulers import scheduler_for
from onediff_sd.pipeline.loading import integer_scales, load_as_stored
from onediff_sd.pipeline.packing import read_manifest
from onediff_sd.quant.calibration.file import Calibration, LayerCalibration
from onediff_sd.quant.calibration.prompts import CHECK_PROMPTS, listed, read_prompts
from onediff_sd.quant.calibration.quality_gate import MIN_PSNR, Verdict, gate
from onediff_sd.quant.calibration.report import write_report
from onediff_sd.quant.calibration.runs import accepts, calls_for, takes_prompts
from onediff_sd.quant.calibration.statistics import calibrate_calls
from onediff_sd.quant.layers import format_dtype, integer_layers, restore_floats
from onediff_sd.quant.selection import denoiser_of
from onediff_sd.utils.files import check_writable

UNPROMPTED_CHECKS = 4


def calibrate_and_check(
    pipe: Any,
    *,
    format: str = "int8",
    min_psnr: float = MIN_PSNR,
    report: str | os.PathLike[str] | None = None,
    check_prompts: Sequence[str] | None = None,
    seed: int = 0,
    **call_kwargs: Any,
) -> Verdict:
    """`calibrate`, then keep at 8 bits what stays within `min_psnr` of the float model, or raise `CalibrationError`.

    The verdict holds the calibration and its figures. The HTML `report` is written on failure too. The pipeline is left
    as it was.
    """
    denoiser_of(pipe)  # refuses what is no pipeline
    name = Path(pipe.name_or_path or type(pipe).__name__).name
    return _checked(pipe, name, {}, format, min_psnr, report, check_prompts, seed, call_kwargs)


def calibrate_model(
    model: str, loading: dict[str, Any], steps: int, request: dict[str, Any], **checking: Any
) -> tuple[Any, Verdict]:
    """Load a model as floats, and `calibrate_and_check` it. What is None in `request` is left to the default."""
    if read_manifest(model):
        raise OneDiffError(
            f"{model} is already packed, and rounding it again would lose quality. Give the float model."
        )
    pipe = load_as_stored(model, **loading)
    denoiser, arguments = denoiser_of(pipe), _arguments(pipe, request) | {"num_inference_steps": steps}
    scheduler_for(pipe.scheduler, None, steps)
    stored = {}
    if integers := integer_layers(denoiser):
        own = integer_scales(model)
        restore_floats(denoiser, own)
        stored = {name: own.layers[name] for name in integers}
    return pipe, _checked(pipe, model, stored, **checking, arguments=arguments)


def _checked(
    pipe: Any, name: str, stored: dict[str, LayerCalibration], format: str, min_psnr: float, report: Any,
    check_prompts: Sequence[str] | None, seed: int, arguments: dict[str, Any],
) -> Verdict:  # fmt: skip
    """Layers `stored` as integers keep their lines and weight scales, since the model cannot be read without them."""
    format_dtype(format, pipe.device)
    if report:
        check_writable(Path(report))
    calls = calls_for(pipe, {"generator": torch.Generator().manual_seed(seed)} | arguments)
    checks = with_photographs(pipe, _checks(pipe, arguments, check_prompts), CHECK_PHOTOGRAPHS)
    measured = calibrate_calls(pipe, with_photographs(pipe, calls, PHOTOGRAPHS)).layers
    rescaled = {n: replace(measured[n], weight_scales=stored[n].weight_scales) for n in stored if n in measured}
    calibration = Calibration(stored | measured | rescaled)
    verdict = gate(pipe, calibration, checks, (seed + 1) % 2**64, format, min_psnr, fixed=stored)
    if report:
        write_report(verdict, name, Path(report))
    if not verdict.passed:
        see = f"The images are in {report}. " if report else ""
        raise CalibrationError(
            f"{name} came no closer to its float images than {verdict.psnr:.1f} dB, with {len(verdict.returned)} of "
            f"{len(calibration.layers)} layers returned to 16 bits; --min_psnr asks for {min_psnr:g}.\n"
            f"{see}Lower --min_psnr, or calibrate on more prompts."
        )
    return verdict


def _checks(pipe: Any, arguments: dict[str, Any], prompts: Sequence[str] | None) -> list[dict[str, Any]]:
    """The calls that judge a calibration: its own, with other prompts where there are any."""
    arguments = {name: value for name, value in arguments.items() if name != "latents"}  # they would pin the noise
    if takes_prompts(pipe, arguments):
        return calls_for(pipe, arguments, read_prompts(CHECK_PROMPTS) if prompts is None else listed(prompts))
    if prompts:
        raise OneDiffError(f"This {type(pipe).__name__} is given no prompts, so it cannot be checked with any.")
    if accepts(pipe, "batch_size"):
        return calls_for(pipe, arguments | {"batch_size": UNPROMPTED_CHECKS})
    return calls_for(pipe, arguments)


def _arguments(pipe: Any, call_kwargs: dict[str, Any]) -> dict[str, Any]:
    kind, accepted = type(pipe).__name__, inspect.signature(pipe.__call__).parameters
    given = {name: value for name, value in call_kwargs.items() if value is not None}
    required = [name for name, p in accepted.items() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    supplied = (*given, "prompt", *(("image", "mask_image") if takes_a_photograph(pipe) else ()))
    if needs := [name for name in (*required, "image") if name in accepted and name not in supplied]:
        raise OneDiffError(f"A {kind} needs `{needs[0]}`. Calibrate it in Python: `calibrate(pipe, {needs[0]}=...)`.")
    if unknown := [name for name in given if name not in accepted]:
        raise OneDiffError(f"A {kind} takes no {unknown[0]}. Leave that flag out.")
    if ("height" in given) != ("width" in given) and hasattr(pipe, "unet"):
        return native_size(pipe) | given  # given one side alone, diffusers would replace both
    return given
