"""New processes, each for one measurement."""

import contextlib
import importlib
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import torch
from torch._dynamo.exc import TorchDynamoException

from onediff_sd.errors import OneDiffError, log
from onediff_sd.utils.log_filters import hide_noise


@contextlib.contextmanager
def fresh_processes(count: int, *modules: str) -> Iterator[Callable[..., Future[Any]]]:
    """Gives a function that runs a call in the next process, and waits for that process to end.

    All import `modules` side by side, before any clock runs.
    """
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1, spawn, initializer=hide_noise)) for _ in range(count)]
        for ready in [worker.submit(_import, modules) for worker in workers]:
            ready.result()

        def run_alone(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
            with workers.pop() as worker:
                return worker.submit(_call, function, *arguments)

        yield run_alone


def figures_or_cause(outcome: Future[dict[str, Any]], contender: str, model: str) -> dict[str, Any]:
    """A failure is reported, so that the other contenders can go on."""
    if (error := outcome.exception()) is None:
        return outcome.result()
    expected = isinstance(error, OneDiffError)
    log.warning("%s failed on %s: %s", contender, model, error, exc_info=None if expected else error)
    return {"failed": str(error) if expected else repr(error)}


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (TorchDynamoException, torch.OutOfMemoryError) as error:  # as they are, not all survive pickling
        raise OneDiffError(f"{type(error).__name__}: {error}") from error


def _import(modules: tuple[str, ...]) -> None:
    for module in modules:
        importlib.import_module(module)
