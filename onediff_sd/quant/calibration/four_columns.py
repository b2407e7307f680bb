"""OneDiff's own calibration files name layers, but bring no smoothing and have passed no quality gate of ours."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from onediff_sd.errors import notice_once
from onediff_sd.quant.calibration.data_free import plan_for
from onediff_sd.quant.calibration.file import Calibration
from onediff_sd.quant.dataflow import trace

TIMESTEPS = (999.0, 500.0)  # a sample for each
MAX_SIDE = 32  # of the latents
TOKENS = 77


def smoothed_and_checked(denoiser: nn.Module, calibration: Calibration) -> Calibration:
    """The same layers, smoothed without data, less those that are far from float on seeded noise.

    The inputs are always the same, so no image depends on an earlier one. They can be made up only for
    a UNet of SD's or SDXL's kind; any other model keeps its calibration.
    """
    run = _step_on_noise(denoiser)
    if run is None:
        return calibration
    groups = []
    for readers in trace(denoiser, run).readers():
        listed = {name: layer for name, layer in readers.layers.items() if name in calibration.layers}
        if listed and not readers.grouped:
            groups.append(replace(readers, layers=listed))
    planned = plan_for(denoiser, groups, run).layers
    far_off = [name for readers in groups for name in readers.layers if name not in planned]
    if far_off:
        notice_once(
            f"{len(far_off)} of {len(calibration.layers)} layers stay at 16 bits, such as {far_off[0]}, because they "
            "are far from float at 8. `onediff-sd quantize` makes a calibration that is smoothed and checked on images."
        )
    lines = {name: planned.get(name, line) for name, line in calibration.layers.items() if name not in far_off}
    return replace(calibration, layers=lines)


def _step_on_noise(unet: Any) -> Callable[[], object] | None:
    if not hasattr(unet, "encoder_hid_proj") or unet.encoder_hid_proj or getattr(unet, "class_embedding", None):
        return None
    config = unet.config
    addition = config.get("addition_embed_type")
    if addition not in (None, "text_time") or hasattr(unet, "freeze_unet2d_params"):  # AnimateDiff's takes frames
        return None
    if not isinstance(config.cross_attention_dim, int):
        return None
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        values = torch.randn(len(TIMESTEPS), *shape, generator=generator, device="cpu", dtype=torch.float32)
        return values.to(unet.device, unet.dtype)

    side = min(config.sample_size, MAX_SIDE) if isinstance(config.sample_size, int) else MAX_SIDE
    arguments = {
        "sample": noise(config.in_channels, side, side),
        "timestep": torch.tensor(TIMESTEPS, device=unet.device),
        "encoder_hidden_states": noise(TOKENS, config.cross_attention_dim),
    }
    if addition:  # the UNet only joins the two, so any split of their width will do
        pooled = config.projection_class_embeddings_input_dim - config.addition_time_embed_dim
        arguments |= {"added_cond_kwargs": {"text_embeds": noise(pooled), "time_ids": noise(1)}}
    return lambda: unet(**arguments)
