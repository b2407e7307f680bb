import pytest
import torch

from onediff_sd.kernels.quantize_keys import quantize_keys, reference
from tests.kernels.common import DTYPES, randn


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("batch", "heads", "tokens"), [(1, 1, 1), (2, 3, 33), (1, 2, 128), (2, 1, 131)])
def test_slices_of_merged_projections(dtype, batch, heads, tokens):
    key = (randn(batch, tokens, 3, heads, 128, dtype=dtype) + randn(heads, 128, dtype=dtype))[:, :, 1].transpose(1, 2)
    values, scale = quantize_keys(key)
    expected, expected_scale = reference(key)
    torch.testing.assert_close(scale, expected_scale, rtol=1e-5, atol=0)
    apart = (values.float() - expected.float()).abs()
    assert apart.max() <= 1
    assert apart.mean() < 0.001
    assert not values[:, :, tokens:].any()
