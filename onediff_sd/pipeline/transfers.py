"""Copies between the host and the GPU that keep the host waiting as little as they can."""

import torch
from torch import Tensor

STAGED_BYTES = 64 * 1024  # up to here CUDA queues a copy from pageable memory without waiting


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain `.to(device)` returns only when the GPU has finished all the work queued before it."""
    if tensor.is_cpu and device.type == "cuda" and tensor.nbytes > STAGED_BYTES:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=tensor.is_cpu)


def download(tensor: Tensor) -> Tensor:
    """From CUDA into pinned memory, which PyTorch uses again and the GPU writes several times as fast."""
    return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor) if tensor.is_cuda else tensor.cpu()
