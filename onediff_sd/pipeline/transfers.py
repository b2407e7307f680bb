"""Copies to the GPU that do not make the host wait."""

import torch
from torch import Tensor

STAGED_BYTES = 64 * 1024  # up to here CUDA queues a copy from pageable memory without waiting


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain `.to(device)` returns only when the GPU has finished all the work queued before it."""
    if tensor.is_cpu and device.type == "cuda" and tensor.nbytes > STAGED_BYTES:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=tensor.is_cpu)
