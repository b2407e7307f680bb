"""From model options to a compiled pipeline that holds all their parts."""

from collections.abc import Sequence
from pathlib import Path

import torch
from diffusers import DiffusionPipeline
from diffusers.models import MultiControlNetModel

from onediff_sd.compiler.options import OneflowCompileOptions
from onediff_sd.errors import OneDiffError, log
from onediff_sd.generation import ip_adapter, jobs
from onediff_sd.generation.control_calibration import quantize_controlnets
from onediff_sd.generation.embeddings import load_embeddings
from onediff_sd.generation.model_options import ModelOptions
from onediff_sd.pipeline.compiling import compile_pipe
from onediff_sd.pipeline.components import load_controlnet
from onediff_sd.pipeline.graph_folder import PARTS
from onediff_sd.pipeline.host import keep_host_ahead
from onediff_sd.pipeline.loading import load_calibrated
from onediff_sd.pipeline.packed_parts import format_held, to_floats
from onediff_sd.pipeline.placement import default_dtype


def load(options: ModelOptions, device: torch.device) -> tuple[DiffusionPipeline, Path | None]:
    """The pipeline and its calibration file.

    `device` is where it will run. An offloaded model may not fit there, so it stays on the CPU.
    """
    pipe, calibration = load_calibrated(
        None,
        options.model,
        config=options.config,
        bits=options.bits,
        format=options.format,
        calibration=options.calibration,
        ignores=options.parts_left_in_float,
        vae=options.vae,
        device="cpu" if options.offload else device,
        dtype=options.dtype or default_dtype(options.model, device),
        safety_checker=None,
    )
    path = calibration.path if calibration else options.calibration
    if path:
        log.info("Using the calibration file %s", path)
    jobs.check_model(pipe)
    if (options.controlnet or options.ip_adapter) and not hasattr(pipe, "unet"):
        raise OneDiffError(
            f"--controlnet and --ip_adapter are for SD 1.x, SD 2.x and SDXL, and this is a {type(pipe).__name__}."
        )
    pipe.set_progress_bar_config(disable=True)
    keep_host_ahead(pipe)
    if options.controlnet:
        add_controlnets(pipe, options.controlnet)
        if calibration:
            quantize_controlnets(pipe, calibration, format_held(pipe.unet) or "int8", device)
        else:
            to_floats(pipe.controlnet)  # it may come from a packed model
    if options.embeddings:
        load_embeddings(pipe, options.embeddings)
    if options.ip_adapter:
        ip_adapter.load(pipe, options.ip_adapter, options.image_encoder)
    if options.vae_tiling:
        pipe.vae.enable_tiling()
    if options.compiled_parts:
        compile_pipe(
            pipe,
            backend=options.backend,
            options=OneflowCompileOptions(use_graph=options.graph),
            ignores=set(PARTS) - set(options.compiled_parts),
        )
    if options.offload:  # now, so that the first request's LoRAs are merged on the same device as any other's
        pipe.enable_model_cpu_offload(device=device)
    return pipe, path


def add_controlnets(pipe: DiffusionPipeline, sources: Sequence[str]) -> None:
    """As an attribute, where `compile_pipe` and the pipelines of the ControlNet jobs find them."""
    unet = pipe.unet
    nets = [load_controlnet(source, unet.dtype, unet.device, unet) for source in sources]
    pipe.controlnet = nets[0] if len(nets) == 1 else MultiControlNetModel(nets)
