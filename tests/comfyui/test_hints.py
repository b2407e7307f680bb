import torch
import torch.nn.functional as F
from torch import nn

from onediff_sd.comfyui.hints import ComfyHints
from onediff_sd.compiler.module import compile_module


class Flux(nn.Module):
    __module__ = "comfy.ldm.flux.model"

    def process_img(self, x):
        return F.pad(x, (0, 1))

    def forward(self, x):
        return self.process_img(x)


def test_a_patch_of_fluxs_padding_applies_once(monkeypatch):
    own = F.pad
    monkeypatch.setattr(F, "pad", lambda *args, **kwargs: own(*args, **kwargs) / 2)
    compiled = compile_module(Flux(), None, ComfyHints())
    x = torch.randn(2, 3)
    torch.testing.assert_close(compiled(x), Flux()(x))
    assert compiled.graph_stats().graphs == 1
