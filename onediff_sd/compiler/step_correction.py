"""What the cached steps between two full ones got wrong, as far as the second of those shows it.

A forecast extrapolates. Once the next full step has run, the same outputs can be interpolated, which is
closer. A sampler adds up its model's outputs, so the difference can be paid back with that step's.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MAX_ROUGHNESS = 0.5  # a straight path has 0, and a random walk 1


class Call(NamedTuple):
    """Of the denoiser. Both are [batch, elements], in float32."""

    latents: Tensor
    output: Tensor


def shortfall(before: Call, cached: Sequence[Call], after: Call) -> Tensor:
    """The sum over the cached calls of the interpolated output less their own, as [batch, elements].

    A call's place between the two is read off its latents, so it is in the sampler's own time. Where they stray
    from the line, as under a sampler that adds noise, its own output knows better and is left alone.
    """
    latents = torch.stack([call.latents for call in cached])  # [calls, batch, elements]
    outputs = torch.stack([call.output for call in cached])
    tiny = torch.finfo(torch.float32).tiny
    whole = after.latents - before.latents
    part = latents - before.latents
    length = _dot(whole, whole)
    share = _dot(part, whole) / (length + tiny)

    stray = part - share * whole
    allowed = MAX_ROUGHNESS * share * (1 - share) * length  # a Brownian bridge's variance, scaled
    trust = (allowed - _dot(stray, stray)).clamp(min=0) / allowed.clamp(min=tiny)
    return (trust * (torch.lerp(before.output, after.output, share) - outputs)).sum(0)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)
