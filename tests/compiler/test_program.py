import pytest
import torch

from onediff_sd.backends.fused import Fused
from onediff_sd.compiler.program import Programs
from onediff_sd.kernels.int8 import Int8Weight


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.gain.mul_(2),
        lambda weight: setattr(weight.gain, "data", weight.gain * 2),
        lambda weight: setattr(weight, "gain", weight.gain * 2),
    ],
)
def test_programs_serve_a_weight_until_its_gain_changes(change, mode):
    with mode():
        weight = Int8Weight.from_float(torch.ones(4, 4), torch.ones(4), static=False)
        programs = Programs({"layer": weight}, narrow=False, backend=Fused(None))
        assert programs.serve({"layer": weight})
        assert programs.serve({"layer": weight.clone()})
        change(weight)
        assert not programs.serve({"layer": weight})
