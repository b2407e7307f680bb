import weakref

import torch
from torch import nn

from onediff_sd.compiler.binder import Binder
from onediff_sd.compiler.guards.state import State
from onediff_sd.compiler.hints import Hints
from onediff_sd.ir.graph import Slot
from onediff_sd.kernels.int8 import Int8Weight
from onediff_sd.quant.weights.tensor import QuantizedWeight, install


@torch.no_grad()
def test_float_copies_of_8_bit_layers_take_little_more_than_their_own_memory(monkeypatch):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)))
    for layer in model:
        rounded = Int8Weight.from_float(layer.weight, torch.ones(8), static=False)
        install(layer, QuantizedWeight.holding(rounded, torch.float32))
    expected = [layer.weight.int8.dequantize() for layer in model]
    made = []
    held = []

    def dequantize(weight, real=Int8Weight.dequantize):
        floats = real(weight)
        made.append(weakref.ref(floats))
        held.append(sum(reference() is not None for reference in made))
        return floats

    monkeypatch.setattr(Int8Weight, "dequantize", dequantize)
    slots = [Slot((f"{index}.weight",), as_float=True) for index in range(len(model))]
    copies, _ = Binder().bind(slots, State(model, Hints()), 1.0)
    assert all(map(torch.equal, copies, expected))
    assert held == [1] * len(model)
