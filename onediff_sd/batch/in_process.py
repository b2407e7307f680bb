"""One worker in this process. Threads encode and write a batch's images while the next is generated."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from PIL import Image

from onediff_sd.batch.rows import Outcome, Row
from onediff_sd.batch.worker import Worker, encode
from onediff_sd.generation.engine import Engine
from onediff_sd.generation.model_options import ModelOptions


class InProcess(Worker):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__(Engine.from_options(options))
        self.options = options
        if options.load_graph:
            self.engine.load_graphs()

    def generate_all(self, batches: list[list[Row]], keep: Callable[[Outcome], None]) -> None:
        def write(row: Row, generated: Image.Image | str) -> None:
            keep(encode(row, generated))

        with ThreadPoolExecutor() as threads:
            writing: list[Future[None]] = []
            for rows in batches:
                earlier = writing
                writing = [threads.submit(write, *pair) for pair in zip(rows, self.generate(rows))]
                _wait(earlier)  # so that a slow disk cannot fill the memory, and a full one stops the job
            _wait(writing)
        if self.options.save_graph:
            self.engine.save_graphs()


def _wait(writing: list[Future[None]]) -> None:
    for future in writing:
        future.result()
