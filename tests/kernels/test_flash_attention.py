import math

import pytest
import torch

from onediff_sd.kernels import attention as module
from onediff_sd.kernels.attention import attention, by_flash, reference
from tests.kernels.common import ON_HOPPER, randn
from tests.kernels.test_attention import heads

pytestmark = ON_HOPPER


@pytest.fixture(autouse=True)
def never_sdpa(monkeypatch):
    monkeypatch.setattr(module, "reference", None)
    monkeypatch.setattr(module, "FLASH_QUERIES", 0)


def assert_is_attention(actual, q, k, v, scale=None):
    """Each query's result is within two of bfloat16's roundings."""
    expected = reference(q.double(), k.double(), v.double(), scale)
    assert ((actual - expected).norm(dim=-1) <= 2**-7 * expected.norm(dim=-1)).all()


@pytest.mark.parametrize("width", [40, 64, 80, 128])
@pytest.mark.parametrize(
    ("batch", "count", "queries", "keys"),
    [(1, 1, 1, 257), (2, 3, 333, 320), (3, 17, 988, 1001), (1, 45, 1500, 300), (2, 10, 1000, 300)],
)
def test_awkward_shapes(batch, count, queries, keys, width):
    q, k, v = (heads(batch, tokens, count, width, torch.bfloat16) for tokens in (queries, keys, keys))
    assert_is_attention(attention(q, k, v), q, k, v)


@pytest.mark.parametrize("lead", [0, 130])
@pytest.mark.parametrize(("batch", "count", "queries", "keys"), [(1, 1, 1, 81), (2, 8, 256, 256), (7, 7, 333, 601)])
def test_a_wide_head(batch, count, queries, keys, lead):
    q, k, v = (heads(batch, tokens, count, 160, torch.bfloat16) for tokens in (queries, keys, keys))
    q[..., 0] = 0
    q[:, :, ::192, 0] = 160**0.5
    k[:, :, 3, 0] = lead
    assert_is_attention(by_flash(q, k, v, None, torch.bfloat16), q, k, v)


@pytest.mark.parametrize("scale", [None, -0.3, 0.0])
def test_heads_that_lie_apart_into_float16(scale):
    q, k, v = randn(3, 2, 5, 700, 64, dtype=torch.bfloat16)
    result = by_flash(q, k, v, scale, torch.float16)
    assert result.dtype == torch.float16
    assert_is_attention(result, q, k, v, scale)


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("lead", [-500, 40, 85, 95, 130, 5000])
def test_a_key_far_from_the_first_blocks_scores(width, lead):
    """Around 90 the sums overflow, in every third unit of queries only."""
    q, k, v = (heads(2, 1100, 40, width, torch.bfloat16) for _ in range(3))
    q[..., 0] = 0
    q[:, :, 7::192, 0] = width**0.5
    k[:, :, [3, 500], 0] = lead
    assert_is_attention(attention(q, k, v), q, k, v)


@pytest.mark.parametrize("width", [40, 64, 80, 128])
@pytest.mark.parametrize(("offset", "lead"), [(0, 0), (0, 60), (0, 100), (-30, 0), (25, 70), (-200, 0), (3000, 0)])
def test_prescaled_queries_near_zero_and_far_from_it(width, offset, lead):
    """The scale is a power of two in the kernel's units, so that rounding the queries again changes nothing."""
    q, k, v = (heads(2, 1100, 20, width, torch.bfloat16) for _ in range(3))
    q[..., :2] = 0
    q[:, :, 7::192, :2] = 8
    k[..., :2] = 0
    k[..., 0] = offset
    k[:, :, [3, 500], 1] = lead
    scale = math.log(2) / 8
    assert_is_attention(by_flash(q, k, v, scale, torch.bfloat16, prescale=True), q, k, v, scale)


@pytest.mark.parametrize("offset", [-3000, 3000])
def test_scores_that_are_all_far_from_zero(offset):
    q, k, v = (heads(1, 500, 2, 64, torch.bfloat16) for _ in range(3))
    q[..., 0] = 8
    k[..., 0] = offset
    assert_is_attention(attention(q, k, v), q, k, v)


@pytest.mark.parametrize(("tokens", "count", "width"), [(1024, 20, 64), (4096, 8, 40), (4608, 12, 128)])
def test_it_repeats_on_a_full_gpu(tokens, count, width):
    q, k, v = (heads(2, tokens, count, width, torch.bfloat16) for _ in range(3))
    first = attention(q, k, v)
    for _ in range(50):
        assert torch.equal(attention(q, k, v), first)
