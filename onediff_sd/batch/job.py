"""The path of a batch: check the rows, load the model, see what the folder has, and generate the rest."""

import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from tqdm import tqdm

from onediff_sd.batch.folder import Folder, claimed
from onediff_sd.batch.rows import Outcome, Row, batches, refuse, sized
from onediff_sd.batch.worker import Model
from onediff_sd.errors import OneDiffError, log
from onediff_sd.generation.loras import check_lora


class Engine(Protocol):
    """Where the workers run."""

    def describe(self, steps: Collection[int]) -> Model: ...

    def generate(self, batches: list[list[Row]], keep: Callable[[Outcome], None]) -> None:
        """Call `keep` once for each row, from any thread."""


class Summary(NamedTuple):
    earlier: int
    generated: int
    failed: int
    seconds: float


def run(
    prompts: Path, rows: list[Row], output: Path, batch_size: int, start: AbstractContextManager[Engine]
) -> Summary:
    """`rows` were read from `prompts`. The engine is started once they and the folder have passed the quick checks."""
    _check_loras(prompts, rows)
    with claimed(output) as folder, start as engine:
        model = engine.describe({row.steps for row in rows})
        refuse(prompts, [(row.line, model.bad_steps[row.steps]) for row in rows if row.steps in model.bad_steps])
        rows = sized(rows, model.height, model.width)
        folder.begin(model.settings, rows)
        earlier, began = len(folder.finished), time.perf_counter()
        try:
            _generate_the_rest(prompts, rows, folder, batch_size, engine)
        finally:
            folder.write_manifest()
        return Summary(earlier, len(folder.finished) - earlier, len(folder.errors), time.perf_counter() - began)


def _check_loras(prompts: Path, rows: list[Row]) -> None:
    faults = {}
    for path in {path for row in rows for path, _ in row.lora}:
        try:
            check_lora(path)
        except OneDiffError as error:
            faults[path] = str(error)
    refuse(prompts, [(row.line, faults[path]) for row in rows for path, _ in row.lora if path in faults])


def _generate_the_rest(prompts: Path, rows: list[Row], folder: Folder, batch_size: int, engine: Engine) -> None:
    if not (rest := [row for row in rows if row.number not in folder.finished]):
        return
    with tqdm(desc="Generating", total=len(rows), initial=len(folder.finished), unit="image", smoothing=0.05) as bar:

        def keep(outcome: Outcome) -> None:
            folder.add(outcome)
            if outcome.error:
                log.error("%s, line %d: %s", prompts, rows[outcome.number - 1].line, outcome.error)
            with bar.get_lock():
                bar.update()

        engine.generate(batches(rest, batch_size), keep)
