"""A checksum of many tensors' memory, in one kernel. It finds the writes that advance no version."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from onediff_sd.kernels.jit import gpu
from onediff_sd.kernels.jit.language import Value, jit, tl
from onediff_sd.kernels.jit.launch import DistrustedKernel, empty, launch

CHUNK_BYTES = 1 << 18


class Checksum:
    """Called, it gives a number that changes with the contents. The tensors must stay where they are."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        spans = [_span(tensor) for tensor in tensors if tensor.numel()]
        self._device = next((span.device for span in spans if gpu.has_kernels(span.device)), None)
        self._others = [span for span in spans if span.device != self._device]
        self._spans = [span for span in spans if span.device == self._device]
        chunks = [chunk for span in self._spans for chunk in _chunks(span)]
        self._chunks = torch.tensor(chunks, dtype=torch.int64, device=self._device)

    def __call__(self) -> int:
        """It waits for the GPU."""
        total = _on_the_host(self._others)
        if not self._spans:
            return total
        sums = empty((len(self._chunks),), torch.int64, self._chunks.device)
        try:
            launch(checksum_chunks, (len(sums),), chunks=self._chunks, out=sums, BLOCK=4096)
        except DistrustedKernel:
            return total + _on_the_host(self._spans)
        return total + _on_the_host([sums.view(torch.uint8)])


def _span(tensor: Tensor) -> Tensor:
    """Its bytes from the first to the last, with any gaps."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.detach().as_strided((length,), (1,)).view(torch.uint8)


def _chunks(span: Tensor) -> list[tuple[int, int]]:
    """Addresses and lengths in 16 bytes. The few more bytes at either end lie in the same allocation."""
    first = span.data_ptr() // 16 * 16
    end = span.data_ptr() + len(span)
    return [(start, (min(CHUNK_BYTES, end - start) + 15) // 16) for start in range(first, end, CHUNK_BYTES)]


def _on_the_host(spans: Sequence[Tensor]) -> int:
    total = 0
    for span in spans:
        total = zlib.crc32(span.cpu().numpy().data, total)
    return total


@jit
def checksum_chunks(chunks: Value, out: Value, BLOCK: tl.constexpr) -> None:
    """Sums one chunk's 32-bit words, each times an odd number that grows with its place."""
    own = chunks + 2 * tl.program_id(0)
    words = tl.multiple_of(tl.load(own).to(tl.pointer_type(tl.int32)), 16)
    count = 4 * tl.load(own + 1).to(tl.int32)
    total = tl.zeros((BLOCK,), tl.int64)
    for start in range(0, count, BLOCK):
        place = start + tl.arange(0, BLOCK)
        total += tl.load(words + place, place < count, 0).to(tl.int64) * (2 * place + 1)
    tl.store(out + tl.program_id(0), tl.sum(total))
