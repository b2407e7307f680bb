"""Repeats a few ops' launches without working them out again, for layers that run outside any graph.

Choosing tiles, specializing and packing arguments take several times as long as a layer's kernels.
A tape keeps the packed launches of one call, and points them at the next call's tensors.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from onediff_sd.kernels.jit import launch

MAX_TAPES = 1024


class Tape:
    """Raises `LookupError` if the call used memory other than its inputs and its kernels' outputs."""

    def __init__(self, record: launch.Record, inputs: Sequence[Tensor], result: Tensor) -> None:
        allocations = record.allocations or []
        buffers = [*inputs, *allocations]
        self._allocations = [(tensor.shape, tensor.dtype) for tensor in allocations]
        self._result = {id(tensor): index for index, tensor in enumerate(allocations)}[id(result)]
        self._launches = [
            (call, [(place, *_locate(address, buffers)) for place, address in call.addresses.items() if address])
            for call in record.launches
        ]

    def play(self, addresses: list[int], device: torch.device) -> Tensor:
        """`addresses` are the inputs'."""
        outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self._allocations]
        addresses = addresses + [tensor.data_ptr() for tensor in outputs]
        for call, places in self._launches:
            for place, buffer, offset in places:
                call.move(place, addresses[buffer] + offset)
            call.start()
        return outputs[self._result]


class _Slot:
    tape: Tape | None = None


def taped(run: Callable[[], Tensor], inputs: Sequence[Tensor], key: Hashable) -> Tensor:
    """`run()`, which reads only `inputs`. Calls with one key must have the same shapes, strides and dtypes."""
    device = inputs[0].device
    addresses = [tensor.data_ptr() for tensor in inputs]
    usual = device.type == "cuda" and device.index == torch.cuda.current_device() and not launch.is_precompiling()
    if not usual or any(address % 16 or tensor.device != device for address, tensor in zip(addresses, inputs)):
        return run()
    slot = _slot(key, device.index, threading.get_ident())  # playing writes into the tape
    if slot.tape:
        return slot.tape.play(addresses, device)
    with launch.recording(keep_allocations=True) as record:
        result = run()
    # A kernel that was launched twice was being checked against its reference.
    if len(record.launches) == len(record.kernels) and len(set(addresses)) == len(addresses):
        with contextlib.suppress(LookupError):
            slot.tape = Tape(record, inputs, result)
    return result


@functools.lru_cache(MAX_TAPES)
def _slot(key: Hashable, device: int, thread: int) -> _Slot:
    return _Slot()


def _locate(address: int, buffers: Sequence[Tensor]) -> tuple[int, int]:
    """The buffer that an address lies in, and how far in."""
    for index, buffer in enumerate(buffers):
        offset = address - buffer.data_ptr()
        if 0 <= offset < buffer.nbytes:
            return index, offset
    raise LookupError(address)
