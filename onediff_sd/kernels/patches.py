"""Where a convolution's tile lies: a patch of pixels, which TMA loads shifted by each tap and pads with zeros."""

from __future__ import annotations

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


VARYING_GEOMETRY = [f"geometry.{size}" for size in Geometry._fields]


@jit
def patch_corner(patch: Value, geometry: Geometry, PIXELS: tl.constexpr) -> Value:
    """Its first sample, line and column."""
    log_height = geometry.log_patch_height
    log_width = geometry.log_patch_width
    down = ((geometry.out_height - 1) >> log_height) + 1
    across = ((geometry.out_width - 1) >> log_width) + 1
    sample = patch // across // down * (PIXELS >> (log_height + log_width))
    return sample, (patch // across % down) << log_height, (patch % across) << log_width


@jit
def patch_rows(corner: Value, pixels: Value, geometry: Geometry, M: Value) -> Value:
    """The output's rows for these of a patch's pixels, and whether each exists."""
    log_height = geometry.log_patch_height
    log_width = geometry.log_patch_width
    samples = corner[0] + (pixels >> (log_height + log_width))
    lines = corner[1] + ((pixels >> log_width) & ((1 << log_height) - 1))
    columns = corner[2] + (pixels & ((1 << log_width) - 1))
    rows = (samples * geometry.out_height + lines) * geometry.out_width + columns
    return rows, (rows < M) & (lines < geometry.out_height) & (columns < geometry.out_width)
