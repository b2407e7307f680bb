"""How much of the GPU's memory this process holds. Without a GPU, none."""

import gc

import torch


def allocated_mb() -> float:
    gc.collect()
    return torch.cuda.memory_allocated() / 2**20


def peak_mb() -> float:
    return torch.cuda.max_memory_allocated() / 2**20


def reserved_mb() -> float:
    return torch.cuda.memory_reserved() / 2**20
