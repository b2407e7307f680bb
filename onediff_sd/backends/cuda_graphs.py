"""Records each input shape once as a CUDA graph, and replays it."""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onediff_sd.backends.interface import Executable
from onediff_sd.errors import notice_once
from onediff_sd.utils.gc import collector_paused

_recording = threading.Lock()  # PyTorch records one graph at a time


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[Any]
    pool: Any

    @property
    def size(self) -> int:
        return _size(self.inputs)


class Replays:
    """One module's recordings.

    Only one runs at a time, so each works in the memory pool of a larger one, if there is one. A pool never shrinks, so
    all its recordings go when its largest does.
    """

    def __init__(self) -> None:
        self.recordings: OrderedDict[tuple[Executable, Any], Recording] = OrderedDict()
        self._moving = False  # whether the weights have ever moved from under a recording
        self._seen: set[tuple[Executable, Any]] = set()  # since they last did
        self._stream: torch.cuda.Stream | None = None

    @contextlib.contextmanager
    def in_order(self, device: torch.device) -> Iterator[None]:
        """Work inside starts after the last caller's has ended, whichever stream that was on."""
        if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            yield
            return
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream()
            if self._stream not in (None, stream):
                stream.wait_stream(self._stream)
            self._stream = stream
            yield

    def run(
        self, executable: Executable, weights: list[Any], sizes: tuple[Any, ...], inputs: list[Tensor], limit: int
    ) -> list[Any]:
        """Outputs that the caller owns. At most `limit` recordings are kept."""
        shapes = tuple(tensor.shape for tensor in inputs), sizes
        if (recording := self.recordings.get((executable, shapes))) is None or limit < 1:
            fixed, inputs = [*weights, *sizes], [tensor.contiguous() for tensor in inputs]
            executable.prepare(fixed, inputs, shapes)
            # Weights that move for every image, as an upcast VAE's do, would make each recording in vain.
            wait = self._moving and (executable, shapes) not in self._seen
            self._seen.add((executable, shapes))
            if limit < 1 or wait or not self._can_record(executable):
                return _owned(executable(fixed, inputs))
            while len(self.recordings) >= limit:
                self._drop(next(iter(self.recordings)))
            recording = self.recordings[executable, shapes] = self._record(executable, fixed, inputs)
        self.recordings.move_to_end((executable, shapes))
        if inputs:
            torch._foreach_copy_(recording.inputs, inputs)
        recording.graph.replay()
        return _owned(recording.outputs)

    def _can_record(self, executable: Executable) -> bool:
        if executable.device.type != "cuda" or not executable.recordable or torch.cuda.is_current_stream_capturing():
            return False
        if executable.host_work is not None:
            notice_once("A compiled module has a tensor on the CPU, so its kernels launch one by one, which is slower.")
        return executable.host_work is None

    @collector_paused()  # freeing a dropped model's CUDA graph in the middle of this one would spoil it
    def _record(self, executable: Executable, fixed: list[Any], inputs: list[Tensor]) -> Recording:
        graph, inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
        pool = next((held.pool for held in self.recordings.values() if held.size >= _size(inputs)), None)
        with _recording, torch.cuda.graph(graph, pool, side_stream(executable.device), "thread_local"):
            outputs = executable(fixed, inputs)
        return Recording(graph, inputs, outputs, graph.pool())

    def _drop(self, key: tuple[Executable, Any]) -> None:
        dropped = self.recordings.pop(key)
        sharing = {other: held.size for other, held in self.recordings.items() if held.pool == dropped.pool}
        if all(size < dropped.size for size in sharing.values()):
            for other in sharing:
                del self.recordings[other]

    def forget(self, executable: Executable) -> None:
        self.recordings = OrderedDict(item for item in self.recordings.items() if item[0][0] is not executable)

    def clear(self) -> None:
        self._moving |= bool(self.recordings)
        self.recordings.clear()
        self._seen.clear()


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # not of the pool that callers' streams are dealt from in turn


def _size(inputs: list[Tensor]) -> int:
    """Working memory grows with it."""
    return sum(tensor.numel() for tensor in inputs)


def _owned(outputs: list[Any]) -> list[Any]:
    return [x.clone(memory_format=torch.contiguous_format) if isinstance(x, Tensor) else x for x in outputs]
