"""The worker as Ray runs it. Rows, graphs and images travel through Ray, so it needs no folder to write to."""

import contextlib
import dataclasses
import os
import pickle
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import ray

from onediff_sd.batch.rows import Outcome, Row
from onediff_sd.batch.worker import Worker, encode
from onediff_sd.errors import OneDiffError, log
from onediff_sd.generation.model_options import ModelOptions
from onediff_sd.generation.request import Request
from onediff_sd.pipeline import graph_folder
from onediff_sd.pipeline.compiling import compiled_parts

Console = Callable[[], AbstractContextManager[None]]
Graphs = dict[str, bytes]  # by file name


@dataclasses.dataclass(frozen=True)
class Setup:
    options: ModelOptions
    console: Console  # what the command shows of the log
    working_directory: Path
    graphs: Any = None  # Ray's reference to them
    settings: dict[str, Any] | None = None  # those of the first worker, which the others must match


class Actor:
    """Calls may overlap: one thread generates for them all, and each encodes its own images meanwhile."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._generating = ThreadPoolExecutor(1)
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(setup.console())
        if setup.working_directory.is_dir():
            os.chdir(setup.working_directory)
        self._loading = self._generating.submit(self._load)

    @property
    def _worker(self) -> Worker:
        """A fault in loading is raised here, since Ray hands on a call's exception whole, but not a constructor's."""
        return self._loading.result()

    def _load(self) -> Worker:
        worker = Worker(self._setup.options)
        if self._setup.settings and self._setup.settings != worker.settings():
            raise OneDiffError("Two nodes have different files for this model or its calibration.")
        graphs: Graphs = ray.get(self._setup.graphs) if self._setup.graphs else {}
        with tempfile.TemporaryDirectory() as folder:
            for name, part in compiled_parts(worker.engine.pipe).items():
                path = Path(folder, graph_folder.script_name(name))
                if path.name in graphs:
                    path.write_bytes(graphs[path.name])
                    part.load_graph(path)
        return worker

    def settings(self) -> dict[str, object]:
        return self._worker.settings()

    def resolve(self, requests: Sequence[Request]) -> list[Request | str]:
        return self._worker.resolve(requests)

    def has_long_prompts(self, requests: Sequence[Request]) -> bool:
        return self._worker.has_long_prompts(requests)

    def graphs(self) -> Graphs:
        with tempfile.TemporaryDirectory() as folder:
            graph_folder.save(compiled_parts(self._worker.engine.pipe), Path(folder))
            return {path.name: path.read_bytes() for path in Path(folder).iterdir()}

    def generate(self, rows: list[Row]) -> list[Outcome]:
        try:
            generated = self._generating.submit(self._worker.generate, rows).result()
        except OneDiffError as error:  # this process's GPU is of no more use; Ray starts another process
            log.error("%s", error)
            os._exit(1)
        return [encode(row, result) for row, result in zip(rows, generated)]


class PoolActor(Actor):
    """As Ray Data calls it. It gets no rows until it has loaded."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._loading.result()
        log.info("Ready to generate.")

    def __call__(self, item: dict[str, bytes]) -> list[dict[str, Any]]:
        return [outcome._asdict() for outcome in self.generate(pickle.loads(item["rows"]))]
