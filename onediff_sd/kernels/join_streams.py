"""Joins the text's and the image's heads for attention. PyTorch is slow to join slices of merged projections."""

from collections.abc import Sequence

import torch
from torch import Tensor

from onediff_sd.kernels import norm_rotary
from onediff_sd.kernels.jit.launch import empty
from onediff_sd.kernels.jit.op import op
from onediff_sd.utils.types import Kwargs


def reference(x: Tensor, second: Tensor, steps: Sequence[Kwargs]) -> Tensor:
    """Both are [batch, tokens, heads, width]. Each first goes through `norm_rotary`, with its arguments in `steps`."""
    return torch.cat([norm_rotary.reference(part, **step) for part, step in zip((x, second), steps)], 1)


@op(reference)
def join_streams(x: Tensor, second: Tensor, steps: Sequence[Kwargs]) -> Tensor:
    lengths = [x.shape[1], second.shape[1]]
    out = empty((len(x), sum(lengths), *x.shape[2:]), x.dtype, x.device)
    for part, room, step in zip((x, second), out.split(lengths, 1), steps):
        if part.numel():
            norm_rotary.write(part, room, **step)
    return out
