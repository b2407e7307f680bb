"""The one thread that runs the model, and the queue of images in front of it."""

import contextlib
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from PIL import Image

from onediff_sd.errors import OneDiffError, log
from onediff_sd.generation.engine import Engine
from onediff_sd.generation.request import Request
from onediff_sd.serve.errors import ApiError, as_api_error, summary

STEPS_AHEAD = 3  # of the GPU: enough to keep it busy, and few enough that a dropped image soon stops
# How CUDA's runtime and driver, cuBLAS and cuDNN say it. They allocate outside PyTorch's allocator.
OUT_OF_MEMORY = re.compile(r"CUDA error: out of memory|CUDA_ERROR_OUT_OF_MEMORY|_STATUS_\w*ALLOC\w*_FAILED")


class Generated(NamedTuple):
    image: Image.Image
    batch_size: int
    queue_seconds: float
    is_flagged: bool  # by the safety checker


@dataclass(eq=False)
class _Task:
    """One image. Its future is never marked as running, so it can be cancelled until it has a result."""

    request: Request
    key: Hashable
    is_private: bool
    future: Future[Generated] = field(default_factory=Future)
    queued_at: float = field(default_factory=time.perf_counter)

    def finish(self, outcome: Generated | ApiError) -> None:
        with contextlib.suppress(InvalidStateError):  # it was cancelled
            if isinstance(outcome, ApiError):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)


class _Abandoned(Exception):
    """Nobody waits for any image of the running batch."""


class Batcher:
    """The oldest image always runs next, at once, with those behind it that fit. So none starves or waits for company.

    `flag` is the safety checker. `on_gpu_failure` is called once the GPU is of no more use to this process.
    """

    def __init__(
        self,
        engine: Engine,
        batch_size: int,
        flag: Callable[[list[Image.Image]], list[bool]] | None,
        on_gpu_failure: Callable[[], None],
    ) -> None:
        self.captures = 0  # as of the last batch
        self._engine = engine
        self.batch_size = batch_size
        self._flag = flag
        self._on_gpu_failure = on_gpu_failure
        self._waiting: list[_Task] = []
        self._changed = threading.Condition()
        self.is_closed = False
        self._thread = threading.Thread(target=self._work, name="onediff_sd-batcher", daemon=True)
        self._thread.start()

    def submit(self, request: Request, is_private: bool = True) -> list[Future[Generated]]:
        """A future for each image of a resolved request. Cancel one to drop its image.

        A library's error may quote a prompt, so it is told only for a request that is not private, as the warm-up's.
        """
        tasks = [_Task(single, single.batch_key(), is_private) for single in request.one_for_each_image()]
        with self._changed:
            if self.is_closed:
                raise _stopped()
            self._waiting = [task for task in self._waiting if not task.future.cancelled()] + tasks
            self._changed.notify()
        return [task.future for task in tasks]

    def close(self) -> None:
        """Fail what is left, and wait for the thread."""
        self._stop()
        self._thread.join()

    def _stop(self) -> None:
        with self._changed:
            self.is_closed = True
            for task in self._waiting:
                task.finish(_stopped())
            self._waiting = []
            self._changed.notify()

    def _work(self) -> None:
        while not self.is_closed:
            self._run(self._next_batch())

    def _next_batch(self) -> list[_Task]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self.is_closed)
            wanted = [task for task in self._waiting if not task.future.cancelled()]
            batch = [task for task in wanted if task.key == wanted[0].key][: self.batch_size]
            self._waiting = [task for task in wanted if task not in batch]
        return batch

    def _run(self, batch: Sequence[_Task]) -> None:
        """If a batch fails, its images run one by one, so that only the one at fault fails."""
        batch = [task for task in batch if not task.future.cancelled()]
        if not batch:
            return
        fault = _stopped() if self.is_closed else self._attempt(batch)
        if fault is None:
            return
        if len(batch) == 1:
            batch[0].finish(fault)
            return
        for task in batch:
            self._run([task])

    def _attempt(self, batch: Sequence[_Task]) -> ApiError | None:
        """The fault is returned without its traceback, which would hold the failed batch's memory."""
        try:
            self._generate(batch)
        except _Abandoned:
            return _stopped()
        except Exception as error:  # noqa: BLE001 (no request may end this thread)
            return self._fault_of(error, batch)
        return None

    def _fault_of(self, error: Exception, batch: Sequence[_Task]) -> ApiError:
        is_private = any(task.is_private for task in batch)
        cause = summary(error) if is_private else f"{summary(error)}: {error}"
        if self._has_gpu_failed(error):
            log.error("The GPU failed with %s.", cause)
            self._stop()
            self._on_gpu_failure()
            return _stopped() if is_private else ApiError(cause)
        if isinstance(error, OneDiffError):
            fault = as_api_error(error)
        elif not is_private:
            fault = ApiError(cause)
        elif OUT_OF_MEMORY.search(str(error)):
            fault = ApiError("The GPU ran out of memory. Ask for fewer or smaller images.")
        else:
            return as_api_error(error)
        log.warning("A batch of %d failed: %s", len(batch), fault)
        return fault

    def _generate(self, batch: Sequence[_Task]) -> None:
        started_at = time.perf_counter()
        queued_steps: deque[torch.cuda.Event] = deque()

        def on_step(done: int, total: int) -> None:
            if self._engine.device.type == "cuda":
                queued_steps.append(torch.cuda.current_stream(self._engine.device).record_event())
            if len(queued_steps) > STEPS_AHEAD:
                queued_steps.popleft().synchronize()
            if self.is_closed or all(task.future.cancelled() for task in batch):
                raise _Abandoned

        results = self._engine.generate_batch([task.request for task in batch], on_step=on_step)
        images = [image for (image,) in results]
        flags = self._flag(images) if self._flag else [False] * len(images)
        self.captures = self._engine.count_captures()
        for task, image, is_flagged in zip(batch, images, flags):
            task.finish(Generated(image, len(batch), started_at - task.queued_at, is_flagged))

    def _has_gpu_failed(self, error: Exception) -> bool:
        """A fatal CUDA error comes back from every later call, in whichever form a library first reported it."""
        if self._engine.device.type == "cuda":
            try:
                torch.cuda.synchronize(self._engine.device)
            except RuntimeError:
                return True
        return isinstance(error, torch.AcceleratorError) and not OUT_OF_MEMORY.search(str(error))


def _stopped() -> ApiError:
    return ApiError("The server is stopping. Try again.", status=503, code="unavailable")
