"""SmoothQuant: moves part of each input channel's range into the weights that read it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from onediff_sd.quant.calibration.file import Vector

ALPHA = 0.5  # fixed: choosing it for each layer fits the calibration's inputs, and does worse on others
FLOOR = 1e-3  # of a layer's largest channel, so that a channel which stayed silent is not amplified without bound


def smoothing(input_ranges: Tensor, weights: Iterable[Tensor]) -> Vector | None:
    """What to divide each channel by, for `weights` that read one input. None if either is all zeros.

    The factors leave the input's largest value as it was, so they are near 1, and scales fit float16.
    """
    weight_ranges = torch.stack([largest_along(weight, 1) for weight in weights]).amax(0)
    input_ranges = input_ranges.float().cpu()
    if not (input_ranges.any() and weight_ranges.any()):
        return None
    inputs = _relative(input_ranges)
    factors = inputs**ALPHA / _relative(weight_ranges) ** (1 - ALPHA)
    return (factors * (inputs / factors).max()).numpy()


def largest_along(weight: Tensor, axis: int) -> Tensor:
    """The largest magnitude in each output (0) or input (1) channel, in float32 on the CPU."""
    others = [other for other in range(weight.ndim) if other != axis]
    return weight.detach().float().abs().amax(others).cpu()  # FP8 has no amax


def _relative(ranges: Tensor) -> Tensor:
    return (ranges / ranges.max()).clamp_min(FLOOR)
