import pytest
import torch

from onediff_sd.kernels.int8 import along
from onediff_sd.quant.weights.rounding import round_weight


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("taps", [(3, 3), (1, 3), (5, 5)])
def test_each_filter_keeps_its_sum_and_rounding_again_changes_nothing(taps, layout, device):
    floats = torch.randn(24, 40, *taps, device=device).contiguous(memory_format=layout)
    floats[0] = 0
    gain = torch.rand(40, device=device) + 0.5
    int8 = round_weight(floats, gain, True, torch.int8)
    errors = floats / along(gain, 1, floats) / along(int8.scale, 0, floats) - int8.values
    assert errors.sum((2, 3)).abs().max() < 0.501
    assert errors.abs().max() < 1
    assert errors.square().mean() < 1.35 / 12  # rounding to nearest gives 1 / 12
    assert torch.equal(round_weight(int8.dequantize(), gain, True, torch.int8).values, int8.values)


@pytest.mark.parametrize("channels", [128, 2560])
def test_bias_correction_keeps_each_outputs_mean_for_little_noise(channels, device):
    torch.manual_seed(0)
    floats = torch.randn(32, channels, 3, 3).to(device)
    gain = torch.rand(channels).to(device) + 0.5
    means = torch.randn(channels)
    plain, corrected = (round_weight(floats, gain, False, torch.int8, given) for given in (None, means))

    def bias(int8):
        return ((int8.dequantize() - floats).sum((2, 3)) @ means.to(device)).norm()

    assert bias(corrected) < bias(plain) / 10
    assert (corrected.dequantize() - floats).norm() < 1.02 * (plain.dequantize() - floats).norm()
    assert torch.equal(round_weight(corrected.dequantize(), gain, False, torch.int8, means).values, corrected.values)
