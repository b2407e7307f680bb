import pytest
import torch

from onediff_sd.kernels.norm_rotary import norm_rotary, reference
from tests.kernels.common import DTYPES, assert_matches, randn, tables


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float32])
@pytest.mark.parametrize(("heads", "width"), [(1, 2), (3, 20), (40, 128)])
def test_either_step_or_both_on_a_slice_of_merged_projections(dtype, heads, width):
    x = randn(2, 3, 3 * heads * width, dtype=dtype).chunk(3, -1)[1].unflatten(-1, (heads, width))
    norm = {"weight": randn(width, dtype=dtype), "eps": 1e-6}
    turn = tables(1, 3, width)
    for options in (norm, {"eps": 1e-2, "centered": True}, turn, norm | turn, tables(1, 1, width), tables(2, 3, width)):
        assert_matches(norm_rotary(x, **options), reference(x, **options))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("channels", "period"), [(60, 20), (2048, 2048), (5120, 128)])
def test_a_norm_across_the_heads(dtype, channels, period):
    x = randn(2, 3, 3 * channels, dtype=dtype).chunk(3, -1)[1]
    options = {"weight": randn(channels, dtype=dtype), "eps": 1e-6} | tables(2, 3, period)
    assert_matches(norm_rotary(x, **options), reference(x, **options))


def test_heads_first_in_memory():
    x = randn(2, 4, 5, 16).transpose(1, 2)
    weight = randn(16)
    assert_matches(norm_rotary(x, weight=weight, eps=1e-6), reference(x, weight, 1e-6))
