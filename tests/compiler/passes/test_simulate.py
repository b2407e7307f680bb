from unittest import mock

import pytest
import torch
from torch import nn

import onediff_sd as od
from onediff_sd.backends.fused import Fused
from onediff_sd.kernels.int8 import FP8, Int8Weight
from onediff_sd.quant.weights.tensor import QuantizedWeight, install
from tests import models
from tests.compiler.common import Function, ops_of

LAYERS = {
    "linear": lambda: nn.Linear(6, 5),
    "3x3": lambda: nn.Conv2d(8, 5, 3, padding=1),
    "1x1": lambda: nn.Conv2d(8, 5, 1),
    "strided 1x1": lambda: nn.Conv2d(8, 5, 1, stride=2),
    "grouped": lambda: nn.Conv2d(8, 6, 3, groups=2),
    "dilated": lambda: nn.Conv2d(8, 5, 3, dilation=2),
    "padded on one axis": lambda: nn.Conv2d(8, 5, 3, padding=(1, 0)),
}


class InFloats(Fused):
    fuses = False


def simulated(module):
    with mock.patch("onediff_sd.compiler.module.backend_class", return_value=InFloats):
        return od.oneflow_compile(module)


def quantized(layer, static=True, dtype=torch.int8, gain=None):
    gain = 10 + 50 * torch.rand(layer.weight.shape[1]) if gain is None else gain
    int8 = Int8Weight.from_float(layer.weight.detach(), gain, static, dtype)
    install(layer, QuantizedWeight.holding(int8, layer.weight.dtype))
    return layer


@pytest.mark.parametrize("dtype", [torch.int8, FP8], ids=["int8", "fp8"])
@pytest.mark.parametrize("static", [True, False], ids=["static", "measured"])
@pytest.mark.parametrize("kind", LAYERS)
@torch.no_grad()
def test_floats_give_what_the_8_bit_ops_give(kind, static, dtype):
    layer = quantized(LAYERS[kind](), static, dtype)
    x = torch.randn(3, 8, 7, 6) * torch.randn(3, 1, 7, 1).exp() * 3  # ranges differ, and some pass the static one
    x[0] = 0
    torch.testing.assert_close(simulated(layer)(x), layer(x), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_half_precision_layer_stays_one():
    layer = quantized(nn.Linear(32, 16).half())
    x = torch.randn(4, 32).half() * 8
    actual = simulated(layer)(x)
    assert actual.dtype == torch.float16
    assert models.relative_error(actual, layer(x)) < 2e-3


@torch.no_grad()
def test_layers_share_a_rounded_input_only_if_they_share_its_gain():
    gains = [torch.full([6], gain) for gain in (30.0, 30.0, 3.0)]
    layers = nn.ModuleList([*(quantized(nn.Linear(6, 5), gain=gain) for gain in gains), nn.Linear(6, 5)])
    module = Function(lambda m, x: [layer(x) for layer in m.layers], layers=layers)
    x = torch.randn(4, 6)
    compiled = simulated(module)
    torch.testing.assert_close(compiled(x), module(x))
    assert ops_of(compiled).count("round") == 2
