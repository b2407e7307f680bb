"""Gives each job a new process. Jobs may prepare side by side, but are timed one at a time.

A job is a set of tasks. A task is a generator that prepares, yields `TURN`, and then measures
while all other processes are idle. It may yield figures at any time.
"""

import contextlib
import gc
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection

import diffusers
import torch
import transformers
from torch._dynamo.exc import TorchDynamoException

from onediff_sd.bench.plan import Figures
from onediff_sd.errors import OneDiffError, log
from onediff_sd.utils.log_filters import hide_noise

EXIT_SECONDS = 30  # for a process that has finished its job

TURN = None
Task = Iterator[Figures | None]
Result = tuple["Job", Figures]


@dataclass(frozen=True)
class Job:
    model: str
    variant: str
    name: str
    set_up: Callable[[], dict[str, Task]]  # gives the tasks by name; it is pickled

    def __str__(self) -> str:
        return f"{self.model}: {self.variant}, {self.name}"


def run(jobs: Sequence[Job], parallel: int = 1, timeout: float | None = None) -> Iterator[Result]:
    """Figures as they arrive. A job that is not prepared after `timeout` seconds is given up."""
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(contextlib.closing(_Worker(job))) for job in jobs]
        for worker in workers:  # all have done their imports before any clock runs
            yield from worker.results()
        for start in range(0, len(workers), parallel):
            wave = workers[start : start + parallel]
            deadline = None if timeout is None else time.monotonic() + timeout
            for worker in wave:
                worker.resume("Preparing")
            for worker in wave:
                yield from worker.results(deadline)
            for worker in wave:
                worker.resume("Timing")
                yield from worker.results()
                worker.process.join(EXIT_SECONDS)
                worker.close()


def events(job: Job) -> Task:
    """The job's tasks as one task: all prepare, then all measure. One that fails stops no other."""
    tasks = []
    try:
        tasks = [_guarded(job, name, task) for name, task in job.set_up().items()]
    except Exception as error:  # noqa: BLE001
        yield _failure(job, job.name, error)
    for task in tasks:
        yield from itertools.takewhile(lambda event: event is not TURN, task)
    yield TURN
    for task in tasks:
        yield from task


def _guarded(job: Job, name: str, task: Task) -> Task:
    try:
        yield from task
    except Exception as error:  # noqa: BLE001
        yield _failure(job, name, error)


def _failure(job: Job, name: str, error: Exception) -> Figures:
    expected = isinstance(error, OneDiffError | TorchDynamoException | torch.OutOfMemoryError)
    cause = str(error) if expected else repr(error)
    traceback = None if expected else error
    log.warning("%s failed on %s, at %s: %s", job.variant, job.model, name, cause, exc_info=traceback)
    return {"failed": {name: cause}}


class _Worker:
    """A job's process, as the parent sees it. It pauses after importing, preparing and measuring."""

    def __init__(self, job: Job) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.job = job
        self.connection, theirs = spawn.Pipe()
        self.process = spawn.Process(target=_work, args=(theirs,))
        self.process.start()
        theirs.close()
        self.connection.send(job)

    def resume(self, activity: str) -> None:
        if not self.connection.closed:
            log.info("%s %s", activity, self.job)
            with contextlib.suppress(ConnectionError):  # `results` reports a dead process
                self.connection.send(TURN)

    def results(self, deadline: float | None = None) -> Iterator[Result]:
        """Until the process pauses."""
        if self.connection.closed:
            return
        try:
            while self.connection.poll(None if deadline is None else max(0, deadline - time.monotonic())):
                figures = self.connection.recv()
                if figures is TURN:
                    return
                yield self.job, figures
            cause = "It was not prepared within --prepare_timeout."
        except (EOFError, ConnectionError):
            self.process.join()
            cause = f"Its process ended with status {self.process.exitcode}."
        self.close()
        yield self.job, _failure(self.job, self.job.name, OneDiffError(cause))

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()


def _work(connection: Connection) -> None:
    def pause() -> None:
        gc.collect()
        torch.cuda.empty_cache()  # the others need the memory
        connection.send(TURN)
        connection.recv()

    hide_noise()
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt), torch.no_grad():
        job = connection.recv()  # imports what the job needs
        pause()
        for event in events(job):
            if event is TURN:
                pause()
            else:
                connection.send(event)
        connection.send(TURN)
