"""Rounds a float weight to 8 bits."""

from dataclasses import replace

import torch
from torch import Tensor

from onediff_sd.kernels.int8 import Int8Weight, along
from onediff_sd.kernels.layout import memory_format_of

MAX_CORRECTIONS = 48  # for one output channel
# A correction must lower the bias by this share of the noise that it adds, since an input varies about its mean.
MIN_PAYOFF = 0.1


def round_weight(
    floats: Tensor, gain: Tensor, static: bool, dtype: torch.dtype, input_means: Tensor | None = None
) -> Int8Weight:
    """`input_means` are those of the input's channels, by which a convolution's rounding is made unbiased."""
    floats = floats.detach()
    int8 = Int8Weight.from_float(floats, gain, static, dtype)
    if dtype == torch.int8 and floats.shape[2:].numel() > 1:
        exact = (floats.float() / along(gain, 1, floats) / along(int8.scale, 0, floats)).flatten(2)
        values = _keeping_sums(int8.values.flatten(2), exact)
        if input_means is not None:
            values = _correcting_bias(values, exact, input_means.to(gain) * gain)
        int8 = replace(int8, values=values.view(floats.shape), input_means=input_means)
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


def _correcting_bias(values: Tensor, exact: Tensor, means: Tensor) -> Tensor:
    """Bias correction that needs no bias: rounds a few more taps the other way, until each output's mean is kept.

    What a filter's sum is still off by, times its channel's mean, is the same error at every pixel and step.
    Each round mends, for each output, the one filter that takes most from that for the least noise.
    """
    errors = exact - values
    sums = errors.sum(2)  # [out, in], within half a step
    changes = torch.zeros_like(sums)
    least_payoff = MIN_PAYOFF * means.square().mean()
    for _ in range(MAX_CORRECTIONS):
        bias = ((sums - changes) * means).sum(1, keepdim=True)
        steps = sums.sign() * (sums.abs() > 0.01) * (changes == 0)  # a filter that is exact stays so
        removed = bias.square() - (bias - steps * means).square()
        added = (1 - 2 * sums.abs()).clamp_min(1e-3)
        payoff, channel = (removed / added).max(1, keepdim=True)
        worthwhile = payoff > least_payoff
        if not worthwhile.any():
            break
        changes.scatter_add_(1, channel, steps.gather(1, channel) * worthwhile)
    changes = changes[..., None]
    tap = (errors * changes).argmax(2, keepdim=True)
    return values.scatter_add(2, tap, changes.to(values.dtype))
