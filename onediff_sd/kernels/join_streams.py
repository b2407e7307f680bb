"""Joins the text's and the image's heads for attention. PyTorch is slow to join slices of merged projections."""

from collections.abc import Sequence

import torch
from torch import Tensor

from onediff_sd.kernels import norm_rotary
from onediff_sd.kernels.jit.launch import empty
from onediff_sd.kernels.jit.op import op
from onediff_sd.utils.types import Kwargs


def reference(x: Tensor, second: Tensor, steps: Sequence[Kwargs], **tables: Tensor) -> Tensor:
    """Both are [batch, tokens, heads, width]. Each first goes through `norm_rotary`, with its arguments in `steps`.

    `tables` are its `cos` and `sin`, where those cover the joined tokens.
    """
    steps = _with_tables(steps, tables, [x.shape[1], second.shape[1]])
    return torch.cat([norm_rotary.reference(part, **step) for part, step in zip((x, second), steps)], 1)


@op(reference)
def join_streams(x: Tensor, second: Tensor, steps: Sequence[Kwargs], **tables: Tensor) -> Tensor:
    lengths = [x.shape[1], second.shape[1]]
    out = empty((len(x), sum(lengths), *x.shape[2:]), x.dtype, x.device)
    for part, room, step in zip((x, second), out.split(lengths, 1), _with_tables(steps, tables, lengths)):
        if part.numel():
            norm_rotary.write(part, room, **step)
    return out


def _with_tables(steps: Sequence[Kwargs], tables: dict[str, Tensor], lengths: list[int]) -> list[Kwargs]:
    return [
        step | {name: table.split(lengths, 1)[index] for name, table in tables.items()}
        for index, step in enumerate(steps)
    ]
