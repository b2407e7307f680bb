import pytest
import torch

from onediff_sd.ops.rms_rotary import reference, rms_rotary
from tests.ops.common import DTYPES, assert_matches, randn


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float32])
@pytest.mark.parametrize(("heads", "width"), [(1, 2), (3, 20), (40, 128)])
def test_either_step_or_both_on_a_slice_of_merged_projections(dtype, heads, width):
    x = randn(2, 3, 3 * heads * width, dtype=dtype).chunk(3, -1)[1].unflatten(-1, (heads, width))
    norm = {"weight": randn(width, dtype=dtype), "eps": 1e-6}
    turn = dict(zip(("cos", "sin"), randn(2, 1, 3, 1, width, dtype=torch.float32)))
    for options in (norm, turn, norm | turn, {name: table[:, :1] for name, table in turn.items()}):
        assert_matches(rms_rotary(x, **options), reference(x, **options))


def test_heads_first_in_memory():
    x, weight = randn(2, 4, 5, 16).transpose(1, 2), randn(16)
    assert_matches(rms_rotary(x, weight, 1e-6), reference(x, weight, 1e-6))
