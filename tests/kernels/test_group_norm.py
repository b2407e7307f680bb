import pytest
import torch
import torch.nn.functional as F

from onediff_sd.kernels import group_norm as module
from onediff_sd.kernels.group_norm import group_norm, reference
from tests.kernels.common import DTYPES, RANGES, assert_matches, consumer, randn


@pytest.fixture(autouse=True, params=["whole", "in chunks"])
def groups_are_held(request, monkeypatch):
    if request.param == "in chunks":
        monkeypatch.setattr(module, "MAX_WHOLE_GROUP", 0)


@pytest.mark.parametrize("ranges", RANGES)
@pytest.mark.parametrize(
    ("shape", "groups", "silu"),
    [((2, 9, 7, 160), 16, True), ((1, 1, 3, 240), 3, False), ((3, 70, 6), 3, True), ((1, 5, 5, 70), 70, True)],
)
def test_awkward_shapes(ranges, shape, groups, silu):
    x = randn(*shape) + randn(shape[-1])
    arguments = (x, groups, randn(shape[-1]), randn(shape[-1]), 1e-5, silu, consumer(shape[-1], ranges))
    assert_matches(group_norm(*arguments), reference(*arguments))


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float32])
@pytest.mark.parametrize(("first", "second"), [(128, 64), (10, 86)])
def test_joins_a_skip_connection(dtype, first, second):
    x = randn(2, 5, 9, first, dtype=dtype)
    skip = randn(2, 5, 9, second, dtype=dtype) * 2 + 1
    arguments = (x, 8, randn(first + second, dtype=dtype), randn(first + second, dtype=dtype), 1e-5, True, None, skip)
    y, joined = group_norm(*arguments)
    assert_matches(y, reference(*arguments)[0])
    assert torch.equal(joined, torch.cat([x, skip], -1))


def test_variance_survives_a_large_mean():
    x = randn(1, 40, 40, 32, dtype=torch.float32) + 1e4
    ones = torch.ones_like(x[0, 0, 0])
    exact = F.group_norm(x.double().movedim(-1, 1), 4).movedim(1, -1)
    torch.testing.assert_close(group_norm(x, 4, ones, 0 * ones, 1e-5).double(), exact, rtol=0, atol=5e-3)


def test_a_large_image(monkeypatch):
    monkeypatch.setattr(module, "BLOCK_PIXELS", 256)  # fewer programs to interpret
    arguments = (randn(1, 129, 130, 8) + 1, 2, randn(8), randn(8), 1e-6, True)
    assert_matches(group_norm(*arguments), reference(*arguments))


@pytest.mark.parametrize("silu", [True, False])
@pytest.mark.parametrize(("shape", "groups"), [((2, 9, 7, 80), 16), ((1, 35, 2, 6), 3)])
def test_quantized_with_a_zero_point_for_a_padded_convolution(shape, groups, silu):
    x = randn(*shape) + randn(shape[-1])
    skip = randn(*shape)
    channels = 2 * shape[-1]
    arguments = (
        x,
        groups,
        randn(channels),
        randn(channels),
        1e-5,
        silu,
        consumer(channels, "measured", (3, 3)),
        skip,
        1,
    )
    (result, joined), (expected, exact) = group_norm(*arguments), reference(*arguments)
    assert_matches(result, expected)
    assert torch.equal(joined, exact)
