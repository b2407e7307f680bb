"""Rounds a float weight to 8 bits."""

from dataclasses import replace

import torch
from torch import Tensor

from onediff_sd.kernels.int8 import Int8Weight, along
from onediff_sd.kernels.layout import memory_format_of


def round_weight(floats: Tensor, gain: Tensor, static: bool, dtype: torch.dtype) -> Int8Weight:
    floats = floats.detach()
    int8 = Int8Weight.from_float(floats, gain, static, dtype)
    if dtype == torch.int8 and floats.shape[2:].numel() > 1:
        exact = floats.float() / along(gain, 1, floats) / along(int8.scale, 0, floats)
        values = _keeping_sums(int8.values.flatten(2), exact.flatten(2))
        int8 = replace(int8, values=values.view(floats.shape))
    return laid_out(int8)


def laid_out(int8: Int8Weight) -> Int8Weight:
    """With the input channels last, as the kernels read them."""
    return replace(int8, values=int8.values.contiguous(memory_format=memory_format_of(int8.values)))


def _keeping_sums(nearest: Tensor, exact: Tensor) -> Tensor:
    """Rounds the taps that came closest the other way, until each filter's errors cancel. Both are [out, in, taps].

    Neighbouring pixels are alike, so what a filter's sum is off by shifts the whole image, the same way at each step.
    """
    errors = (exact - nearest).contiguous()
    values = nearest.contiguous()
    missing = errors.sum(2, keepdim=True).round()  # whole steps, for each filter
    errors *= missing.sign()
    for done in range(int(missing.abs().max().nan_to_num())):
        tap = errors.max(2, keepdim=True).indices
        change = missing.sign() * (missing.abs() > done)
        values.scatter_add_(2, tap, change.to(values.dtype))
        errors.scatter_(2, tap, -1)
    return values
