"""How the kernels want a weight to lie in memory."""

import torch
from torch import Tensor


def memory_format_of(weight: Tensor) -> torch.memory_format:
    """A convolution's input channels come last. For a 1x1 one, that is the usual order already."""
    has_taps = weight.ndim == 4 and weight.shape[2:] != (1, 1)
    return torch.channels_last if has_taps else torch.contiguous_format
