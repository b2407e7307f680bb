import pytest
import torch

from onediff_sd.kernels import (
    attention,
    conv2d,
    epilogue,
    group_norm,
    join_streams,
    layer_norm,
    linear,
    norm_rotary,
    quantize,
    upsample,
    upsampled_conv2d,
)
from onediff_sd.kernels.jit import launch


@pytest.fixture(autouse=True)
def kernels_on_poisoned_outputs(monkeypatch):
    """Ops take the kernel's path on any device, and an element that a kernel does not write shows."""

    def poisoned(shape, dtype, device):
        return torch.full(shape, torch.nan if dtype.is_floating_point else -128, device=device).to(dtype)

    monkeypatch.setattr(launch, "has_kernels", lambda device: True)
    norms = (group_norm, layer_norm, norm_rotary, join_streams)
    for module in (*norms, attention, conv2d, epilogue, linear, quantize, upsample, upsampled_conv2d):
        monkeypatch.setattr(module, "empty", poisoned)


@pytest.fixture(params=[90, 86], ids=["bulk", "pointers"])
def loads(request, monkeypatch):
    """Hopper's way of loading tiles, and that of the cards before it."""
    for module in (conv2d, linear):
        monkeypatch.setattr(module, "gpu_of", lambda device: launch.Gpu(request.param, 132))
