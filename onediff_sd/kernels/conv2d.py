"""A channels-last convolution as an implicit matrix product, with its bias, time embedding and residual."""

import math
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from onediff_sd.kernels import tiles
from onediff_sd.kernels.epilogue import as_rows, finish, k_range, launch_product, load_terms, rescaled
from onediff_sd.kernels.int8 import Int8Weight, Quantized, values_of
from onediff_sd.kernels.jit.launch import Value, dense, empty, gpu_of, in_blocks, op
from onediff_sd.kernels.linear import load_rows, rows_source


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
    if values_of(x).dtype == torch.float32:
        return reference(x, weight, bias, stride, padding, shift, residual)
    outputs, _, *taps = values_of(weight).shape
    sides = [(side + 2 * padding - tap) // stride + 1 for side, tap in zip(x.shape[1:3], taps)]
    out = empty((x.shape[0], *sides, outputs), x.dtype, x.device)
    addend = as_rows(residual if shift is None else shift, outputs)  # the kernel adds one tensor
    convolve(x, weight, out, stride, (padding, padding), bias=bias, addend=addend)
    return out if shift is None or residual is None else out + residual.reshape(out.shape)


def loads_in_bulk(x: Tensor | Quantized) -> bool:
    return gpu_of(x.device).hopper and x.shape[-1] * values_of(x).element_size() % 16 == 0


def convolve(
    x: Tensor | Quantized, weight: Tensor | Int8Weight, out: Tensor, stride: int, padding: tuple[int, int], **terms: Any
) -> None:
    """`padding` is that above and to the left. `out` may have gaps if `x` loads in bulk and the stride is 1."""
    a, w, bulk = dense(values_of(x)), dense(values_of(weight).movedim(1, -1)), loads_in_bulk(x)
    (_, height, width, channels), (outputs, tall, wide, _), size = a.shape, w.shape, a.element_size()
    patches = bulk and stride == 1
    shape = tuple(out.shape[:3]) if patches else (math.prod(out.shape[:3]),)
    product = tiles.Product(shape, outputs, channels * size, tall * wide, splittable=out.is_contiguous())
    tile = tiles.choose(gpu_of(a.device), product)
    if channels * size <= 32:  # a latent or an image: most of a longer step would be padding
        tile = tile._replace(k=32, splits=1)
    patch = tiles.block(tile.m, shape) if patches else (1, 1, 1)
    launch_product(
        conv2d_tiles, product, tile, x, weight, out=out, bulk_out=patches, **terms,
        a=in_blocks(a, [*patch, tile.k // size]) if patches else a,
        w=rows_source(w.flatten(1), tile.n, tile, bulk), w_extra=rows_source(w.flatten(1), tile.extra, tile, bulk),
        H=height, W=width, C=channels, OH=out.shape[1], OW=out.shape[2], stride=stride, above=padding[0],
        before=padding[1], log_lines=patch[1].bit_length() - 1, log_columns=patch[2].bit_length() - 1,
        TALL=tall, WIDE=wide, PATCHES=patches, BULK=bulk,
    )  # fmt: skip


SIZES = ["M", "H", "W", "OH", "OW", "stride", "above", "before", "log_lines", "log_columns", "run", "addend_rows"]


@triton.jit(do_not_specialize=SIZES)
def conv2d_tiles(
    a: Value, w: Value, w_extra: Value, out: Value, M: Value, N: Value, H: Value, W: Value, C: Value,
    OH: Value, OW: Value, stride: Value, above: Value, before: Value, log_lines: Value, log_columns: Value,
    w_scale: Value, x_scale: Value, run: Value, bias: Value, biases: Value,
    addend: Value, addend_rows: Value, addend_stride: Value,
    out_map: Value, out_extra: Value, addend_map: Value, addend_extra: Value,
    TALL: tl.constexpr, WIDE: tl.constexpr, PATCHES: tl.constexpr, BULK: tl.constexpr, INT8: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, EXTRA: tl.constexpr, BK: tl.constexpr, EARLY: tl.constexpr, SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's rows are a patch of the images, which the bulk copy engine pads, or else a run of pixels."""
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
        pixel = a + ((b0.to(tl.int64) * H + h0) * W + w0) * C

    acc, extra = tl.zeros((BM, BN), SUM), tl.zeros((BM, EXTRA if EXTRA else 16), SUM)
    where, beside = (row, live, left + tl.arange(0, BN), N), (row, live, left + BN + tl.arange(0, extra.shape[1]), N)
    scaling, adding = (w_scale, x_scale, run, bias, biases), (addend, addend_rows, addend_stride)
    terms = load_terms(where, beside, scaling, adding) if EARLY else None
    first, last = k_range(TALL * WIDE * tl.cdiv(C, BK))
    for step in range(first, last):
        tap, c = step % (TALL * WIDE), step // (TALL * WIDE) * BK
        dh, dw = tap // WIDE - above, tap % WIDE - before
        if PATCHES:
            x = a.load([b0, h0 + dh, w0 + dw, c]).reshape(BM, BK)
        else:
            inside = live & (h0 + dh >= 0) & (h0 + dh < H) & (w0 + dw >= 0) & (w0 + dw < W)
            channel = c + tl.arange(0, BK)
            at = (pixel + (dh * W + dw) * C)[:, None] + channel[None, :]
            x = tl.load(at, inside[:, None] & (channel < C)[None, :], 0.0)
        # Past a tap's last channel these read the next tap's weights, which meet the zeros in `x`.
        y = load_rows(w, left, tap * C + c, N, TALL * WIDE * C, BN, BK, BULK)
        if EXTRA:
            z = load_rows(w_extra, left + BN, tap * C + c, N, TALL * WIDE * C, EXTRA, BK, BULK)
            extra = tl.dot(x, z.T, extra, out_dtype=SUM)
        acc = tl.dot(x, y.T, acc, out_dtype=SUM)
    maps = (out_map, out_extra, addend_map, addend_extra)
    finish(acc, extra, where, beside, terms, scaling, adding, out, M, maps, (b0, h0, w0), left, EXTRA, SPLIT)
