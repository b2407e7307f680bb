"""A channels-last convolution as an implicit GEMM, with its bias, time embedding and residual."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from onediff_sd.kernels import thin_conv2d, tiles
from onediff_sd.kernels.epilogue import (
    VARYING,
    Accumulator,
    Epilogue,
    Output,
    Region,
    finish,
    load_addend,
    load_terms,
    rescaled,
)
from onediff_sd.kernels.gemm import (
    CONSUMER_ROWS,
    PERSISTENT_SIDE,
    cooperates,
    epilogue_of,
    launch_gemm,
    load_rows,
    persists,
    row_source,
    split_range,
)
from onediff_sd.kernels.int8 import Activation, Quantized, Weight, values_of
from onediff_sd.kernels.jit.gpu import gpu_of
from onediff_sd.kernels.jit.language import INTERPRETED, Value, jit, tl
from onediff_sd.kernels.jit.launch import dense, empty, stepping, tma_descriptor
from onediff_sd.kernels.jit.op import op
from onediff_sd.kernels.patches import VARYING_GEOMETRY, Geometry, input_corner, patch_corner, patch_rows

aten = torch.ops.aten

MAX_TMA_STRIDE = 8
SHORT_STEPS = (32, 64)  # bytes; for a latent or an image, most of a longer one would be padding
# From so many pixels in a sample, the SMs would queue for the few lines of L2 that hold its addend.
SHIFT_PIXELS = 4096


def reference(
    x: Activation,
    weight: Weight,
    bias: Tensor | None,
    stride: int,
    padding: int,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`x` is [batch, height, width, channels], `weight` is shaped as Conv2d's, and `shift` is [batch, 1, 1, out]."""
    pixels = x.centered() if isinstance(x, Quantized) else x.float()
    planes = pixels.contiguous().movedim(-1, 1)
    sums = aten.conv2d(planes, values_of(weight).float(), None, [stride] * 2, [_still_to_pad(x, padding)] * 2)
    y = rescaled(sums.movedim(1, -1), x, weight, bias).to(x.dtype)
    y = y if shift is None else y + shift
    return y if residual is None else y + residual.reshape(y.shape)


@op(reference)
def conv2d(
    x: Activation,
    weight: Weight,
    bias: Tensor | None,
    stride: int,
    padding: int,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    if values_of(x).dtype == torch.float32:
        return reference(x, weight, bias, stride, padding, shift, residual)
    padding = _still_to_pad(x, padding)
    outputs, _, *taps = values_of(weight).shape
    sides = [(side + 2 * padding - tap) // stride + 1 for side, tap in zip(x.shape[1:3], taps)]
    out = empty((x.shape[0], *sides, outputs), x.dtype, x.device)
    if isinstance(x, Tensor) and isinstance(weight, Tensor):
        if shift is None and residual is None and stride == 1 and thin_conv2d.suits(weight):
            return thin_conv2d.convolve(x, weight, bias, padding, out)
        x, weight, padding = _widened_for_tma(x, weight, padding)
    addend = residual if shift is None else shift  # the kernel adds one tensor
    _convolve(x, weight, epilogue_of(x, weight, out, bias, addend), out, stride, padding)
    return out if shift is None or residual is None else out + residual.reshape(out.shape)


def _widened_for_tma(x: Tensor, weight: Tensor, padding: int) -> tuple[Tensor, Tensor, int]:
    """A latent or an image gets channels of zeros. Loaded one by one, its few would take several times as long.

    That copy takes its border too, so that a line's taps can be loaded as one. Returns the padding that is left.
    """
    missing = -x.shape[-1] % 8
    if not (missing and gpu_of(x.device).hopper):
        return x, weight, padding
    weight = aten.pad(weight.movedim(1, -1), (0, missing)).movedim(-1, 1)
    return aten.pad(x, (0, missing, *[padding] * 4)), weight, 0


def _still_to_pad(x: Activation, padding: int) -> int:
    return padding - x.padding if isinstance(x, Quantized) else padding


def _loads_by_tma(x: Activation) -> bool:
    return gpu_of(x.device).hopper and x.shape[-1] * values_of(x).element_size() % 16 == 0


def _with_taps_in_line(pixels: Tensor, filters: Tensor) -> tuple[Tensor, Tensor]:
    """A line's taps as the channels of one, since they follow each other in memory. Fewer steps are then ragged."""
    batch, height, width, channels = pixels.shape
    wide = filters.shape[2]
    strides = (height * width * channels, width * channels, channels, 1)
    overlapping = pixels.as_strided((batch, height, width - wide + 1, wide * channels), strides)
    return overlapping, filters.flatten(2).unsqueeze(2)


def _for_patches(epilogue: Epilogue, patch: Sequence[int], samples: int) -> Epilogue:
    """Where each patch lies in one sample, that sample's addend can join the bias."""
    if patch[0] > 1 or epilogue.rows_per_addend < SHIFT_PIXELS or len(epilogue.addend) != samples:
        return epilogue
    return epilogue._replace(addend=None, shift=epilogue.addend, samples=samples)


def _convolve(x: Activation, weight: Weight, epilogue: Epilogue, out: Tensor, stride: int, padding: int) -> None:
    pixels = dense(values_of(x))
    filters = dense(values_of(weight).movedim(1, -1))
    tma = _loads_by_tma(x)
    by_patches = tma and stride <= (1 if INTERPRETED else MAX_TMA_STRIDE)
    if by_patches and stride == 1 and padding == 0:
        pixels, filters = _with_taps_in_line(pixels, filters)
    outputs, tall, wide, channels = filters.shape
    shape = tuple(out.shape[:3]) if by_patches else (math.prod(out.shape[:3]),)
    gemm = tiles.Gemm(shape, outputs, channels * pixels.element_size(), tall * wide)
    sizes = (*pixels.shape[1:3], *out.shape[1:3], stride, padding)
    if by_patches and gemm.depth > SHORT_STEPS[-1] and persists(gpu_of(x.device), gemm, pixels, out):
        from onediff_sd.kernels.persistent_gemm import launch_persistent  # only these need Gluon

        patch = tiles.block(PERSISTENT_SIDE, shape)
        epilogue = _for_patches(epilogue, patch, len(out))
        launch_persistent(pixels, filters, gemm, epilogue, out, Geometry.of(sizes, patch))
    else:
        _convolve_by_tiles(pixels, filters, gemm, sizes, epilogue, out, tma)


def _convolve_by_tiles(
    pixels: Tensor, filters: Tensor, gemm: tiles.Gemm, sizes: Sequence[int], epilogue: Epilogue, out: Tensor, tma: bool
) -> None:
    """With a program for each tile. `sizes` are for `Geometry.of`."""
    gpu = gpu_of(out.device)
    tile = tiles.choose(gpu, gemm)
    if gemm.depth <= SHORT_STEPS[-1]:
        tile = tile._replace(k=min(step for step in SHORT_STEPS if step >= gemm.depth), splits=1)
    by_patches = len(gemm.shape) > 1
    cooperative = by_patches and cooperates(gpu, gemm, tile, pixels, out)
    patch = tiles.block(CONSUMER_ROWS if cooperative else tile.m, gemm.shape) if by_patches else (1, 1, 1)
    geometry = Geometry.of(sizes, patch)
    if by_patches and tile.splits == 1:
        epilogue = _for_patches(epilogue, patch, len(out))
    if cooperative:
        from onediff_sd.kernels.cooperative_gemm import launch_cooperative

        launch_cooperative(pixels, filters, gemm, tile, epilogue, out, geometry=geometry)
        return
    _, tall, wide, channels = filters.shape
    block = [*patch, tile.k // pixels.element_size()]
    launch_gemm(
        conv2d_gemm,
        gemm,
        tile,
        pixels.dtype,
        epilogue,
        out,
        tma_output=by_patches,
        x=stepping(tma_descriptor(pixels, block), geometry.stride) if by_patches else pixels,
        weight=row_source(filters.flatten(1), tile.n, tile, tma),
        extra_weight=row_source(filters.flatten(1), tile.extra, tile, tma),
        C=channels,
        geometry=geometry,
        TALL=tall,
        WIDE=wide,
        PATCHES=by_patches,
        TMA=tma,
    )


@jit(do_not_specialize=[*VARYING, *VARYING_GEOMETRY])
def conv2d_gemm(
    x: Value,
    weight: Value,
    extra_weight: Value,
    C: Value,
    geometry: Geometry,
    epilogue: Epilogue,
    output: Output,
    TALL: tl.constexpr,
    WIDE: tl.constexpr,
    PATCHES: tl.constexpr,
    TMA: tl.constexpr,
    INT8: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EXTRA_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRELOAD: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> None:
    """A GEMM whose M is the output's pixels and whose K is the TALL x WIDE taps of C channels.

    Tiles are as in `linear_gemm`. With PATCHES, a tile's rows are a patch of the images, which TMA loads
    shifted by each tap and pads with zeros. Otherwise they are a run of pixels, loaded through pointers.
    """
    SUM: tl.constexpr = tl.int32 if INT8 else tl.float32
    TAPS: tl.constexpr = TALL * WIDE
    N = output.N
    across = tl.cdiv(N, BLOCK_N + EXTRA_N)
    tile = tl.program_id(0) // across
    left = tl.program_id(0) % across * (BLOCK_N + EXTRA_N)
    if PATCHES:
        sample, line, column = patch_corner(tile, geometry, BLOCK_M)
        rows, live = patch_rows((sample, line, column), tl.arange(0, BLOCK_M), geometry, output.M)
    else:  # each row has a place of its own in the input
        rows = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        live = rows < output.M
        sample = rows // (geometry.out_height * geometry.out_width)
        line = rows // geometry.out_width % geometry.out_height * geometry.stride
        column = rows % geometry.out_width * geometry.stride
        pixel = x + ((sample.to(tl.int64) * geometry.height + line) * geometry.width + column) * C

    acc = tl.zeros((BLOCK_M, BLOCK_N), SUM)
    extra_acc = tl.zeros((BLOCK_M, EXTRA_N if EXTRA_N else 16), SUM)  # optimized away if there is none
    region = Region(rows, live, left + tl.arange(0, BLOCK_N), N, (sample, line, column, left))
    extra_left = left + BLOCK_N
    extra_columns = extra_left + tl.arange(0, extra_acc.shape[1])
    extra_region = Region(rows, live, extra_columns, N, (sample, line, column, extra_left))
    terms = load_terms(region, epilogue)
    extra_terms = load_terms(extra_region, epilogue)
    addend = load_addend(region, epilogue) if PRELOAD else None
    extra_addend = load_addend(extra_region, epilogue) if PRELOAD else None

    first, last = split_range(TAPS * tl.cdiv(C, BLOCK_K))
    for step in range(first, last):
        tap = step % TAPS
        channel = step // TAPS * BLOCK_K
        if PATCHES:
            place = input_corner((sample, line, column), tap, channel, geometry, WIDE)
            a = x.load(place).reshape(BLOCK_M, BLOCK_K)
        else:
            dy = tap // WIDE - geometry.padding
            dx = tap % WIDE - geometry.padding
            inside = live & (line + dy >= 0) & (line + dy < geometry.height)
            inside &= (column + dx >= 0) & (column + dx < geometry.width)
            channels = channel + tl.arange(0, BLOCK_K)
            pointers = (pixel + (dy * geometry.width + dx) * C)[:, None] + channels[None, :]
            a = tl.load(pointers, inside[:, None] & (channels < C)[None, :], 0.0)
        # Past a tap's last channel these read the next tap's weights, which meet the zeros in `a`.
        k = tap * C + channel
        b = load_rows(weight, left, k, N, TAPS * C, BLOCK_N, BLOCK_K, TMA)
        if EXTRA_N:
            extra_b = load_rows(extra_weight, extra_left, k, N, TAPS * C, EXTRA_N, BLOCK_K, TMA)
            extra_acc = tl.dot(a, extra_b.T, extra_acc, out_dtype=SUM)
        acc = tl.dot(a, b.T, acc, out_dtype=SUM)

    main = Accumulator(acc, region, terms, addend)
    extra = Accumulator(extra_acc, extra_region, extra_terms, extra_addend)
    finish(main, extra, epilogue, output, EXTRA_N, SPLIT_K)
