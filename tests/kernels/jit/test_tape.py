import pytest
import torch

from onediff_sd.kernels.conv2d import conv2d
from onediff_sd.kernels.jit import driver
from onediff_sd.kernels.linear import linear
from onediff_sd.kernels.quantize import quantize
from onediff_sd.quant.weights.functional import int8_conv2d, int8_linear
from onediff_sd.quant.weights.rounding import laid_out
from tests.kernels.common import operands, randn

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("ranges", ["static", "measured"])
def test_a_tape_serves_other_inputs_and_other_layers(monkeypatch, ranges):
    cases = []
    for _ in range(3):
        x = randn(2, 9, 8, 320)
        bias = randn(176)
        matrix = operands((320,), (176, 320), ranges, runs=1)[1]
        filters = laid_out(operands((320,), (176, 320, 3, 3), ranges, runs=1)[1])
        convolved = conv2d(quantize(x, filters, True, padding=1), filters, bias, 1, 1)
        cases.append((x, bias, matrix, filters, linear(quantize(x, matrix), matrix, bias), convolved))
    for x, bias, matrix, filters, multiplied, convolved in cases:
        assert torch.equal(int8_linear(x, matrix, bias), multiplied)
        assert torch.equal(int8_conv2d(x.movedim(-1, 1), filters, bias, 1, 1).movedim(1, -1), convolved)
        monkeypatch.setattr(driver, "Launch", None)  # from here on, nothing is packed anew
