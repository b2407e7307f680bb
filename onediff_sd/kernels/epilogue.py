"""The epilogue that all GEMMs share: from a tile's accumulators to the output.

    y = (acc - x_zero[row] * w_sums[column]) * x_scale[row] * w_scale[column] + bias[column] + shift[sample]
    out = gelu(y) * gate[sample] + addend[row]

Any term may be None, and then costs nothing. A tile may have two accumulators side by side, since
128 + 32 columns divide all of SD's widths, and Triton's blocks are powers of two.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from onediff_sd.kernels.int8 import Activation, Int8Weight, Weight, scale_of, times_runs
from onediff_sd.kernels.jit.language import Value, from_here, jit, tl


def rescaled(sums: Tensor, x: Activation, weight: Weight, bias: Tensor | None) -> Tensor:
    """The reference: a GEMM's float32 sums of the operands' values, times their scales, plus the bias."""
    if isinstance(weight, Int8Weight):
        sums = sums * weight.scale
    sums = times_runs(sums, scale_of(x))
    return sums if bias is None else sums + bias


class Epilogue(NamedTuple):
    """A kernel's argument: where the terms lie."""

    x_scale: Value = None
    x_zero: Value = None
    rows_per_scale: Value = 1  # or None for one, which saves a division but takes kernels of its own
    w_scale: Value = None
    w_sums: Value = None
    bias: Value = None
    has_bias: Value = 0  # a flag, since None would take kernels of its own
    gate: Value = None  # [samples, N]
    rows_per_gate: Value = 1
    gate_stride: Value = 0
    addend: Value = None  # a residual, or a convolution's time embedding
    rows_per_addend: Value = 1
    addend_stride: Value = 0
    shift: Value = None  # that embedding, in the addend's place, where each patch lies in one sample
    samples: Value = 0


class Output(NamedTuple):
    """A kernel's argument: the [M, N] output, and TMA descriptors for each accumulator where TMA fits."""

    pointer: Value
    M: Value
    N: Value
    tma: Value = None
    extra_tma: Value = None
    addend_tma: Value = None
    extra_addend_tma: Value = None


# The sizes that change with the image's, and so must not choose the machine code.
VARYING = [
    "output.M",
    "epilogue.rows_per_scale",
    "epilogue.has_bias",
    "epilogue.rows_per_gate",
    "epilogue.rows_per_addend",
    "epilogue.samples",
]


class Region(NamedTuple):
    """Inside a kernel: where one accumulator lies in the output."""

    rows: Value
    live: Value  # whether each row exists
    columns: Value
    N: Value
    corner: Value  # its first element, in the descriptors' coordinates


class Terms(NamedTuple):
    """Inside a kernel: a region's terms, for each row or column. One that is absent is a scalar."""

    x_scale: Value
    x_zero: Value
    w_scale: Value
    w_sums: Value
    bias: Value


@jit
def load_terms(region: Region, epilogue: Epilogue, left: Value = 0) -> Terms:
    """The region's columns count from the layer's output `left`. GEGLU's gates are its outputs from N on."""
    x_scale = tl.cast(1.0, tl.float32)
    w_scale = x_scale
    bias = 0 * x_scale
    x_zero = tl.cast(0, tl.int32)
    w_sums = x_zero
    run = region.rows if epilogue.rows_per_scale is None else region.rows // epilogue.rows_per_scale
    exists = region.columns < region.N
    if epilogue.x_scale is not None:
        x_scale = tl.load(epilogue.x_scale + run, region.live)
    if epilogue.x_zero is not None:
        x_zero = tl.load(epilogue.x_zero + run, region.live)
        w_sums = tl.load(epilogue.w_sums + left + region.columns, exists)
    if epilogue.w_scale is not None:
        w_scale = tl.load(epilogue.w_scale + left + region.columns, exists, 0.0)
    if epilogue.bias is not None:
        length = tl.where(epilogue.has_bias != 0, region.N, 0)
        bias = tl.load(epilogue.bias + left + region.columns, region.columns < length, 0.0)
    if epilogue.shift is not None:
        sample = region.corner[0]
        shift = epilogue.shift + sample * epilogue.addend_stride + left
        bias = bias.to(tl.float32) + tl.load(shift + region.columns, exists & (sample < epilogue.samples), 0.0)
    return Terms(x_scale, x_zero, w_scale, w_sums, bias)


@jit
def _along(term: Value, AXIS: tl.constexpr) -> Value:
    return term if len(term.shape) == 0 else tl.expand_dims(term, 1 - AXIS)


@jit
def rescale(acc: Value, terms: Terms) -> Value:
    centered = acc - _along(terms.x_zero, 0) * _along(terms.w_sums, 1)  # exact, in int32
    return centered.to(tl.float32) * _along(terms.x_scale, 0) * _along(terms.w_scale, 1) + _along(terms.bias, 1)


@jit
def arrived(terms: Terms) -> Terms:
    """Terms that were loaded before a main loop, after it."""
    return Terms(
        from_here(terms.x_scale),
        from_here(terms.x_zero),
        from_here(terms.w_scale),
        from_here(terms.w_sums),
        from_here(terms.bias),
    )


@jit
def _inside(region: Region) -> Value:
    return region.live[:, None] & (region.columns < region.N)[None, :]


@jit
def load_addend(region: Region, epilogue: Epilogue) -> Value:
    block = tl.cast(0.0, tl.float32)
    if epilogue.addend is not None:
        rows = (region.rows // epilogue.rows_per_addend).to(tl.int64)
        offsets = rows[:, None] * epilogue.addend_stride + region.columns[None, :]
        block = tl.load(epilogue.addend + offsets, _inside(region))
    return block


@jit
def activated(
    acc: Value, region: Region, terms: Terms, epilogue: Epilogue, out: Value, GELU: tl.constexpr, left: Value = 0
) -> Value:
    """A region's output, but for its addend. Its columns count from `left`."""
    y = rescale(acc, terms)
    if GELU:  # the form with tanh; (1 + tanh(u)) / 2 is sigmoid(2u)
        y = tl.fdiv(y, 1 + tl.exp2((-0.1029432396 * y * y - 2.3022081981) * y))
    if epilogue.gate is not None:
        samples = tl.where(region.live, region.rows // epilogue.rows_per_gate, 0)  # cheaper than masking each load
        starts = epilogue.gate + left + samples.to(tl.int64) * epilogue.gate_stride
        y *= tl.load(starts[:, None] + region.columns[None, :], (region.columns < region.N)[None, :])
    else:
        y = y.to(out.dtype.element_ty)  # PyTorch rounds a layer's result before it adds
    return y


@jit
def plus_addend(y: Value, region: Region, preloaded: Value, epilogue: Epilogue, addend_tma: Value) -> Value:
    if addend_tma is not None:
        y += addend_tma.load(region.corner).reshape(y.shape)
    elif epilogue.addend is not None:
        y += load_addend(region, epilogue) if preloaded is None else from_here(preloaded)
    return y


@jit
def store(y: Value, region: Region, out: Value, tma: Value) -> None:
    y = y.to(out.dtype.element_ty)
    if tma is not None:
        tma.store(region.corner, y.reshape(tma.block_shape))
    else:
        offsets = region.rows.to(tl.int64)[:, None] * region.N + region.columns[None, :]
        tl.store(out + offsets, y, _inside(region))


class Accumulator(NamedTuple):
    """Inside a kernel, after its main loop."""

    sums: Value
    region: Region
    terms: Terms  # loaded before that loop, which hides their wait
    addend: Value  # likewise if the tile has registers to spare, or None


@jit
def finish(
    main: Accumulator,
    extra: Accumulator,
    epilogue: Epilogue,
    output: Output,
    EXTRA_N: tl.constexpr,
    SPLIT_K: tl.constexpr,
    GELU: tl.constexpr = False,
) -> None:
    """Write a tile. With split-K that is its raw sums, into this split's own [M, N] of the output."""
    out = output.pointer
    if SPLIT_K:
        out += tl.program_id(1).to(tl.int64) * output.M * output.N
        y = main.sums
        extra_y = extra.sums
    else:
        # Both accumulators go through each stage together, so that their loads overlap.
        y = activated(main.sums, main.region, arrived(main.terms), epilogue, out, GELU)
        extra_y = activated(extra.sums, extra.region, arrived(extra.terms), epilogue, out, GELU)
        y = plus_addend(y, main.region, main.addend, epilogue, output.addend_tma)
        if EXTRA_N:
            extra_y = plus_addend(extra_y, extra.region, extra.addend, epilogue, output.extra_addend_tma)
    store(y, main.region, out, output.tma)
    if EXTRA_N:
        store(extra_y, extra.region, out, output.extra_tma)


@jit
def _gelu(x: Value) -> Value:
    # A fit of log2 of the normal distribution's tail: within 1e-6 of erf's result, for a third of the work.
    t = tl.abs(x)
    p = (((-4.968187074e-4 * t + 7.257746944e-3) * t - 5.228404860e-2) * t - 0.4594675306) * t - 1.1510401935
    return tl.maximum(x, 0.0) - t * tl.exp2(p * t - 1.0)


@jit
def opened(gates: Value, terms: Terms, region: Region, gain: Value, left: Value = 0) -> Value:
    """What GEGLU multiplies its values by. `gain` is that of the next layer, or None."""
    y = _gelu(rescale(gates, terms))
    if gain is not None:
        y *= tl.load(gain + left + region.columns, region.columns < region.N, 0.0)[None, :]
    return y
