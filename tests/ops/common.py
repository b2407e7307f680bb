"""Kernels run on the GPU where there is one, and otherwise under Triton's interpreter."""

import pytest
import torch

from onediff_sd.ops.int8 import Int8Weight, Quantized

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter cannot compute in bfloat16.
DTYPES = [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
RANGES = [None, "static", "measured"]


def randn(*shape, dtype=torch.float16):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def consumer(channels, ranges):
    """An 8-bit layer that reads so many channels."""
    if ranges is None:
        return None
    gain = (torch.rand(channels, device=DEVICE) + 0.5) * 30
    return Int8Weight.from_float(randn(8, channels), gain, static=ranges == "static")


def operands(x_shape, weight_shape, ranges, runs, dtype=torch.float16):
    x, weight = randn(*x_shape, dtype=dtype), randn(*weight_shape, dtype=dtype)
    weight /= weight[0].numel() ** 0.5
    if ranges is None:
        return x, weight
    gain = (torch.rand(x_shape[-1], device=DEVICE) + 0.5) * 30
    scale = None if ranges == "static" else torch.rand(runs, device=DEVICE) + 0.5
    values = (x * gain).round().clamp(-127, 127).to(torch.int8)
    return Quantized(values, scale, dtype), Int8Weight.from_float(weight, gain, ranges == "static")


def assert_matches(actual, expected):
    """Floats agree to their rounding; integers differ only where a value sat on a rounding edge."""
    assert type(actual) is type(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if isinstance(expected, torch.Tensor):
        tolerance = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}[expected.dtype]
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
        return
    torch.testing.assert_close(actual.scale, expected.scale, rtol=5e-3, atol=0)
    apart = (actual.values.int() - expected.values.int()).abs()
    assert apart.max() <= 1
    assert apart.float().mean() < 0.03
