"""8 bits for a ControlNet, from its calibration file or without one, and the images that it is measured on."""

import itertools
from collections.abc import Sequence

import numpy as np
import skimage.feature
import torch
from diffusers import ControlNetModel, DiffusionPipeline
from PIL import Image

from onediff_sd.errors import log
from onediff_sd.generation.calibration_images import PHOTOGRAPHS, image_size, photograph
from onediff_sd.generation.prompts import encode_prompts
from onediff_sd.generation.sampling import native_size
from onediff_sd.generation.start_images import Size
from onediff_sd.quant.calibration.data_free import plan_without_calibration
from onediff_sd.quant.calibration.file import Calibration
from onediff_sd.quant.calibration.runs import Arguments, accepts
from onediff_sd.quant.layers import quantize_module
from onediff_sd.quant.parts import CONTROLNET, controlnets_of, float_parts, part_calibration

PROMPT = "a photograph of an astronaut"
TIMESTEPS = (999, 500)
MAX_SIDE = 32  # of the latents on which a ControlNet without a calibration is checked


def quantize_controlnets(pipe: DiffusionPipeline, calibration: Calibration, format: str, device: torch.device) -> None:
    """`device` is where they will run. One that has no file is smoothed without data, and checked against float."""
    for name, net in float_parts(pipe).items():
        if not (name.startswith(CONTROLNET) and isinstance(net, ControlNetModel)):
            continue
        own = part_calibration(calibration, name, net)
        if own is None:
            own = _plan(pipe, net, device)
            log.info("The %s has no calibration file: %d layers passed a check against float.", name, len(own.layers))
        quantize_module(net, own, format)


def runs_controlnets(pipe: DiffusionPipeline) -> bool:
    """An `Engine`'s pipeline for text-to-image holds them only for its other jobs."""
    return CONTROLNET in pipe.components


def control_argument(pipe: DiffusionPipeline, images: Sequence[Image.Image]) -> Arguments:
    """From an image for each ControlNet."""
    return {_argument_name(pipe): list(images) if hasattr(pipe.controlnet, "nets") else images[0]}


def with_edge_maps(pipe: DiffusionPipeline, calls: list[Arguments], names: Sequence[str]) -> list[Arguments]:
    """A call that lacks its control image gets the edges of one of these photographs."""
    if not (runs_controlnets(pipe) and hasattr(pipe, "unet")) or calls[0].get(_argument_name(pipe)) is not None:
        return calls
    count = len(controlnets_of(pipe))
    size = image_size(pipe, calls[0])
    maps = [_edge_map(name, size) for name in names[: len(calls)]]
    return [call | control_argument(pipe, [edges] * count) for call, edges in zip(calls, itertools.cycle(maps))]


def _argument_name(pipe: DiffusionPipeline) -> str:
    return "control_image" if accepts(pipe, "control_image") else "image"


def _edge_map(name: str, size: Size) -> Image.Image:
    edges = skimage.feature.canny(np.asarray(photograph(name, size).convert("L")))
    return Image.fromarray(edges).convert("RGB")


@torch.no_grad()
def _plan(pipe: DiffusionPipeline, net: ControlNetModel, device: torch.device) -> Calibration:
    """The inputs are always the same, so that no image depends on an earlier request."""
    side = min(MAX_SIDE, native_size(pipe)["width"] // pipe.vae_scale_factor)
    pixels = side * 2 ** (len(net.config.conditioning_embedding_out_channels) - 1)
    edges = torch.tensor(np.asarray(_edge_map(PHOTOGRAPHS[0], (pixels, pixels)))).permute(2, 0, 1)[None] / 255
    noise = torch.randn(1, net.config.in_channels, side, side, generator=torch.Generator().manual_seed(0))
    text = encode_prompts(pipe, [PROMPT], [None], guided=False)

    def placed(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, net.dtype)

    added = None
    if net.config.addition_embed_type == "text_time":
        pooled = text["pooled_prompt_embeds"]
        width = net.config.projection_class_embeddings_input_dim - pooled.shape[1]
        sizes = torch.tensor([[pixels, pixels, 0, 0, pixels, pixels]])[:, : width // net.config.addition_time_embed_dim]
        added = {"text_embeds": placed(pooled), "time_ids": placed(sizes)}

    def run() -> None:
        for timestep in TIMESTEPS:
            net(placed(noise), timestep, placed(text["prompt_embeds"]), placed(edges), added_cond_kwargs=added)

    home = net.device  # with offloading, the CPU, where float16 is slow
    calibration = plan_without_calibration(net.to(device), run)
    net.to(home)
    return calibration
