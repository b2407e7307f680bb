"""Records each input shape once as a CUDA graph, and replays it."""

import contextlib
import functools
import itertools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from onediff_sd.backends.interface import Executable
from onediff_sd.errors import notice_once
from onediff_sd.utils.gc import collector_paused

Shapes = tuple[tuple[torch.Size, ...], tuple[float, ...]]  # the inputs' shapes, and the sizes that a graph takes
Key = tuple[Executable, Shapes]

MAX_SEEN = 256

_recording = threading.Lock()  # PyTorch records one graph at a time
_serials = itertools.count()
_on_prelude: ContextVar[Callable[[list[object]], None] | None] = ContextVar("on_prelude", default=None)


def end_prelude(results: list[object]) -> None:
    """In a graph, the mark after its prelude. `results` are all that the rest reads of that."""
    if on_prelude := _on_prelude.get():
        on_prelude(results)


@dataclass(eq=False)
class Prelude:
    """A CUDA graph of its own, for the work that an image's steps share."""

    graph: torch.cuda.CUDAGraph
    results: list[object]  # held, so that no later work takes their memory
    token: object | None = None  # of the inputs and weights that they now stand for


@dataclass(eq=False)
class Recording:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[object]
    pool: Hashable
    device: torch.device
    prelude: Prelude | None
    serial: int = field(default_factory=_serials.__next__)
    thread: threading.Thread = field(default_factory=threading.current_thread)  # that made it
    replays: int = 0

    @property
    def size(self) -> int:
        return _size(self.inputs)


class StreamOrder:
    """Work starts after the last caller's has ended, whichever stream that was on."""

    def __init__(self) -> None:
        self._stream: torch.cuda.Stream | None = None

    @contextlib.contextmanager
    def __call__(self, device: torch.device) -> Iterator[None]:
        if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            yield
            return
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream(device)
            if self._stream not in (None, stream):
                stream.wait_stream(self._stream)
            self._stream = stream
            yield


class SharedMemory:
    """For modules that run one at a time: one pool, and one buffer for all inputs or outputs of a kind."""

    def __init__(self) -> None:
        self.in_order = StreamOrder()
        self.recordings: weakref.WeakSet[Recording] = weakref.WeakSet()
        self._buffers: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()

    def holding(self, values: Sequence[object], role: str) -> list[Any]:
        """Copies each tensor into its buffer."""
        return [self._holding(x, (role, place)) if isinstance(x, Tensor) else x for place, x in enumerate(values)]

    def _holding(self, x: Tensor, place: Hashable) -> Tensor:
        key = (place, x.shape, x.dtype, x.device)
        buffer = self._buffers.get(key)
        if buffer is None:
            buffer = self._buffers[key] = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        return buffer.copy_(x)


class CudaGraphs:
    """One module's recordings.

    Only one runs at a time, so each works in the memory pool of a larger one, if there is one. A pool never
    shrinks, so all its recordings go when its largest does.
    """

    def __init__(self, shared: SharedMemory | None = None) -> None:
        self.recordings: OrderedDict[Key, Recording] = OrderedDict()
        self.in_order = shared.in_order if shared else StreamOrder()
        self._shared = shared
        self._moving = False  # whether the weights have ever moved from under a recording
        # The shapes seen since they last did, and those that repaid a recording before. They go by thread,
        # since each must have run a graph once to have the cuBLAS and cuDNN handles that recording it needs.
        self._seen: set[tuple[Key, threading.Thread]] = set()

    def run(
        self,
        executable: Executable,
        weights: Sequence[object],
        sizes: tuple[float, ...],
        inputs: list[Tensor],
        limit: int,
        token: object | None = None,
        layout: torch.memory_format = torch.contiguous_format,
    ) -> list[object]:
        """Outputs that the caller owns, in `layout`. At most `limit` recordings are kept.

        A prelude is skipped if it last ran for the same `token`.
        """
        shapes = (tuple(tensor.shape for tensor in inputs), sizes)
        key = (executable, shapes)
        if key not in self.recordings or limit < 1:
            fixed = [*weights, *sizes]
            inputs = executable.laid_out(inputs)
            executable.prepare(fixed, inputs, shapes)
            if limit < 1 or self._would_be_in_vain(key) or not _can_record(executable):
                return _owned(executable(fixed, inputs), layout)
            while len(self.recordings) >= limit:
                self._drop(next(iter(self.recordings)))
            self.recordings[key] = self._record(executable, fixed, inputs)
        self.recordings.move_to_end(key)
        recording = self.recordings[key]
        if inputs:
            torch._foreach_copy_(recording.inputs, inputs)
        self._replay(recording, token)
        return _owned(recording.outputs, layout)

    def _replay(self, recording: Recording, token: object | None) -> None:
        for other in self.recordings.values():
            if other.prelude and other.serial > recording.serial:  # its results may lie in this one's working memory
                other.prelude.token = None
        prelude = recording.prelude
        if prelude and (token is None or token is not prelude.token):
            prelude.graph.replay()
            prelude.token = token
        recording.graph.replay()
        recording.replays += 1

    def forget(self, executable: Executable) -> None:
        self.recordings = OrderedDict(item for item in self.recordings.items() if item[0][0] is not executable)

    def clear(self) -> None:
        self._moving |= bool(self.recordings)
        self._seen = {(key, held.thread) for key, held in self.recordings.items() if held.replays > 1}
        self.recordings.clear()

    def _would_be_in_vain(self, key: Key) -> bool:
        """Offloaded weights move for every image, so a shape must come a second time to be recorded."""
        sighting = (key, threading.current_thread())
        if not self._moving or sighting in self._seen:
            return False
        if len(self._seen) >= MAX_SEEN:
            self._seen.clear()
        self._seen.add(sighting)
        return True

    @collector_paused()  # freeing a dropped model's CUDA graph in the middle of this one would spoil it
    def _record(self, executable: Executable, fixed: list[object], inputs: list[Tensor]) -> Recording:
        shared = self._shared
        if shared:
            inputs = shared.holding(inputs, "input")
            hosts = [held for held in shared.recordings if held.device == executable.device]
        else:
            inputs = [tensor.clone() for tensor in inputs]
            hosts = [held for held in self.recordings.values() if held.size >= _size(inputs)]
        pool: Any = hosts[0].pool if hosts else None
        buffers = shared
        with _recording:
            # That allocator cannot give back what a capture leaves allocated, so the outputs' buffers are made first.
            if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
                buffers = shared or SharedMemory()
                held = buffers.holding(_warm_up(executable, fixed, inputs), "output")  # noqa: F841 (keeps them alive)

            def run() -> list[object]:
                outputs = executable(fixed, inputs)
                return buffers.holding(outputs, "output") if buffers else outputs

            prelude, graph, outputs = _capture(run, pool, executable.device, split=buffers is None)
        recording = Recording(graph, inputs, outputs, graph.pool(), executable.device, prelude)
        if shared:
            shared.recordings.add(recording)
        return recording

    def _drop(self, key: Key) -> None:
        dropped = self.recordings.pop(key)
        sharing = {other: held.size for other, held in self.recordings.items() if held.pool == dropped.pool}
        if all(size < dropped.size for size in sharing.values()):
            for other in sharing:
                del self.recordings[other]


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # not of the pool that callers' streams are dealt from in turn


def _capture(
    run: Callable[[], list[object]], pool: Any, device: torch.device, split: bool
) -> tuple[Prelude | None, torch.cuda.CUDAGraph, list[object]]:
    """With `split`, a second CUDA graph begins where `run` ends its prelude."""
    prelude = None
    graph = torch.cuda.CUDAGraph()
    capturing = contextlib.ExitStack()

    def begin_second(results: list[object]) -> None:
        nonlocal prelude, graph
        capturing.close()
        prelude = Prelude(graph, results)
        graph = torch.cuda.CUDAGraph()
        capturing.enter_context(torch.cuda.graph(graph, prelude.graph.pool(), side_stream(device), "thread_local"))

    token = _on_prelude.set(begin_second if split else None)
    try:
        with capturing:
            capturing.enter_context(torch.cuda.graph(graph, pool, side_stream(device), "thread_local"))
            outputs = run()
    finally:
        _on_prelude.reset(token)
    return prelude, graph, outputs


def _warm_up(executable: Executable, fixed: list[object], inputs: list[Tensor]) -> list[object]:
    """A run on the recording's stream, which gets its own cuBLAS workspace at its first."""
    stream = side_stream(executable.device)
    stream.wait_stream(torch.cuda.current_stream())
    with executable.keeping_generators(), torch.cuda.stream(stream):
        outputs = executable(fixed, inputs)
    stream.synchronize()
    return outputs


def _can_record(executable: Executable) -> bool:
    if executable.device.type != "cuda" or not executable.recordable or torch.cuda.is_current_stream_capturing():
        return False
    if executable.host_work is not None:
        notice_once("A compiled module has a tensor on the CPU, so its kernels launch one by one, which is slower.")
    return executable.host_work is None


def _size(inputs: list[Tensor]) -> int:
    """Working memory grows with it."""
    return sum(tensor.numel() for tensor in inputs)


def _owned(outputs: list[object], layout: torch.memory_format) -> list[object]:
    return [x.clone(memory_format=layout) if isinstance(x, Tensor) else x for x in outputs]
