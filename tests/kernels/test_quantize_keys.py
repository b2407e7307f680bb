import pytest
import torch

from onediff_sd.kernels.quantize_keys import quantize_keys, reference
from tests.kernels.common import DTYPES, randn


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("batch", "heads", "tokens"), [(1, 1, 1), (2, 3, 33), (1, 2, 128), (2, 1, 131)])
def test_slices_of_merged_projections(dtype, batch, heads, tokens):
    key = (randn(batch, tokens, 3, heads, 128, dtype=dtype) + randn(heads, 128, dtype=dtype))[:, :, 1].transpose(1, 2)
    query = randn(batch, heads, 45, 128, dtype=dtype) * randn(128, dtype=dtype)
    values, scale, gain = quantize_keys(key, query)
    expected, expected_scale, expected_gain = reference(key, query)
    torch.testing.assert_close(gain, expected_gain, rtol=1e-5, atol=0)
    torch.testing.assert_close(scale, expected_scale, rtol=1e-5, atol=0)
    apart = (values.float() - expected.float()).abs()
    assert apart.max() <= 1
    assert apart.mean() < 0.001
    assert not values[:, :, tokens:].any()
