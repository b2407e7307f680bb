"""Where a convolution's tile lies: a patch of pixels, which TMA loads shifted by each tap and pads with zeros.

With NO_GEOMETRY, a patch is a run of a matrix's rows, so that one kernel can be a linear layer too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onediff_sd.kernels.jit.language import Value, jit, tl


class Geometry(NamedTuple):
    """A kernel's argument: a convolution's sizes, in pixels."""

    height: Value
    width: Value
    out_height: Value
    out_width: Value
    stride: Value
    padding: Value
    log_patch_height: Value  # a patch's sides are powers of two
    log_patch_width: Value

    @classmethod
    def of(cls, sizes: Sequence[int], patch: Sequence[int]) -> Geometry:
        """`sizes` are the first six fields, and `patch` is [samples, lines, columns]."""
        return cls._make([*sizes, *(side.bit_length() - 1 for side in patch[1:])])


NO_GEOMETRY = Geometry._make([None] * len(Geometry._fields))
VARYING_GEOMETRY = [f"geometry.{size}" for size in Geometry._fields]


@jit
def patch_corner(patch: Value, geometry: Geometry, PIXELS: tl.constexpr) -> Value:
    """Its first sample, line and column, or its first row."""
    if geometry.height is None:
        corner: Value = (patch * PIXELS,)
    else:
        log_height = geometry.log_patch_height
        log_width = geometry.log_patch_width
        down = ((geometry.out_height - 1) >> log_height) + 1
        across = ((geometry.out_width - 1) >> log_width) + 1
        sample = patch // across // down * (PIXELS >> (log_height + log_width))
        corner = (sample, (patch // across % down) << log_height, (patch % across) << log_width)
    return corner


@jit
def input_corner(corner: Value, tap: Value, channel: Value, geometry: Geometry, WIDE: tl.constexpr) -> Value:
    """Where one tap of a patch reads, in the input descriptor's coordinates. The taps lie WIDE to a line."""
    if geometry.height is None:
        place: Value = (corner[0], channel)
    else:
        line = corner[1] * geometry.stride + tap // WIDE - geometry.padding
        column = corner[2] * geometry.stride + tap % WIDE - geometry.padding
        place = (corner[0], line, column, channel)
    return place


@jit
def patch_rows(corner: Value, pixels: Value, geometry: Geometry, M: Value) -> Value:
    """The output's rows for these of a patch's pixels, and whether each exists."""
    if geometry.height is None:
        rows = corner[0] + pixels
        live = rows < M
    else:
        log_height = geometry.log_patch_height
        log_width = geometry.log_patch_width
        samples = corner[0] + (pixels >> (log_height + log_width))
        lines = corner[1] + ((pixels >> log_width) & ((1 << log_height) - 1))
        columns = corner[2] + (pixels & ((1 << log_width) - 1))
        rows = (samples * geometry.out_height + lines) * geometry.out_width + columns
        live = (rows < M) & (lines < geometry.out_height) & (columns < geometry.out_width)
    return rows, live
