"""Writes a weight plus a low-rank change into another weight's memory."""

import torch
from torch import Tensor

from onediff_sd.kernels.int8 import Int8Weight, values_of


def merge_lora(out: Tensor | Int8Weight, weight: Tensor | Int8Weight, up: Tensor, down: Tensor) -> None:
    """`up` is [outputs, rank], and `down` is [rank, inputs] or [rank, inputs, height, width]."""
    delta = (up.float() @ down.flatten(1).float()).view(values_of(weight).shape)
    if isinstance(out, Int8Weight) and isinstance(weight, Int8Weight):
        out.copy_(weight.plus(delta))
    elif isinstance(out, Tensor) and isinstance(weight, Tensor):
        torch.add(delta, weight, out=out)
    else:
        raise TypeError("a merge takes two float weights or two 8-bit ones")
