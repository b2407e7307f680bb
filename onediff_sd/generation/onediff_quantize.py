"""OneDiff's `quantize_pipe`, on our calibration and quality gate."""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from diffusers import DiffusionPipeline

from onediff_sd.compiler.module import CompiledModule, uncompiled
from onediff_sd.errors import CalibrationError, OneDiffError
from onediff_sd.generation.quantizing import calibrate_and_check
from onediff_sd.quant.calibration.file import Calibration
from onediff_sd.quant.calibration.runs import twin_of
from onediff_sd.quant.parts import IGNORABLE, quantize
from onediff_sd.quant.selection import denoiser_name, denoiser_of

QUANT_TYPES = {
    "int8_dynamic": "int8",
    "fp8_e4m3_e4m3_dynamic": "fp8",
    "fp8_e4m3_e4m3_dynamic_per_tensor": "fp8",
}


def quantize_pipe(
    pipe: DiffusionPipeline,
    quant_submodules_config_path: str | os.PathLike[str] | None = None,
    top_percentage: float = 90,
    *,
    ignores: Collection[str] = (),
    quant_type: str = "int8_dynamic",
    **kwargs: Any,
) -> DiffusionPipeline:
    """`calibrate_and_check` with `kwargs`, then `quantize`: the pipeline is 8-bit, in place.

    Given OneDiff's JSON of each layer's SSIM, only the best `top_percentage` of them may be quantized.
    """
    if quant_type not in QUANT_TYPES:
        raise OneDiffError(f"The quant_type {quant_type!r} is not supported. Choose {', '.join(QUANT_TYPES)}.")
    if denoiser_name(pipe) in ignores:
        return pipe
    path = quant_submodules_config_path
    allowed = _best_layers(Path(path), top_percentage) if path else None
    parts = [name for name in IGNORABLE if name in ignores]
    verdict = calibrate_and_check(_uncompiled(pipe), format=QUANT_TYPES[quant_type], ignores=parts, **kwargs)
    calibration = verdict.calibration
    if allowed is not None:
        entries = {name: entry for name, entry in calibration.layers.items() if name in allowed}
        if not entries:
            raise CalibrationError(f"The best {top_percentage:g}% in {path} name no layer that can run at 8 bits.")
        calibration = Calibration(entries, parts=calibration.parts)
    return quantize(pipe, calibration, QUANT_TYPES[quant_type])


def _uncompiled(pipe: DiffusionPipeline) -> DiffusionPipeline:
    """OneDiff's scripts compile first, and a compiled denoiser would give notice of the calibration's hooks."""
    denoiser = denoiser_of(pipe)
    return twin_of(pipe, uncompiled(denoiser)) if isinstance(denoiser, CompiledModule) else pipe


def _best_layers(path: Path, percentage: float) -> set[str]:
    if not 0 < percentage <= 100:
        raise OneDiffError(f"top_percentage must be above 0 and at most 100, not {percentage}.")
    try:
        ssims = {name: float(figures["ssim"]) for name, figures in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise CalibrationError(f'Cannot read {path} as {{"layer": {{"ssim": number}}, ...}}: {error}') from error
    ranked = sorted(ssims, key=ssims.__getitem__, reverse=True)
    return set(ranked[: int(len(ranked) * percentage / 100)])
