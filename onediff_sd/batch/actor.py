"""The worker as Ray runs it. Rows, graphs and images travel through Ray, so it needs no folder to write to."""

import contextlib
import dataclasses
import os
import pickle
import tempfile
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import diffusers
import ray
import transformers

from onediff_sd.batch.rows import Outcome, Row
from onediff_sd.batch.worker import Model, Worker
from onediff_sd.errors import OneDiffError, log
from onediff_sd.generation.model_options import ModelOptions
from onediff_sd.pipeline import graph_folder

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
        self._setup, self._generating, self._stack = setup, ThreadPoolExecutor(1), contextlib.ExitStack()
        self._stack.enter_context(setup.console())
        for library in (diffusers, transformers):  # Ray would pass on each update of a bar as a line
            library.utils.logging.disable_progress_bar()
        if setup.working_directory.is_dir():
            os.chdir(setup.working_directory)
        self._loading = self._generating.submit(self._load)

    @property
    def _worker(self) -> Worker:
        """A fault in loading is raised here, since Ray hands on a call's exception whole, but not a constructor's."""
        return self._loading.result()

    def _load(self) -> Worker:
        worker = Worker(self._setup.options)
        if self._setup.settings not in (None, worker.describe(()).settings):
            raise OneDiffError("Two nodes have different files for this model, its calibration or its LoRAs.")
        with tempfile.TemporaryDirectory() as folder:
            for name, contents in (ray.get(self._setup.graphs) if self._setup.graphs else {}).items():
                Path(folder, name).write_bytes(contents)
                worker.compiled[name].load_graph(Path(folder, name))
        return worker

    def describe(self, steps: Collection[int]) -> Model:
        return self._worker.describe(steps)

    def graphs(self) -> Graphs:
        with tempfile.TemporaryDirectory() as folder:
            graph_folder.save(self._worker.compiled, Path(folder))
            return {path.name: path.read_bytes() for path in Path(folder).iterdir()}

    def generate(self, rows: list[Row]) -> list[Outcome]:
        try:
            generated = self._generating.submit(self._worker.generate, rows).result()
        except OneDiffError as error:  # this process's GPU is of no more use; Ray starts another process
            log.error("%s", error)
            os._exit(1)
        return list(map(self._worker.encode, rows, generated))


class PoolActor(Actor):
    """As Ray Data calls it. It gets no rows until it has loaded."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._loading.result()
        log.info("Ready to generate.")

    def __call__(self, item: dict[str, bytes]) -> list[dict[str, Any]]:
        return [outcome._asdict() for outcome in self.generate(pickle.loads(item["rows"]))]
