import re

import diffusers
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import AttnProcessor
from torch import nn

import onediff_sd as od
from onediff_sd.bench import transformer_architectures
from onediff_sd.bench.plan import Size
from onediff_sd.quant import dataflow
from onediff_sd.quant.selection import layers_of
from tests import models
from tests.quant.common import step

UNET_LAYERS = r"resnets\.\d\.conv[12]$|proj_in|attn1\.to_|attn2\.to_(q|out)|\.ff\."


def chosen(module, run):
    return {name for readers in dataflow.trace(module, run).suitable_readers() for name in readers.layers}


def named(module, pattern):
    return {name for name in layers_of(module) if re.search(pattern, name)}


@pytest.mark.parametrize(
    "config", [{}, {"cross_attention_norm": "layer_norm", "resnet_time_scale_shift": "scale_shift"}]
)
@pytest.mark.parametrize("written_out", [False, True])
def test_a_unet(config, written_out, device):
    unet = models.unet(**config).to(device)
    if written_out:
        unet.set_attn_processor(AttnProcessor())
    assert chosen(unet, lambda: step(unet)) == named(unet, UNET_LAYERS)


def test_attention_outputs_can_be_left_out(monkeypatch):
    monkeypatch.setattr(dataflow, "ATTENTION_OUTPUTS_IN_UNETS", False)
    unet = models.unet()
    assert chosen(unet, lambda: step(unet)) == named(unet, UNET_LAYERS) - named(unet, "to_out")


def test_a_controlnet_keeps_its_hint_and_its_zero_convolutions():
    net = models.controlnet()
    arguments = (torch.randn(1, 4, 8, 8), 5, torch.randn(1, 7, 32), torch.randn(1, 3, 64, 64))
    assert chosen(net, lambda: net(*arguments)) == named(net, UNET_LAYERS)


def test_a_vae_that_is_never_called_itself():
    vae = diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=2).eval()
    expected = named(vae, r"^decoder.*(conv[12]$|\.to_)")
    assert chosen(vae, lambda: vae.decode(torch.randn(1, 4, 4, 4))) == expected


@pytest.mark.parametrize(
    ("name", "left_out"),
    [
        ("flux", "norm"),
        ("qwen-image-edit", "_mod"),
        ("wan", r"attn2\.to_[kv]"),
        ("ltx-video", r"attn2\.to_[qkv]"),  # its Q reads the residual stream
        ("auraflow", "norm"),
    ],
)
def test_a_transformer(name, left_out):
    model = transformer_architectures.transformer(name, depth=2, tiny=True)
    arguments = transformer_architectures.step_arguments(name, model, Size(128, 192, text=12, frames=9))
    assert chosen(model, lambda: model(**arguments)) == named(model, r"blocks\.") - named(model, left_out)


class Misnamed(nn.Module):
    """Its names mislead, and it could not be captured: it branches on a value and empties a list."""

    def __init__(self):
        super().__init__()
        names = ("conv1", "conv_in", "shortcut", "conv2", "last")
        self.parts = nn.ModuleDict({name: nn.Conv2d(8, 8, 1) for name in names})
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.ff = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))

    def forward(self, x, time, control):
        x = self.parts.conv1(x)
        embedding = self.ff(time.to(x))[..., None, None]
        normed = F.group_norm(x, 2) * (1 + embedding)
        branch = self.parts.conv_in(normed * torch.sigmoid(normed))
        branch = self.depthwise(F.group_norm(branch, 2))
        branch = self.parts.shortcut(branch * torch.rsqrt(branch.square().mean(1, keepdim=True)))
        if time.sum() > 0:
            x += F.group_norm(branch, 2) + control.pop()
        return self.parts.last(F.group_norm(self.parts.conv2(x), 2))


def test_names_do_not_matter():
    model = Misnamed()

    def run():
        model(time=torch.ones(1, 8), x=torch.randn(1, 8, 4, 4), control=[torch.zeros(1)])

    assert chosen(model, run) == {"parts.conv_in", "parts.shortcut"}
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())


def test_a_model_without_a_suitable_layer():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with pytest.raises(od.OneDiffError, match="No layer of this Sequential"):
        chosen(model, lambda: model(torch.ones(4)))
