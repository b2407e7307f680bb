"""From a float model to a checked calibration and its report, as `onediff-sd quantize` makes them."""

import copy
import functools
import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import diffusers
import torch
from diffusers import DiffusionPipeline
from torch import nn

from onediff_sd.errors import CalibrationError, OneDiffError
from onediff_sd.generation import jobs, start_images
from onediff_sd.generation.cache_trials import try_step_caching
from onediff_sd.generation.calibration_images import (
    CHECK_PHOTOGRAPHS,
    PHOTOGRAPHS,
    image_size,
    takes_a_photograph,
    with_photographs,
)
from onediff_sd.generation.control_calibration import control_argument, runs_controlnets, with_edge_maps
from onediff_sd.generation.image_files import file_names
from onediff_sd.generation.loras import check_lora, set_loras
from onediff_sd.generation.model_loading import add_controlnets
from onediff_sd.generation.sampling import native_size
from onediff_sd.generation.schedulers import scheduler_for
from onediff_sd.generation.transformer_prompts import is_qwen
from onediff_sd.pipeline.loading import integer_scales, load_as_stored
from onediff_sd.pipeline.packing import read_manifest
from onediff_sd.quant.calibration.decoder_gate import gate_decoder, recording_inputs
from onediff_sd.quant.calibration.file import Calibration, LayerCalibration
from onediff_sd.quant.calibration.prompts import CHECK_PROMPTS, listed, read_prompts
from onediff_sd.quant.calibration.quality_gate import MIN_PSNR, QualityGate
from onediff_sd.quant.calibration.report import write_report
from onediff_sd.quant.calibration.runs import STEPS, Arguments, accepts, calls_for, takes_prompts
from onediff_sd.quant.calibration.smoothquant import largest_along
from onediff_sd.quant.calibration.statistics import calibrate_calls, measure
from onediff_sd.quant.calibration.verdict import Verdict
from onediff_sd.quant.layers import format_dtype, format_for, integer_layers, restore_floats
from onediff_sd.quant.parts import CONTROLNET, DECODER, checked_ignores, float_parts
from onediff_sd.quant.selection import denoiser_of, layers_of
from onediff_sd.utils.files import check_writable
from onediff_sd.utils.types import Kwargs

UNPROMPTED_CHECKS = 8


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
    controlnets: Sequence[str] = ()
    control_image: Sequence[Path] = ()  # one for each ControlNet; by default, the edges of photographs


@dataclass(frozen=True)
class Check:
    """How a calibration is judged."""

    format: str
    min_psnr: float
    report: Path | None
    prompts: Sequence[str] | None
    seed: int
    ignores: Collection[str] = ()  # parts that stay at 16 bits


def calibrate_and_check(
    pipe: DiffusionPipeline,
    *,
    format: str = "int8",
    min_psnr: float = MIN_PSNR,
    report: str | os.PathLike[str] | None = None,
    check_prompts: Sequence[str] | None = None,
    seed: int = 0,
    ignores: Collection[str] = (),
    **call_kwargs: object,
) -> Verdict:
    """`calibrate`, then keep at 8 bits what stays within `min_psnr` of the float model, or raise `CalibrationError`.

    Any ControlNet, a second transformer and the VAE's decoder are calibrated too, unless `ignores` names them.
    The verdict holds the calibration and its figures. The HTML `report` is written on failure too.
    The pipeline is left as it was.
    """
    denoiser_of(pipe)  # refuses what is no pipeline
    name = Path(pipe.name_or_path or type(pipe).__name__).name
    check = Check(format, min_psnr, Path(report) if report else None, check_prompts, seed, ignores)
    return _calibrate_and_check(pipe, name, call_kwargs, check, stored={})


def calibrate_model(model: str, loading: Kwargs, usage: Usage, check: Check) -> tuple[DiffusionPipeline, Verdict]:
    """Load a model as floats, and calibrate and check it as it will be used.

    The pipeline that is returned, and the weight scales, are those of the bare model. It holds the ControlNets.
    """
    if read_manifest(model):
        raise OneDiffError(
            f"{model} is already packed, and rounding it again would lose quality. Give the float model."
        )
    for path, _ in usage.loras:
        check_lora(path)
    if len(usage.control_image) not in (0, len(usage.controlnets)):
        raise OneDiffError("Give one --control_image for each --controlnet, or none.")
    pipe = load_as_stored(model, **loading)
    stored = _restore_floats(pipe, model)
    arguments = _call_arguments(pipe, usage)
    as_used = _with_controlnets(pipe, usage.controlnets) if usage.controlnets else copy.copy(pipe)
    as_used.scheduler = scheduler_for(pipe.scheduler, usage.scheduler, usage.steps, usage.timestep_spacing)
    if usage.control_image:
        images = [start_images.read_control_image(path, image_size(pipe, arguments)) for path in usage.control_image]
        arguments |= control_argument(as_used, images)
    name = str(file_names(model))
    if not usage.loras:
        return pipe, _calibrate_and_check(as_used, name, arguments, check, stored)

    set_loras(pipe, usage.loras)
    verdict = _calibrate_and_check(as_used, name, arguments, check, stored)
    set_loras(pipe, [])
    return pipe, replace(verdict, calibration=_with_own_weight_scales(pipe, verdict.calibration, stored))


def _with_controlnets(pipe: DiffusionPipeline, sources: Sequence[str]) -> DiffusionPipeline:
    """A pipeline for the model's own job that runs them."""
    kinds = next((family for family in jobs.FAMILIES if type(pipe).__name__ in family.values()), {})
    job = next((job for job, kind in kinds.items() if kind == type(pipe).__name__), "")
    if f"ControlNet{job}" not in kinds:
        raise OneDiffError(f"--controlnet is for SD 1.x, SD 2.x and SDXL, and this is a {type(pipe).__name__}.")
    add_controlnets(pipe, sources)
    return jobs.build_pipeline(pipe, getattr(diffusers, kinds[f"ControlNet{job}"]))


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
        scales = largest_along(layers[name].weight, 0) / 127
        entries[name] = replace(entries[name], weight_scales=scales.numpy())
    return replace(calibration, layers=entries)


def _calibrate_and_check(
    pipe: DiffusionPipeline, name: str, arguments: Arguments, check: Check, stored: dict[str, LayerCalibration]
) -> Verdict:
    """Layers `stored` as integers keep their lines and weight scales: the model cannot be read without them."""
    format_dtype(check.format, pipe.device)  # refuses one that the device cannot run
    if check.report:
        check_writable(check.report)
    idle = [] if runs_controlnets(pipe) else [CONTROLNET]
    parts = float_parts(pipe, [*checked_ignores(check.ignores), *idle])
    decoder = parts.pop(DECODER, None)
    defaults: Arguments = {"generator": torch.Generator().manual_seed(check.seed)}
    calls = _with_images(pipe, calls_for(pipe, defaults | arguments), PHOTOGRAPHS)
    check_calls = _with_images(pipe, _check_calls(pipe, arguments, check.prompts), CHECK_PHOTOGRAPHS)
    if decoder is not None:
        calls = [call | {"output_type": "np"} for call in calls]  # so that it runs

    with recording_inputs(decoder) as latents:
        calibration = _with_stored_lines(_calibrate(pipe, calls, parts), stored)
    format = format_for(denoiser_of(pipe), calibration, check.format)
    unseen_seed = (check.seed + 1) % 2**64
    with recording_inputs(decoder) as check_latents:
        gate = QualityGate(pipe, calibration, check_calls, unseen_seed, format)
    verdict = gate.judge(check.min_psnr, fixed=stored)
    if verdict.passed and decoder is not None and latents:
        prompts = [prompt for prompt, _ in gate.float_images]
        verdict = verdict.with_part(DECODER, gate_decoder(pipe.vae, latents, check_latents, prompts))

    if check.report:
        trials = try_step_caching(pipe, verdict, check_calls[0], unseen_seed) if verdict.passed else []
        write_report(verdict, name, check.report, trials)
    if not verdict.passed:
        raise _failure(verdict, name, check.report)
    return verdict


def _calibrate(pipe: DiffusionPipeline, calls: list[Arguments], parts: Mapping[str, nn.Module]) -> Calibration:
    """One run measures the denoiser and all these parts, since each is watched around the watching of the rest."""
    found: dict[str, Calibration] = {}

    def watch(name: str, run: Callable[[], object]) -> None:
        found[name] = measure(parts[name], run)

    def run_pipeline() -> None:
        found["denoiser"] = calibrate_calls(pipe, calls)

    run: Callable[[], object] = run_pipeline
    for name in parts:
        run = functools.partial(watch, name, run)
    run()
    return replace(found.pop("denoiser"), parts=found)


def _with_stored_lines(calibration: Calibration, stored: Mapping[str, LayerCalibration]) -> Calibration:
    lines = {**stored, **calibration.layers}
    for name, own in stored.items():
        lines[name] = replace(lines[name], weight_scales=own.weight_scales)
    return replace(calibration, layers=lines)


def _failure(verdict: Verdict, name: str, report: Path | None) -> CalibrationError:
    see = f"The images are in {report}. " if report else ""
    return CalibrationError(
        f"{name} came no closer to its float images than {verdict.psnr:.1f} dB, and {verdict.worst_psnr:.1f} dB in "
        f"the worst, with {len(verdict.returned)} of {len(verdict.errors)} layers returned to 16 bits; "
        f"--min_psnr asks for {verdict.target.mean:g}, and {verdict.target.worst:g} in the worst.\n"
        f"{see}Lower --min_psnr, or calibrate on more prompts."
    )


def _with_images(pipe: DiffusionPipeline, calls: list[Arguments], photographs: Sequence[str]) -> list[Arguments]:
    return with_edge_maps(pipe, with_photographs(pipe, calls, photographs), photographs)


def _check_calls(pipe: DiffusionPipeline, arguments: Arguments, prompts: Sequence[str] | None) -> list[Arguments]:
    """The calls that judge a calibration: its own, with other prompts where there are any."""
    arguments = {name: value for name, value in arguments.items() if name != "latents"}  # they would pin the noise
    if takes_prompts(pipe, arguments):
        return calls_for(pipe, arguments, read_prompts(CHECK_PROMPTS) if prompts is None else listed(prompts))
    if prompts:
        raise OneDiffError(f"This {type(pipe).__name__} is given no prompts, so it cannot be checked with any.")
    if accepts(pipe, "batch_size"):
        return calls_for(pipe, arguments | {"batch_size": UNPROMPTED_CHECKS})
    return calls_for(pipe, arguments)


def _call_arguments(pipe: DiffusionPipeline, usage: Usage) -> Arguments:
    arguments: Arguments = {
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
