"""How much of the GPU's memory this process holds."""

import gc

import torch


def allocated_bytes(device: torch.device) -> int:
    gc.collect()
    return torch.cuda.memory_allocated() if device.type == "cuda" else 0


def reserved_mb() -> float:
    return torch.cuda.memory_reserved() / 2**20
