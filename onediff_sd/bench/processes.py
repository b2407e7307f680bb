"""New processes, each for one measurement."""

import contextlib
import importlib
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

from onediff_sd.noise import hide_noise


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
                return worker.submit(function, *arguments)

        yield run_alone


def _import(modules: tuple[str, ...]) -> None:
    for module in modules:
        importlib.import_module(module)
