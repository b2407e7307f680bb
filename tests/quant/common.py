"""A small UNet with its inputs and calibration, and the ways a checkpoint stores weights."""

import functools

import torch

from onediff_sd.quant.calibration.statistics import measure
from onediff_sd.quant.layers import quantize_module
from onediff_sd.quant.weights.tensor import QuantizedWeight
from tests import models

CONV = "mid_block.resnets.0.conv1"
ATTENTION = "mid_block.attentions.0.transformer_blocks.0.attn1"


@torch.no_grad()
def step(unet):
    generator = torch.Generator().manual_seed(1)
    sample, text = (torch.randn(shape, generator=generator) for shape in ((2, 4, 8, 8), (2, 7, 32)))
    return unet(sample.to(unet.device, unet.dtype), 500, text.to(unet.device, unet.dtype)).sample


@functools.cache
def calibration():
    unet = models.unet()
    return measure(unet, lambda: step(unet))


def int8_unet(device="cpu"):
    unet = models.unet().to(device)
    quantize_module(unet, calibration())
    return unet


def int8_layers(module):
    return [name.removesuffix(".weight") for name, p in module.named_parameters() if isinstance(p, QuantizedWeight)]


def store_as_integers(unet, entries, dtype=torch.float32):
    for name, entry in entries.items():
        layer = unet.get_submodule(name)
        scales = torch.tensor(entry.weight_scales).view(-1, *[1] * (layer.weight.ndim - 1))
        layer.weight = torch.nn.Parameter((layer.weight / scales).round().to(dtype), requires_grad=False)
    return unet
