"""A channels-last convolution as an implicit matrix product, with its bias, time embedding and residual."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from onediff_sd.ops import tiles
from onediff_sd.ops.epilogue import finish, k_range, launch_product, load_terms, rescaled
from onediff_sd.ops.int8 import Int8Weight, Quantized, values_of
from onediff_sd.ops.launch import Value, admit_next, await_inputs, dense, empty, gpu_of, in_blocks, op
from onediff_sd.ops.linear import load_rows


def reference(
    x: Tensor | Quantized, weight: Tensor | Int8Weight, bias: Tensor | None, stride: int, padding: int,
    shift: Tensor | None = None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`x` is [batch, height, width, channels], `weight` is shaped as Conv2d's, and `shift` is [batch, 1, 1, out]."""
    planes, filters = values_of(x).float().contiguous().movedim(-1, 1), values_of(weight).float()
    y = rescaled(F.conv2d(planes, filters, None, stride, padding).movedim(1, -1), x, weight, bias).to(x.dtype)
    y = y if shift is None else y + shift
    return y if residual is None else y + residual.reshape(y.shape)


@op(reference)
def conv2d(
    x: Tensor | Quantized, weight: Tensor | Int8Weight, bias: Tensor | None, stride: int, padding: int,
    shift: Tensor | None = None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    a, w = dense(values_of(x)), dense(values_of(weight).movedim(1, -1))
    if a.dtype == torch.float32:
        return reference(x, weight, bias, stride, padding, shift, residual)
    (batch, height, width, channels), (outputs, tall, wide, _), gpu = a.shape, w.shape, gpu_of(a.device)
    out_height, out_width = (height + 2 * padding - tall) // stride + 1, (width + 2 * padding - wide) // stride + 1
    out = empty((batch, out_height, out_width, outputs), x.dtype, a.device)
    bulk = gpu.hopper and channels * a.element_size() % 16 == 0
    patches = bulk and stride == 1
    tile = tiles.for_conv2d(gpu, out.shape, channels, tall * wide, a.element_size(), patches)
    patch = tiles.patch(tile.m, out.shape) if patches else (1, 1, 1)
    w = w.flatten(1)
    if shift is not None and residual is not None:  # the kernel adds one tensor
        return conv2d(x, weight, bias, stride, padding, shift) + residual.reshape(out.shape)
    if shift is not None:
        shift = shift.reshape(len(shift), outputs)
        shift = shift if shift.stride(1) == 1 else dense(shift)

    def filters(count: int) -> Tensor | TensorDescriptor | None:
        if not count:
            return None
        return in_blocks(w, [count, tile.k]) if bulk else w

    launch_product(
        conv2d_tiles, tile, tiles.row_tiles(tile.m, out.shape, patches), x, weight, out,
        patch=patch if patches else None, bias=bias, shift=shift, residual=residual,
        a=in_blocks(a, [*patch, tile.k]) if patches else a,
        w=filters(tile.n), w_extra=filters(tile.extra), H=height, W=width, C=channels, OH=out_height, OW=out_width,
        stride=stride, padding=padding, TALL=tall, WIDE=wide, BM=tile.m, PATCHES=patches, BULK=bulk,
        log_lines=patch[1].bit_length() - 1, log_columns=patch[2].bit_length() - 1,
    )  # fmt: skip
    return out


@triton.jit(
    do_not_specialize=["M", "H", "W", "OH", "OW", "stride", "padding", "log_lines", "log_columns", "run", "sample_rows"]
)
def conv2d_tiles(
    a: Value, w: Value, w_extra: Value, out: Value, M: Value, N: Value, H: Value, W: Value, C: Value,
    OH: Value, OW: Value, stride: Value, padding: Value, w_scale: Value, x_scale: Value, run: Value, bias: Value,
    shift: Value, sample_rows: Value, shift_stride: Value, residual: Value, TALL: tl.constexpr, WIDE: tl.constexpr,
    out_map: Value, out_extra: Value, residual_map: Value, residual_extra: Value,
    BM: tl.constexpr, BN: tl.constexpr, EXTRA: tl.constexpr, BK: tl.constexpr, EARLY: tl.constexpr,
    log_lines: Value, log_columns: Value, PATCHES: tl.constexpr, INT8: tl.constexpr, BULK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's rows are a patch of the pictures, which the bulk copy engine pads, or else a run of pixels."""
    SUM: tl.constexpr = tl.int32 if INT8 else tl.float32
    across = tl.cdiv(N, BN + EXTRA)
    tile, left, i = tl.program_id(0) // across, tl.program_id(0) % across * (BN + EXTRA), tl.arange(0, BM)
    if PATCHES:
        lines, columns = ((OH - 1) >> log_lines) + 1, ((OW - 1) >> log_columns) + 1
        b0 = tile // (lines * columns) * (BM >> (log_lines + log_columns))
        h0, w0 = (tile // columns % lines) << log_lines, (tile % columns) << log_columns
        oh, ow = h0 + ((i >> log_columns) & ((1 << log_lines) - 1)), w0 + (i & ((1 << log_columns) - 1))
        row = ((b0 + (i >> (log_lines + log_columns))) * OH + oh) * OW + ow
        live = (row < M) & (oh < OH) & (ow < OW)
    else:
        row = tile * BM + i
        live = row < M
        b0, h0, w0 = row // (OH * OW), row // OW % OH * stride, row % OW * stride
        corner = a + ((b0 * H + h0) * W + w0).to(tl.int64) * C

    acc, extra = tl.zeros((BM, BN), SUM), tl.zeros((BM, EXTRA if EXTRA else 16), SUM)
    first, last = k_range(TALL * WIDE * tl.cdiv(C, BK))
    n, n_extra = left + tl.arange(0, BN), left + BN + tl.arange(0, extra.shape[1])
    await_inputs(OVERLAP)
    if OVERLAP == 3:
        admit_next(1)
    scaling, adding = (w_scale, x_scale, run, bias), (shift, sample_rows, shift_stride, residual)
    terms = load_terms(row, live, n, n_extra, N, scaling, adding) if EARLY else None
    for step in range(first, last):
        tap, c = step % (TALL * WIDE), step // (TALL * WIDE) * BK
        dh, dw = tap // WIDE - padding, tap % WIDE - padding
        if PATCHES:
            x = a.load([b0, h0 + dh, w0 + dw, c]).reshape(BM, BK)
        else:
            inside = live & (h0 + dh >= 0) & (h0 + dh < H) & (w0 + dw >= 0) & (w0 + dw < W)
            channel = c + tl.arange(0, BK)
            at = (corner + (dh * W + dw) * C)[:, None] + channel[None, :]
            x = tl.load(at, inside[:, None] & (channel < C)[None, :], 0.0)
        # Past a tap's last channel these read the next tap's weights, which meet the zeros in `x`.
        y = load_rows(w, left, tap * C + c, N, TALL * WIDE * C, BN, BK, BULK)
        if EXTRA:
            z = load_rows(w_extra, left + BN, tap * C + c, N, TALL * WIDE * C, EXTRA, BK, BULK)
        acc = tl.dot(x, y.T, acc, out_dtype=SUM)
        if EXTRA:
            extra = tl.dot(x, z.T, extra, out_dtype=SUM)
    admit_next(OVERLAP)

    finish(acc, extra, terms, row, live, n, n_extra, out, M, N, scaling, adding, (out_map, out_extra, residual_map, residual_extra), (b0, h0, w0), left, EXTRA)
