import pytest
import torch.nn.functional as F

from onediff_sd.kernels.quantize import quantize, reference
from tests.kernels.common import RANGES, assert_matches, consumer, randn


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("ranges", RANGES[1:])
@pytest.mark.parametrize("shape", [(2, 3, 5), (3, 7, 9, 320), (2, 2, 2500)])
def test_awkward_shapes(shape, ranges, per_sample):
    x = randn(*shape) * 2
    to = consumer(shape[-1], ranges)
    assert_matches(quantize(x, to, per_sample), reference(x, to, per_sample))


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("ranges", RANGES[1:])
def test_two_tensors_side_by_side(ranges, per_sample):
    x = randn(2, 7, 48)
    beside = randn(2, 7, 144) * 3
    to = consumer(192, ranges)
    assert_matches(quantize(x, to, per_sample, beside), reference(x, to, per_sample, beside))


@pytest.mark.parametrize("ranges", RANGES[1:])
@pytest.mark.parametrize("channels", [5, 48, 3072])
def test_slices_and_other_layouts(ranges, channels):
    x = randn(3, 12, channels)
    to = consumer(channels, ranges)
    for view in (x[:, :5], x[:, 5:], x[:, ::2], x[::2], x[:, 3], x.transpose(0, 1), x[:1].expand(4, -1, -1)):
        assert_matches(quantize(view, to), reference(view, to))


def test_zeros_stay_zeros():
    rounded = quantize(randn(3, 32) * 0, consumer(32, "measured"))
    assert not rounded.values.any()
    assert rounded.scale.isfinite().all()


@pytest.mark.parametrize("padding", [0, 1, 2])
@pytest.mark.parametrize("shape", [(1, 1, 1, 5), (3, 7, 9, 80), (2, 40, 3, 16)])
def test_a_convolutions_input_takes_all_256_levels_and_carries_its_padding(shape, padding):
    x = F.silu(randn(*shape) * 3)
    to = consumer(shape[-1], "measured", (3, 3))
    actual = quantize(x, to, True, padding=padding)
    assert_matches(actual, reference(x, to, True, padding=padding))
    exact = F.pad(x * to.gain, (0, 0, *[padding] * 4))
    step = (exact.flatten(1).amax(1).clamp_min(0) - exact.flatten(1).amin(1).clamp_max(0)) / 255
    assert ((actual.dequantize() - exact).abs().flatten(1).amax(1) <= 0.51 * step).all()
