"""Integers cannot hold a NaN or an infinity. Its scale must, or a failed image would pass for a good one."""

import pytest
import torch

from onediff_sd.kernels.group_norm import group_norm
from onediff_sd.kernels.layer_norm import layer_norm
from onediff_sd.kernels.merge_lora import Factors, Merge, merge_loras
from onediff_sd.kernels.quantize import quantize
from tests.kernels.common import consumer, operands, randn

pytestmark = [
    pytest.mark.parametrize("bad", [torch.nan, -torch.inf]),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, under the interpreter
]


def spoiled(bad, *shape):
    """Three of `shape`, with one bad value in the second."""
    x = randn(3, *shape)
    x[1].view(-1)[x[1].numel() // 3] = bad
    return x


def assert_only_the_second_is_spoiled(quantized):
    assert quantized.scale.isfinite().tolist() == [True, False, True]


@pytest.mark.parametrize("channels", [8, 320])
def test_in_a_row(bad, channels):
    assert_only_the_second_is_spoiled(quantize(spoiled(bad, channels), consumer(channels, "measured")))


@pytest.mark.parametrize("taps", [(1, 1), (3, 3)])
def test_in_a_sample(bad, taps):
    assert_only_the_second_is_spoiled(quantize(spoiled(bad, 7, 9, 80), consumer(80, "measured", taps), True))


def test_before_a_layer_norm(bad):
    assert_only_the_second_is_spoiled(layer_norm(spoiled(bad, 320), None, None, 1e-5, consumer(320, "measured")))


@pytest.mark.parametrize("silu", [False, True])
@pytest.mark.parametrize("whole", [1 << 14, 0], ids=["whole groups", "chunks"])
def test_before_a_group_norm(bad, whole, silu, monkeypatch):
    monkeypatch.setattr("onediff_sd.kernels.group_norm.MAX_WHOLE_GROUP", whole)
    to = consumer(32, "measured", (3, 3))
    assert_only_the_second_is_spoiled(group_norm(spoiled(bad, 6, 7, 32), 2, *randn(2, 32), 1e-5, silu, to))


def test_in_an_adapter(bad):
    weight = operands((64,), (3, 64), "measured", runs=1)[1]
    merged = weight.clone()
    merge_loras([Merge(merged, weight, [Factors(spoiled(bad, 4), randn(4, 64))])])
    assert_only_the_second_is_spoiled(merged)
