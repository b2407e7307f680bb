import pytest
import torch

from onediff_sd.kernels import conv2d, gemm, linear
from onediff_sd.kernels.jit import gpu, launch


@pytest.fixture(autouse=True)
def kernels_on_poisoned_outputs(monkeypatch):
    """Ops take the kernel's path on any device, with no reference behind it, and an unwritten element shows."""

    def poisoned(shape, dtype, device):
        return torch.full(shape, torch.nan if dtype.is_floating_point else -128, device=device).to(dtype)

    monkeypatch.setattr(gpu, "has_kernels", lambda device: True)
    monkeypatch.setattr(gpu, "is_verified", lambda device: True)
    monkeypatch.setattr(launch, "allocate", poisoned)


@pytest.fixture(params=[90, 86], ids=["tma", "pointers"])
def loads(request, monkeypatch):
    """Hopper's way of loading tiles, and that of the cards before it, in the kernels that are not Gluon's."""
    monkeypatch.setattr(gemm, "has_gluon", lambda gpu: False)
    for module in (conv2d, linear):
        monkeypatch.setattr(module, "gpu_of", lambda device: gpu.Gpu(request.param, 132))
