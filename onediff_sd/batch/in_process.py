"""One worker in this process. Threads encode and write a batch's images while the next is generated."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from PIL import Image

from onediff_sd.batch.job import Engine
from onediff_sd.batch.rows import Outcome, Row
from onediff_sd.batch.worker import Worker
from onediff_sd.generation.model_options import ModelOptions
from onediff_sd.pipeline import graph_folder


@contextlib.contextmanager
def started(options: ModelOptions) -> Iterator[Engine]:
    yield InProcess(Worker(options))


class InProcess:
    def __init__(self, worker: Worker) -> None:
        self._worker, self.describe = worker, worker.describe

    def generate(self, batches: list[list[Row]], keep: Callable[[Outcome], None]) -> None:
        worker = self._worker

        def write(row: Row, generated: Image.Image | str) -> None:
            keep(worker.encode(row, generated))

        with ThreadPoolExecutor() as threads:
            writing: list[Future[None]] = []
            for rows in batches:
                earlier, writing = writing, [threads.submit(write, *pair) for pair in zip(rows, worker.generate(rows))]
                _wait(earlier)  # so that a slow disk cannot fill the memory, and a full one stops the job
            _wait(writing)
        if worker.options.save_graph:
            graph_folder.save(worker.compiled, worker.options.graph_dir)


def _wait(writing: list[Future[None]]) -> None:
    for future in writing:
        future.result()
