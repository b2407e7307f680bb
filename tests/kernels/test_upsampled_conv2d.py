import pytest

from onediff_sd.kernels import upsampled_conv2d as module
from onediff_sd.kernels.upsampled_conv2d import reference, upsampled_conv2d
from tests.kernels.common import DTYPES, assert_matches, operands, randn


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "size"), [((2, 5, 9, 24), None), ((1, 1, 1, 8), [2, 2]), ((1, 4, 4, 8), [7, 8])])
def test_phases_equal_the_convolution_of_the_large_image(loads, monkeypatch, dtype, shape, size):
    monkeypatch.setattr(module, "MIN_PHASE", 0)
    x, weight = operands(shape, (40, shape[-1], 3, 3), None, runs=1, dtype=dtype)
    bias = randn(40, dtype=dtype)
    assert_matches(upsampled_conv2d(x, size, weight, bias), reference(x, size, weight, bias))
