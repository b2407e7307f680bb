"""The calls that check 8-bit layers give each kind of UNet the condition that it insists on."""

import pytest
import torch
from torch import nn

from onediff_sd.comfyui.probes import denoiser_probe


@pytest.mark.parametrize(
    ("config", "embedding"),
    [
        ({"num_classes": "sequential", "adm_in_channels": 6}, nn.Linear(6, 3)),
        ({"num_classes": 1000, "adm_in_channels": None}, nn.Embedding(1000, 3)),
    ],
    ids=["sdxl", "x4 upscaler"],
)
def test_a_unet_can_embed_its_condition(config, embedding, monkeypatch):
    def unet(latents, timesteps, y, **_):
        return embedding(y)

    monkeypatch.setattr("onediff_sd.comfyui.probes.family_of", lambda _: "unet")
    probe = denoiser_probe(unet, config | {"context_dim": 8, "in_channels": 4}, torch.device("cpu"), torch.float32)
    assert probe().shape == (2, 3)
