"""Applies a calibration to a pipeline: to its denoiser, and to the other parts that it has files for."""

import os
from collections.abc import Collection
from typing import TypeVar

from torch import nn

from onediff_sd.compiler.module import uncompiled
from onediff_sd.errors import OneDiffError, notice_once
from onediff_sd.quant.calibration.file import Calibration
from onediff_sd.quant.calibration.fingerprint import changed_layer, has_same_shapes, made_for
from onediff_sd.quant.layers import completed, format_dtype, format_for, quantize_module
from onediff_sd.quant.selection import denoiser_of, layers_of, require_own_weights

Pipeline = TypeVar("Pipeline")

SECOND_DENOISER = "transformer_2"
CONTROLNET = "controlnet"
DECODER = "vae_decoder"
DECODER_FORMAT = "int8"  # whatever the denoiser's: its layers were chosen for this one, and FP8 is coarser
IGNORABLE = (SECOND_DENOISER, CONTROLNET, "vae", "vae.decoder")  # as `compile_pipe` names them


def quantize(
    pipe: Pipeline,
    calibration: Calibration | str | os.PathLike[str],
    format: str = "int8",
    *,
    ignores: Collection[str] = (),
) -> Pipeline:
    """Make the layers that `calibration` names "int8" or "fp8", in place. On an error the pipeline is untouched.

    `ignores` leaves "vae", "controlnet" or "transformer_2" as it is.
    """
    if not isinstance(calibration, Calibration):
        calibration = Calibration.load(calibration)
    denoiser = denoiser_of(pipe)
    format = format_for(denoiser, calibration, format)
    format_dtype(format, *{weight.device for weight in denoiser.parameters()})  # refuses one that cannot run there
    parts = float_parts(pipe, ignores)
    chosen = {name: part_calibration(calibration, name, module) for name, module in parts.items()}
    second = calibration.parts.get(SECOND_DENOISER)
    if second and SECOND_DENOISER in parts and changed_layer(calibration, denoiser):  # a fine-tune shares both files
        chosen[SECOND_DENOISER] = second if has_same_shapes(second, parts[SECOND_DENOISER]) else None

    quantize_module(denoiser, completed(denoiser, calibration), format)
    for name, own in chosen.items():
        if own:
            quantize_module(parts[name], own, format_of(name, format))
        elif name in calibration.parts:
            notice_once(
                f"{calibration.parts[name].path or 'The calibration'} was made for another {name}, so this one stays "
                "at 16 bits. Calibrate the model with it."
            )
    return pipe


def part_calibration(calibration: Calibration, name: str, module: nn.Module) -> Calibration | None:
    """The one that was made for this module's weights. ControlNets may come in another order."""
    alike = (part for other, part in calibration.parts.items() if _kind(other) == _kind(name))
    return next((part for part in alike if made_for(part, module)), None)


def format_of(part: str, denoisers_format: str) -> str:
    return DECODER_FORMAT if part == DECODER else denoisers_format


def float_parts(pipe: object, ignores: Collection[str] = ()) -> dict[str, nn.Module]:
    """The modules besides the denoiser that could go to 8 bits, uncompiled, by the names that their files have."""
    ignored = checked_ignores(ignores)
    parts = {SECOND_DENOISER: getattr(pipe, SECOND_DENOISER, None), **controlnets_of(pipe)}
    vae = getattr(pipe, "vae", None)
    # Other decoders take other inputs, and those for video keep state between calls.
    if vae is not None and "vae" not in ignored and type(vae).__name__ == "AutoencoderKL":
        parts[DECODER] = vae.decoder
    wanted = {name: module for name, module in parts.items() if _kind(name) not in ignored}
    return {name: uncompiled(module) for name, module in wanted.items() if module is not None and is_float(module)}


def checked_ignores(ignores: Collection[str]) -> set[str]:
    """As the names of a pipeline's components."""
    names = [ignores] if isinstance(ignores, str) else ignores
    for name in names:
        if name not in IGNORABLE:
            raise OneDiffError(f"There is no part {name!r} to leave at 16 bits. Choose from: {', '.join(IGNORABLE)}.")
    return {name.partition(".")[0] for name in names}


def controlnets_of(pipe: object) -> dict[str, nn.Module]:
    """As "controlnet", "controlnet_2" and so on."""
    controlnet = getattr(pipe, CONTROLNET, None)
    nets = [] if controlnet is None else getattr(controlnet, "nets", [controlnet])
    return {CONTROLNET if number == 1 else f"{CONTROLNET}_{number}": net for number, net in enumerate(nets, 1)}


def is_float(module: nn.Module) -> bool:
    """Whether its weights are in memory, as the checkpoint has them."""
    try:
        require_own_weights(layers_of(module))
    except OneDiffError:
        return False
    return True


def _kind(name: str) -> str:
    return CONTROLNET if name.startswith(CONTROLNET) else name
