"""Nearest-neighbour upsampling of a channels-last image."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from onediff_sd.kernels.jit.launch import Value, dense, empty, launch, op


def reference(x: Tensor, size: list[int] | None) -> Tensor:
    """To `size`, or to twice the height and width."""
    return F.interpolate(x.movedim(-1, 1), size or [2 * side for side in x.shape[1:3]]).movedim(1, -1)


@op(reference)
def upsample(x: Tensor, size: list[int] | None) -> Tensor:
    batch, height, width, channels = x.shape
    out_height, out_width = size or (2 * height, 2 * width)
    out = empty((batch, out_height, out_width, channels), x.dtype, x.device)
    rows = batch * out_height * out_width
    launch(
        upsample_nearest, (triton.cdiv(rows, 32), triton.cdiv(channels, 128)), x=dense(x), out=out,
        rows=rows, H=height, W=width, OH=out_height, OW=out_width, C=channels, BR=32, BC=128,
    )  # fmt: skip
    return out


@triton.jit
def _nearest(index: Value, size: Value, out_size: Value) -> Value:
    # PyTorch's float32 arithmetic, which at some sizes picks another pixel than integers would.
    ratio = tl.div_rn(size.to(tl.float32), out_size.to(tl.float32))
    return tl.minimum((index.to(tl.float32) * ratio).to(tl.int32), size - 1)


@triton.jit(do_not_specialize=["rows", "H", "W", "OH", "OW"])
def upsample_nearest(
    x: Value, out: Value, rows: Value, H: Value, W: Value, OH: Value, OW: Value, C: Value,
    BR: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    row, c = tl.program_id(0) * BR + tl.arange(0, BR), (tl.program_id(1) * BC + tl.arange(0, BC))[None, :]
    source = (row // (OH * OW) * H + _nearest(row // OW % OH, H, OH)) * W + _nearest(row % OW, W, OW)
    inside = (row < rows)[:, None] & (c < C)
    y = tl.load(x + source.to(tl.int64)[:, None] * C + c, inside)
    tl.store(out + row.to(tl.int64)[:, None] * C + c, y, inside)
