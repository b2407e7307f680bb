import pytest
import torch

from onediff_sd.kernels import attention as module
from onediff_sd.kernels.attention import attention, reference
from tests.kernels.common import DTYPES, assert_matches, randn


def heads(batch, tokens, count, width, dtype):
    """A slice of a merged projection, as the passes leave it."""
    return (
        randn(batch, tokens, 3 * count * width, dtype=dtype).chunk(3, -1)[1].unflatten(-1, (count, -1)).transpose(1, 2)
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("queries", "keys", "width"), [(1, 1, 8), (70, 77, 40), (65, 154, 64), (9, 231, 80), (3, 81, 6), (70, 77, 160)]
)
def test_few_keys(monkeypatch, dtype, queries, keys, width):
    monkeypatch.setattr(module, "reference", None)
    q, k, v = (heads(2, tokens, 3, width, dtype) for tokens in (queries, keys, keys))
    assert_matches(attention(q, k, v), reference(q.float(), k.float(), v.float()).to(dtype))


def test_large_scores_do_not_overflow():
    q, k, v = (heads(1, 100, 2, 16, torch.float16) for _ in range(3))
    assert_matches(attention(q, k, v, 50.0), reference(q.float(), k.float(), v.float(), 50.0).half())


def test_many_keys_go_to_sdpa():
    q, k, v = (heads(1, 300, 2, 16, torch.float16) for _ in range(3))
    assert torch.equal(attention(q, k, v), reference(q, k, v))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [None, 2.0])
def test_a_wide_head_goes_in_chunks(monkeypatch, dtype, scale):
    monkeypatch.setattr(module, "reference", None)
    monkeypatch.setattr(module, "MIN_WIDE_SCORES", 0)
    monkeypatch.setattr("onediff_sd.kernels.wide_attention.MAX_SCORES", 4 * 1100)
    q, k, v = (heads(2, tokens, 1, 384, dtype) for tokens in (7, 1100, 1100))
    assert_matches(attention(q, k, v, scale), reference(q.float(), k.float(), v.float(), scale).to(dtype))


def test_flash_attentions_runs_end_with_their_heads_if_sms_are_left():
    from onediff_sd.kernels.flash_attention import share_out

    assert share_out(heads=20, head_units=16, sms=132) == (120, 3, 16)
    assert share_out(heads=40, head_units=16, sms=132) == (128, 5, 640)
