import pytest
import torch

from onediff_sd.kernels import attention
from onediff_sd.kernels.cross_attention import cross_attention, reference
from tests.kernels.common import DTYPES, assert_matches, operands, randn
from tests.kernels.test_attention import heads


def arguments(queries, keys, head_size, channels, ranges, dtype=torch.float16):
    x, weight = operands((2, queries, channels), (3 * head_size, channels), ranges, runs=2 * queries, dtype=dtype)
    return x, weight, randn(3 * head_size, dtype=dtype), *(heads(2, keys, 3, head_size, dtype) for _ in "kv"), None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ranges", ["static", "measured"])
@pytest.mark.parametrize(("queries", "keys", "head_size", "channels"), [(1, 1, 40, 16), (131, 77, 64, 336)])
def test_one_kernel(monkeypatch, dtype, ranges, queries, keys, head_size, channels):
    monkeypatch.setattr(attention, "attention", None)
    given = arguments(queries, keys, head_size, channels, ranges, dtype)
    assert_matches(cross_attention(*given), reference(*given))


@pytest.mark.parametrize(("keys", "head_size"), [(154, 64), (77, 80)])
def test_a_long_prompt_or_a_wide_head_takes_two(keys, head_size):
    given = arguments(9, keys, head_size, 32, "measured")
    assert_matches(cross_attention(*given), reference(*given))
