import pytest
import torch

from onediff_sd.kernels import upsampled_conv2d as module
from onediff_sd.kernels.upsampled_conv2d import reference, upsampled_conv2d
from tests.kernels.common import DEVICE, DTYPES, assert_matches, operands, randn


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("band", [1, 2, 100])
@pytest.mark.parametrize(("shape", "size"), [((3, 5, 9, 24), None), ((1, 1, 1, 8), [2, 2]), ((1, 4, 4, 8), [7, 8])])
def test_it_equals_the_convolution_of_the_large_image(monkeypatch, dtype, band, shape, size):
    monkeypatch.setattr(module, "MAX_PRODUCTS", band * 9 * shape[2] * 70)
    x, weight = operands(shape, (70, shape[-1], 3, 3), None, runs=1, dtype=dtype)
    bias = randn(70, dtype=dtype) if band > 1 else None
    assert_matches(upsampled_conv2d(x, size, weight, bias), reference(x, size, weight, bias))


def test_products_past_float16_that_cancel():
    x = torch.full((1, 3, 3, 8), 2e4, device=DEVICE).half()
    weight = torch.zeros(8, 8, 3, 3).to(x)
    weight[..., 1, :] = torch.tensor([1, -2, 1])
    assert not upsampled_conv2d(x, None, weight, None)[:, :, 1:-1].any()
