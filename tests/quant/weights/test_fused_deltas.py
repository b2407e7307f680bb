import peft
import pytest
import torch
from torch import nn

from onediff_sd.kernels.int8 import FP8
from onediff_sd.quant.weights.rounding import round_weight
from onediff_sd.quant.weights.tensor import QuantizedWeight, install
from tests.models import projection

FORMATS = pytest.mark.parametrize("format", [torch.int8, FP8], ids=["int8", "fp8"])


def quantized(floats, format):
    layer = nn.Linear(*floats.shape[::-1], bias=False)
    install(
        layer, QuantizedWeight.holding(round_weight(floats, torch.ones(floats.shape[1]), False, format), floats.dtype)
    )
    return layer


@FORMATS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("safe", [False, True])
def test_a_small_dora_survives_fusing_and_unfuses_exactly(format, dtype, safe):
    model = nn.Sequential(quantized(torch.randn(256, 512).to(dtype) / 20, format))
    weight = model[0].weight
    before = weight.floats()
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, lora_alpha=4, target_modules=["0"], use_dora=True), model)
    down = model[0].lora_A.default.weight.data.float()
    up = torch.randn(256, 4)
    up *= 0.003 * before.float().norm() / (up @ down).norm()
    model[0].lora_B.default.weight.data.copy_(up)
    model[0].merge(safe_merge=safe)
    assert projection(weight.floats() - before, up @ down) == pytest.approx(1, abs=0.1)
    model[0].unmerge()
    assert torch.equal(weight.floats(), before)


@FORMATS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("distance", [0, 0.001, 0.01, 0.1])
def test_a_similar_checkpoint_is_rounded_as_if_it_were_the_first(format, dtype, distance):
    first = torch.randn(256, 512) ** 3  # with outliers, so that most values are near zero
    second = (first + distance * torch.randn_like(first)).to(dtype)
    layer = quantized(first.to(dtype), format)
    layer.load_state_dict({"weight": second})
    assert torch.equal(layer.weight.floats(), quantized(second, format).weight.floats())
