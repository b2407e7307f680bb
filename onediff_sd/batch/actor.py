"""The worker as Ray runs it. Rows and images travel through Ray."""

import functools
import pickle
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from onediff_sd.batch.rows import Outcome, Row
from onediff_sd.batch.worker import Worker, encode
from onediff_sd.cluster import node
from onediff_sd.cluster.node import Graphs, Settings, Setup
from onediff_sd.errors import OneDiffError, log
from onediff_sd.generation import fingerprints
from onediff_sd.generation.request import Request


class Batch(NamedTuple):
    rows: list[Row]
    files: dict[Path, str]  # the fingerprints of its LoRAs and images on the command's node


class Actor:
    """Calls may overlap: one thread generates for them all, and each encodes its own images meanwhile."""

    def __init__(self, setup: Setup) -> None:
        self._fingerprint = functools.lru_cache(maxsize=1024)(fingerprints.of_request_file)
        self._generating = ThreadPoolExecutor(1)
        self._loading = self._generating.submit(lambda: Worker(setup.load()))

    @property
    def _worker(self) -> Worker:
        """A fault in loading is raised here, since Ray hands on a call's exception whole, but not a constructor's."""
        return self._loading.result()

    def settings(self) -> Settings:
        return self._worker.settings()

    def resolve(self, requests: Sequence[Request]) -> list[Request | str]:
        return self._worker.resolve(requests)

    def has_long_prompts(self, requests: Sequence[Request]) -> bool:
        return self._worker.has_long_prompts(requests)

    def graphs(self) -> Graphs:
        return node.graphs_of(self._worker.engine)

    def generate(self, batch: Batch) -> list[Outcome]:
        worker = self._worker  # once it has loaded, this process is in the command's working directory
        faults = {row.number: fault for row in batch.rows if (fault := self._file_fault(row, batch))}
        rows = [row for row in batch.rows if row.number not in faults]
        try:
            generated = self._generating.submit(worker.generate, rows).result()
        except OneDiffError as error:
            log.error("%s", error)
            node.leave()
        failed = [Outcome(number, error=fault) for number, fault in faults.items()]
        return failed + [encode(row, result) for row, result in zip(rows, generated)]

    def _file_fault(self, row: Row, batch: Batch) -> str | None:
        for path in row.request.files:
            try:
                if self._fingerprint(path) != batch.files[path]:
                    return f"The node {socket.gethostname()} has another {path} than the command's node."
            except OneDiffError as error:
                return f"On the node {socket.gethostname()}: {error}"
        return None


class PoolActor(Actor):
    """As Ray Data calls it. It gets no rows until it has loaded."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if error := self._loading.exception():
            log.error("A worker failed to load: %s", error)
            raise error
        log.info("Ready to generate.")

    def __call__(self, item: dict[str, bytes]) -> list[dict[str, Any]]:
        return [outcome._asdict() for outcome in self.generate(pickle.loads(item["batch"]))]
