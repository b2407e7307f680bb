"""One block of memory for all of a CUDA graph's intermediate tensors.

Under cudaMallocAsync, each allocation and each free in a capture becomes a node between two kernels.
"""

import bisect
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

ALIGNMENT = 512  # bytes, as in PyTorch's own allocator


class Arena(TorchFunctionMode):
    """Serves `torch.empty` from `memory`, first fit, to code that runs on one stream.

    What does not fit is allocated as usual. So a run with no memory measures the `size` that the same run needs.
    """

    def __init__(self, memory: Tensor) -> None:
        super().__init__()
        self.size = 0
        self._storage = memory.untyped_storage()
        self._taken: list[tuple[int, int]] = []  # each block's start and end, in order

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not torch.empty or kwargs.keys() != {"dtype", "device"}:
            return function(*args, **kwargs)
        tensor = torch.empty(0, **kwargs)
        like = torch.empty(*args, dtype=tensor.dtype, device="meta")
        if tensor.device != self._storage.device or not like.nbytes:
            return function(*args, **kwargs)
        start, end = block = self._take(like.nbytes)
        if end <= self._storage.nbytes():
            tensor.set_(self._storage[start:end], 0, like.shape, like.stride())
        else:
            tensor = function(*args, **kwargs)
        weakref.finalize(tensor.untyped_storage(), self._taken.remove, block)  # when its last view goes
        return tensor

    def _take(self, size: int) -> tuple[int, int]:
        size = ALIGNMENT * math.ceil(size / ALIGNMENT)
        start = 0
        for taken_start, taken_end in list(self._taken):
            if start + size <= taken_start:
                break
            start = taken_end
        block = (start, start + size)
        bisect.insort(self._taken, block)
        self.size = max(self.size, start + size)
        return block
