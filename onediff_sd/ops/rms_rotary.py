"""What a transformer does to its queries and keys: an RMSNorm over each head, and the rotary embedding."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from onediff_sd.ops.launch import Value, dense, empty, launch, op

MAX_WIDTH = 256
BLOCK = 4096  # elements


def reference(
    x: Tensor, weight: Tensor | None = None, eps: float = 0.0, cos: Tensor | None = None, sin: Tensor | None = None
) -> Tensor:
    """`x` is [batch, tokens, heads, width], `cos` and `sin` are [1, tokens or 1, 1, width]. Both steps are optional."""
    y = x.float() if weight is None else F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps)
    if cos is not None and sin is not None:
        y = y * cos + torch.stack([-y[..., 1::2], y[..., ::2]], -1).flatten(3) * sin
    return y.to(x.dtype)


@op(reference)
def rms_rotary(
    x: Tensor, weight: Tensor | None = None, eps: float = 0.0, cos: Tensor | None = None, sin: Tensor | None = None
) -> Tensor:
    batch, tokens, heads, width = x.shape
    x, out = x if x.stride()[2:] == (width, 1) else dense(x), empty(x.shape, x.dtype, x.device)
    cos, sin = (None if table is None else table.expand(1, tokens, 1, width) for table in (cos, sin))
    block_width = triton.next_power_of_2(width)
    block_heads = min(triton.next_power_of_2(heads), BLOCK // block_width)
    launch(
        rms_rotary_heads, (batch * tokens, triton.cdiv(heads, block_heads)), x=x, weight=dense(weight), cos=dense(cos),
        sin=dense(sin), out=out, eps=float(eps), sample_stride=x.stride(0), token_stride=x.stride(1), tokens=tokens,
        heads=heads, D=width, BD=block_width, BH=block_heads,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens", "heads"])
def rms_rotary_heads(
    x: Value, weight: Value, cos: Value, sin: Value, out: Value, eps: Value, sample_stride: Value, token_stride: Value,
    tokens: Value, heads: Value, D: tl.constexpr, BD: tl.constexpr, BH: tl.constexpr,
) -> None:  # fmt: skip
    row, head, d = tl.program_id(0).to(tl.int64), tl.program_id(1) * BH + tl.arange(0, BH), tl.arange(0, BD)[None, :]
    token, at, live = row % tokens, head[:, None] * D + d, (head < heads)[:, None] & (d < D)
    y = tl.load(x + row // tokens * sample_stride + token * token_stride + at, live, 0.0).to(tl.float32)
    d = tl.broadcast_to(d, at.shape)  # loads of one shape get one layout, and need no shuffles
    if weight is not None:
        y *= tl.rsqrt(tl.sum(y * y, 1) / D + eps)[:, None] * tl.load(weight + d, d < D, 0.0)
    if cos is not None:
        real, imaginary = y.reshape(BH, BD // 2, 2).split()
        turned = tl.join(-imaginary, real).reshape(BH, BD)
        y = y * tl.load(cos + token * D + d, d < D, 0.0) + turned * tl.load(sin + token * D + d, d < D, 0.0)
    tl.store(out + row * heads * D + at, y, live)
