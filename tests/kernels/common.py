"""Kernels run on the GPU where there is one, and otherwise under Triton's interpreter."""

import pytest
import torch

from onediff_sd.kernels import tiles
from onediff_sd.kernels.int8 import FP8, Int8Weight, Quantized, rounded
from onediff_sd.kernels.jit.gpu import gpu_of, has_gluon

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter cannot compute in bfloat16.
DTYPES = [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
# The interpreter rounds to FP8 wrongly where the mantissa carries.
RANGES = [None, "static", "measured", pytest.param("fp8", marks=pytest.mark.gpu)]
FORMATS = {"static": torch.int8, "measured": torch.int8, "fp8": FP8}


def randn(*shape, dtype=torch.float16):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def tables(samples, tokens, period):
    return dict(zip(("cos", "sin"), randn(2, samples, tokens, 1, period, dtype=torch.float32)))


def consumer(channels, ranges, taps=()):
    """An 8-bit layer that reads so many channels."""
    if ranges is None:
        return None
    gain = (torch.rand(channels, device=DEVICE) + 0.5) * 30
    return Int8Weight.from_float(randn(8, channels, *taps), gain, ranges != "measured", FORMATS[ranges])


def operands(x_shape, weight_shape, ranges, runs, dtype=torch.float16):
    x = randn(*x_shape, dtype=dtype)
    weight = randn(*weight_shape, dtype=dtype)
    weight /= weight[0].numel() ** 0.5
    if ranges is None:
        return x, weight
    gain = (torch.rand(x_shape[-1], device=DEVICE) + 0.5) * 30
    scale = torch.rand(runs, device=DEVICE) + 0.5 if ranges == "measured" else None
    values = rounded(x * gain, FORMATS[ranges])
    return Quantized(values, scale, dtype), Int8Weight.from_float(weight, gain, ranges != "measured", FORMATS[ranges])


def assert_matches(actual, expected, ranges=None):
    """Floats agree to their rounding; integers differ only where a value sat on a rounding edge."""
    assert type(actual) is type(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if isinstance(expected, torch.Tensor):
        tolerance = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}[expected.dtype]
        tolerance = max(tolerance, 1e-2) if ranges == "fp8" else tolerance  # its tensor cores keep 14 bits of a sum
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
        return
    assert actual.padding == expected.padding
    if expected.zero is not None:
        assert_within_a_step(actual, expected)
        return
    torch.testing.assert_close(actual.scale, expected.scale, rtol=5e-3, atol=0)
    apart = (actual.values.float() - expected.values.float()).abs()
    step = (expected.values.float().abs() / 8).clamp_min(0.1) if expected.values.dtype == FP8 else 1
    assert (apart <= step).all()
    assert (apart > 0).float().mean() < 0.05


def assert_within_a_step(actual, expected):
    """For a zero point. A GroupNorm's range is a bound from its input's extremes, which can be a little wider."""
    widening = actual.scale / expected.scale
    assert ((widening > 0.995) & (widening < 1.05)).all()
    apart = (actual.dequantize() - expected.dequantize()).abs().flatten(1).amax(1)
    assert (apart <= 1.1 * actual.scale).all()
    if border := expected.padding:
        steps = actual.centered()
        steps[:, border:-border, border:-border] = 0
        assert not steps.any()


def every_tile(on_hopper):
    """Runs a test on these tiles and on the other cards', each with its card's `loads`."""
    pairs = [*((90, tile) for tile in on_hopper), *((86, tile) for tile in tiles.OTHERS)]
    return pytest.mark.parametrize(("loads", "tile"), pairs, indirect=["loads"], ids=str)


# Gluon cannot be interpreted. Without such a GPU, `jit/test_build.py` compiles its kernels.
ON_HOPPER = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        DEVICE == "cuda" and not has_gluon(gpu_of(torch.device(DEVICE))), reason="needs Gluon on Hopper"
    ),
]
