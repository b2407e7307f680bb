import pytest
import torch

from onediff_sd.kernels import norm_rotary
from onediff_sd.kernels.join_streams import join_streams, reference
from tests.kernels.common import DTYPES, assert_matches, randn, tables


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("lengths", [(3, 5), (1, 0), (0, 2)])
@pytest.mark.parametrize(("heads", "width"), [(3, 6), (24, 128)])
def test_slices_of_merged_projections(dtype, lengths, heads, width):
    x, y = (randn(2, n, 3 * heads * width, dtype=dtype).chunk(3, -1)[1].unflatten(-1, (heads, width)) for n in lengths)
    turn = tables(1, lengths[1], width)
    assert torch.equal(join_streams(x, y, [{}, {}]), torch.cat([x, y], 1))
    steps = [{"weight": randn(width), "eps": 1e-6}, {"eps": 1e-6, "centered": True} | turn]
    assert_matches(join_streams(x, y, steps), reference(x, y, steps))


@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize("lengths", [(3, 5), (0, 2)])
def test_tables_that_cover_both_streams(lengths, samples):
    x, y = (randn(2, n, 3, 6) for n in lengths)
    steps = [{"weight": randn(6), "eps": 1e-6} for _ in lengths]
    turn = tables(samples, sum(lengths), 6)
    assert_matches(join_streams(x, y, steps, **turn), norm_rotary.reference(reference(x, y, steps), **turn))
