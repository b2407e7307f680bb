import random

import onnx_ir as ir
import pytest
import torch
from torch import nn

from onediff_sd import OneDiffError
from onediff_sd.export.layers import traceable_copy
from onediff_sd.quant.layers import FORMATS
from onediff_sd.quant.weights.rounding import round_weight
from onediff_sd.quant.weights.tensor import QuantizedWeight, install
from tests.export.common import assert_suits_tensorrt, graph, nodes, session, write_module
from tests.models import relative_error


def eight_bit(layer, gain, static, format="int8"):
    int8 = round_weight(layer.weight, gain, static, FORMATS[format])
    int8.sums = None  # so that ours takes no zero point either: TensorRT allows none
    install(layer, QuantizedWeight.holding(int8, layer.weight.dtype))
    return layer


class Branches(nn.Module):
    """Layers that read one image, as rows of tokens or as it is."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.linear = [isinstance(layer, nn.Linear) for layer in self.layers]

    def forward(self, x):
        tokens = x.flatten(2).transpose(1, 2)
        return torch.cat(
            [layer(tokens if linear else x).flatten(1) for layer, linear in zip(self.layers, self.linear)], 1
        )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-3), (torch.float16, 0.012)])
def test_every_kind_of_layer_rounds_as_ours_does(tmp_path, format, dtype, limit):
    """In float32 the limit is far below the rounding's own error, so another rounding would fail."""
    spread = torch.logspace(-2, 1, 8)
    kinds = [lambda: nn.Linear(8, 6), lambda: nn.Conv2d(8, 6, 1, bias=False), lambda: nn.Conv2d(8, 6, 3, 2, 1)]
    layers = [(kind().to(dtype), static) for kind in kinds for static in (True, False)]
    layers[0][0].weight.data[0] = 0  # a dead channel, whose scale must still be positive
    model = Branches(eight_bit(layer, (25 if static else 1) / spread, static, format) for layer, static in layers)
    write_module(traceable_copy(model), tmp_path / "m", ("batch_size", 8, 5, 7), ("batch_size", "n"), dtype)

    assert_suits_tensorrt(tmp_path / "m")
    stored = {"int8": ir.DataType.INT8, "fp8": ir.DataType.FLOAT8E4M3FN}[format]
    assert {(n.inputs[0].dtype, n.inputs[2].dtype) for n in nodes(tmp_path / "m", "DequantizeLinear")} == {
        (stored,) * 2
    }
    run = session(tmp_path / "m")
    for sizes in ([1.0], [0.0, 0.05, 1.0]):  # of each sample
        x = (torch.randn(len(sizes), 8, 5, 7) * spread.view(8, 1, 1) * torch.tensor(sizes).view(-1, 1, 1, 1)).to(dtype)
        with torch.no_grad():
            assert relative_error(run(x=x)["y"], model(x)) < limit


@pytest.mark.parametrize("seed", range(3))
def test_layers_share_a_pair_exactly_when_they_round_one_input_alike(tmp_path, seed):
    choose = random.Random(seed).choice
    gains = [torch.rand(1280) * 20 + 5 for _ in range(2)]  # wider than the optimizer's own limit for equal tensors
    roundings = [(choose([0, 1]), choose([True, False])) for _ in range(5)]
    model = Branches(eight_bit(nn.Linear(1280, 4), gains[gain].clone(), static) for gain, static in roundings)
    write_module(traceable_copy(model), tmp_path / "m", ("batch_size", 1280, 2, 3), ("batch_size", "n"))

    assert len(nodes(tmp_path / "m", "QuantizeLinear")) == len(set(roundings))
    assert (
        sum(x.dtype == ir.DataType.INT8 and x.shape == (1280, 4) for x in graph(tmp_path / "m").initializers.values())
        == 5
    )
    x = torch.randn(2, 1280, 2, 3)
    with torch.no_grad():
        assert relative_error(session(tmp_path / "m")(x=x)["y"], model(x)) < 1e-3


def test_scales_beyond_float16_are_refused():
    model = nn.Sequential(eight_bit(nn.Linear(4, 4).half(), torch.full((4,), 1e9), static=True))
    with pytest.raises(OneDiffError, match=r"scales of 0 do not fit.*--dtype float32"):
        traceable_copy(model)
