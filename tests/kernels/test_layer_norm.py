import pytest
import torch
import torch.nn.functional as F

from onediff_sd.kernels.layer_norm import layer_norm, reference
from tests.kernels.common import DTYPES, RANGES, assert_matches, consumer, randn


@pytest.mark.parametrize("ranges", RANGES)
@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (2, 77, 320), (5, 64), (9, 1000)])
def test_awkward_shapes(ranges, shape):
    arguments = (randn(*shape) + 3, randn(shape[-1]), randn(shape[-1]), 1e-5, consumer(shape[-1], ranges))
    assert_matches(layer_norm(*arguments), reference(*arguments))


@pytest.mark.parametrize("ranges", RANGES)
@pytest.mark.parametrize("channels", [48, 3072])
def test_a_weight_and_a_bias_for_each_sample(ranges, channels):
    arguments = (randn(3, 5, channels), *randn(3, 1, 2 * channels).chunk(2, -1), 1e-6, consumer(channels, ranges))
    for plus_one in (False, True):
        assert_matches(layer_norm(*arguments, plus_one=plus_one), reference(*arguments, plus_one=plus_one))


@pytest.mark.parametrize("ranges", RANGES)
def test_a_residual_added_first(ranges):
    arguments = (randn(2, 7, 320), randn(320), randn(320), 1e-5, consumer(320, ranges), randn(2, 7, 320))
    (result, total), (expected, exact) = layer_norm(*arguments), reference(*arguments)
    assert_matches(result, expected)
    assert torch.equal(total, exact)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_gate_for_each_sample_and_a_weight_for_all(dtype):
    (x, skip), gate = randn(2, 3, 5, 320, dtype=dtype), randn(3, 1, 320, dtype=torch.float32)
    arguments = (x, randn(320), randn(320), 1e-5, None, skip, gate)
    for actual, expected in zip(layer_norm(*arguments), reference(*arguments), strict=True):
        assert_matches(actual, expected)


@pytest.mark.parametrize("ranges", RANGES)
@pytest.mark.parametrize("centered", [True, False])
def test_without_a_weight_or_a_bias(ranges, centered):
    for weight, bias in ((None, None), (randn(100), None), (None, randn(100))):
        arguments = (randn(2, 7, 100) + 1, weight, bias, 1e-5, consumer(100, ranges))
        assert_matches(layer_norm(*arguments, centered=centered), reference(*arguments, centered=centered))


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float32])
def test_a_transposed_input(dtype):
    arguments = (randn(48, 11, dtype=dtype).T, randn(48, dtype=dtype), randn(48, dtype=dtype), 1e-5)
    assert_matches(layer_norm(*arguments), reference(*arguments))


def test_variance_survives_a_large_mean():
    x = randn(4, 320, dtype=torch.float32) + 1e4
    ones = torch.ones_like(x[0])
    exact = F.layer_norm(x.double(), (320,))
    torch.testing.assert_close(layer_norm(x, ones, 0 * ones, 1e-5).double(), exact, rtol=0, atol=5e-3)
