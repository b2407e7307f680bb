"""OneDiff's own calibration files name layers, but bring no smoothing and have passed no quality gate of ours."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from onediff_sd.errors import notice_once
from onediff_sd.quant.calibration.data_free import plan_for
from onediff_sd.quant.calibration.file import LayerCalibration
from onediff_sd.quant.dataflow import trace

TIMESTEPS = (999.0, 500.0)  # a sample for each
SIDE = 16  # of the latents; small, since the model may still be on the CPU
TOKENS = 16


def checked_lines(
    denoiser: nn.Module, names: Collection[str], stored: Mapping[str, LayerCalibration]
) -> dict[str, LayerCalibration | None]:
    """For each layer that can be checked, a line that is smoothed without data, or None if it is far from float.

    Layers `stored` as integers keep those lines. The inputs are seeded noise, so no image depends on an earlier one.
    """
    run = _step_on_noise(denoiser)
    groups = []
    for readers in trace(denoiser, run).readers():
        listed = {name: layer for name, layer in readers.layers.items() if name in names}
        if listed and not readers.grouped:
            groups.append(replace(readers, layers=listed))
    planned = plan_for(denoiser, groups, run, stored).layers
    return {name: planned.get(name) for readers in groups for name in readers.layers}


def notice_far_off(names: Sequence[str]) -> None:
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    notice_once(
        f"Too far from float at 8 bits, so left at 16: {names[0]}{others}. "
        "`onediff-sd quantize` makes a calibration from real images, which may keep more."
    )


def can_be_checked(unet: Any) -> bool:
    """Inputs can be made up only for a UNet of SD's or SDXL's kind, which takes latents and a text."""
    return (
        type(unet).__name__ == "UNet2DConditionModel"
        and unet.encoder_hid_proj is None
        and unet.class_embedding is None
        and unet.config.addition_embed_type in (None, "text_time")
        and isinstance(unet.config.cross_attention_dim, int)
    )


def _step_on_noise(unet: Any) -> Callable[[], object]:
    config = unet.config
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        values = torch.randn(len(TIMESTEPS), *shape, generator=generator, device="cpu", dtype=torch.float32)
        return values.to(unet.device, unet.dtype)

    arguments: dict[str, object] = {
        "sample": noise(config.in_channels, SIDE, SIDE),
        "timestep": torch.tensor(TIMESTEPS, device=unet.device),
        "encoder_hidden_states": noise(TOKENS, config.cross_attention_dim),
    }
    if config.addition_embed_type:  # the UNet only joins the two, so any split of their width will do
        pooled = config.projection_class_embeddings_input_dim - config.addition_time_embed_dim
        arguments |= {"added_cond_kwargs": {"text_embeds": noise(pooled), "time_ids": noise(1)}}
    return lambda: unet(**arguments)
