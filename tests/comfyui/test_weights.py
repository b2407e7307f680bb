import gc
import weakref

import pytest
import torch
from torch import nn

from onediff_sd.comfyui.weights import Weights, copy_sharing_weights
from onediff_sd.compiler.hints import Hints
from onediff_sd.compiler.module import compile_module, release
from onediff_sd.compiler.weights import storage_of
from tests.comfyui.stand_in import Model


@pytest.fixture(autouse=True)
def inference_mode():
    with torch.inference_mode():
        yield


def test_the_copy_is_rounded_counted_and_restored_while_its_source_stays(device):
    source = nn.ModuleDict({"model": Model()})
    before = {name: weight.clone() for name, weight in source.named_parameters()}
    copy = copy_sharing_weights(source)
    weights = Weights(copy)
    x = torch.randn(2, 4, 8, 8, device=device)
    expected = copy.to(device).model(x, None, {})
    weights.plan("model", lambda: copy.model(x, None, {}), torch.float32)
    weights.restore()
    assert list(weights.gains) == [f"model.blocks.{index}.conv.weight" for index in range(4)]

    for key in weights.gains:
        weights.round(key, device)
    copy.to(device)
    assert weights.are_rounded
    assert weights.size == sum(tensor.nbytes for weight in copy.parameters() for tensor in storage_of(weight))
    assert 0 < (copy.model(x, None, {}) - expected).norm() / expected.norm() < 0.03

    weights.restore()
    assert not weights.are_rounded
    for (name, weight), restored in zip(source.named_parameters(), copy.parameters(), strict=True):
        assert torch.equal(weight, before[name])
        assert restored is not weight and restored.data_ptr() == weight.data_ptr()


def test_a_write_to_a_loaded_weight_does_not_reach_its_source(device):
    source = nn.ModuleDict({"model": Model()}).to(device)
    copy = copy_sharing_weights(source)
    Weights(copy).separate("model.first.weight", source.model.first.weight.device)
    copy.model.first.weight.zero_()
    assert source.model.first.weight.all()


def test_nothing_holds_the_8_bit_weights_once_they_are_unloaded(device):
    copy = copy_sharing_weights(nn.ModuleDict({"model": Model()}))
    weights = Weights(copy)
    x = torch.randn(2, 32, 8, 8, device=device)
    key = "model.blocks.0.conv.weight"
    weights.gains[key] = torch.ones(32)
    weights.round(key, device)
    block = compile_module(copy.to(device).model.blocks[0], None, Hints())
    block(x)
    values = weakref.ref(block.conv.weight.int8.values)
    gc.disable()  # ComfyUI uses the memory at once
    try:
        release(block)
        weights.restore()
        assert values() is None
    finally:
        gc.enable()
