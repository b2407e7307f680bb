"""How a worker's process gets its `Engine`. Graphs travel through Ray, so no node needs a folder to write to."""

import contextlib
import dataclasses
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NoReturn

import ray

from onediff_sd.errors import OneDiffError, log
from onediff_sd.generation import fingerprints
from onediff_sd.generation.engine import Engine
from onediff_sd.generation.model_options import FILE_OPTIONS, ModelOptions
from onediff_sd.pipeline import graph_folder
from onediff_sd.pipeline.compiling import compiled_parts
from onediff_sd.utils.files import write_atomically

Console = Callable[[], AbstractContextManager[None]]  # sets up the log as the command shows it
Graphs = dict[str, bytes]  # by file name
Settings = dict[str, object]

_consoles = contextlib.ExitStack()  # open for the life of a worker's process


class LoadError(OneDiffError):
    """A worker could not get its `Engine`, which may be the fault of its node alone."""

    node_id: str


@dataclasses.dataclass(frozen=True)
class Setup:
    """Made in the command's process, and loaded in a worker's."""

    options: ModelOptions
    console: Console
    working_directory: Path
    relative_paths: tuple[str, ...]  # those of the options that need it
    graphs: ray.ObjectRef | None = None  # of the first worker
    settings: Settings | None = None  # of the first worker, which the others must match

    @classmethod
    def here(cls, options: ModelOptions, console: Console) -> "Setup":
        return cls(options, console, Path.cwd(), tuple(_relative_paths(options)))

    def after_first(self, graphs: Graphs, settings: Settings) -> "Setup":
        """For the other workers, given what the first one compiled and loaded."""
        options = dataclasses.replace(self.options, load_graph=False)
        return dataclasses.replace(self, options=options, graphs=ray.put(graphs), settings=settings)

    def keep_graphs(self, graphs: Graphs) -> None:
        """Write them, if the command was asked to."""
        if self.options.save_graph:
            for name, contents in graphs.items():
                write_atomically(self.options.graph_dir / name, contents)

    def load(self) -> Engine:
        _consoles.enter_context(self.console())
        try:
            return self._load()
        except (OneDiffError, OSError, RuntimeError) as cause:
            error = LoadError(f"On the node {socket.gethostname()}: {cause}")
            error.node_id = ray.get_runtime_context().get_node_id()
            raise error from cause

    def _load(self) -> Engine:
        self._enter_working_directory()
        engine = Engine.from_options(self.options)
        if self.settings:
            self._check_same(fingerprints.of_engine(engine))
        if self.options.load_graph:
            engine.load_graphs()
        if self.graphs:
            _load_graphs(engine, ray.get(self.graphs))
        return engine

    def _enter_working_directory(self) -> None:
        if self.working_directory.is_dir():
            os.chdir(self.working_directory)
            return
        absent = f"The command's working directory, {self.working_directory}, is missing"
        if self.relative_paths:
            raise OneDiffError(f"{absent}, so {self.relative_paths[0]} cannot be found. Give absolute paths.")
        log.warning("%s on the node %s, so only absolute paths work there.", absent, socket.gethostname())

    def _check_same(self, settings: Settings) -> None:
        for name, value in (self.settings or {}).items():
            if settings[name] != value:
                raise OneDiffError(f"Its {name} differs from the first worker's. Give every node the same files.")


def graphs_of(engine: Engine) -> Graphs:
    with tempfile.TemporaryDirectory() as folder:
        graph_folder.save(compiled_parts(engine.pipe), Path(folder))
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def leave() -> NoReturn:
    """For a process whose GPU has failed. Ray starts another."""
    os._exit(1)


def _load_graphs(engine: Engine, graphs: Graphs) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, part in compiled_parts(engine.pipe).items():
            path = Path(folder, graph_folder.script_name(name))
            if path.name in graphs:
                path.write_bytes(graphs[path.name])
                part.load_graph(path)


def _relative_paths(options: ModelOptions) -> Iterator[str]:
    for name in (*FILE_OPTIONS, "graph_dir") if options.load_graph else FILE_OPTIONS:
        value = getattr(options, name)
        for source in value if isinstance(value, tuple) else [value]:
            if source and Path(source).exists() and not Path(source).is_absolute():
                yield str(source)
