"""The path of a batch: check the rows, load the model, see what the folder has, and generate the rest."""

import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from tqdm import tqdm

from onediff_sd.batch import first_release
from onediff_sd.batch.folder import Folder, claimed
from onediff_sd.batch.rows import Outcome, Row, batches
from onediff_sd.errors import OneDiffError, log
from onediff_sd.generation.engine import check_files
from onediff_sd.generation.request import Request
from onediff_sd.utils.prompt_text import refuse

REPORT_SECONDS = 30  # between two lines of progress, where there is no bar


class Workers(Protocol):
    """Where the images are generated. `Worker` says what the first three do."""

    def settings(self) -> dict[str, object]: ...

    def resolve(self, requests: Sequence[Request]) -> list[Request | str]: ...

    def has_long_prompts(self, requests: Sequence[Request]) -> bool: ...

    def generate_all(self, batches: list[list[Row]], keep: Callable[[Outcome], None]) -> None:
        """Call `keep` once for each row, from any thread."""


class Summary(NamedTuple):
    earlier: int
    generated: int
    failed: int
    seconds: float


def run(
    prompts: Path, rows: list[Row], output: Path, batch_size: int, start: AbstractContextManager[Workers]
) -> Summary:
    """`rows` were read from `prompts`. The workers start once the rows and the folder pass the quick checks."""
    _checked(prompts, rows, lambda requests: [_file_fault(request) or request for request in requests])
    with claimed(output) as folder, start as workers:
        resolved = _checked(prompts, rows, workers.resolve)
        rows = [row._replace(request=like.with_text_and_seed_of(row.request)) for row, like in zip(rows, resolved)]
        settings = workers.settings()
        earlier_plan = folder.begin(settings, rows)
        rest = [row for row in rows if row.number not in folder.finished]
        if rest and earlier_plan and earlier_plan.version == first_release.VERSION:
            requests = [row.request for row in rest]
            long_prompts = workers.has_long_prompts(requests)
            first_release.notice_changes(output, earlier_plan.settings, settings, requests, long_prompts)

        earlier = len(folder.finished)
        began = time.perf_counter()
        try:
            if rest:
                _generate(prompts, rows, batches(rest, batch_size), folder, workers)
        finally:
            folder.write_manifest()
        return Summary(earlier, len(folder.finished) - earlier, len(folder.errors), time.perf_counter() - began)


def _checked(prompts: Path, rows: list[Row], check: Callable[[list[Request]], list[Request | str]]) -> list[Request]:
    """What `check` gives for each row, unless that is a fault. It sees one of the rows that differ in text and seed."""
    kinds = [_kind(row.request) for row in rows]
    samples = {kind: row.request for kind, row in zip(kinds, rows)}
    by_kind = dict(zip(samples, check(list(samples.values()))))
    results = [by_kind[kind] for kind in kinds]
    faults = {row.line: result for row, result in zip(rows, results) if isinstance(result, str)}
    refuse(prompts, list(faults.items()))
    return [result for result in results if isinstance(result, Request)]


def _kind(request: Request) -> Hashable:
    return request.batch_key(), request.image, request.mask, bool(request.negative_prompt)


def _file_fault(request: Request) -> str | None:
    try:
        check_files(request)
    except OneDiffError as error:
        return str(error)
    return None


def _generate(prompts: Path, rows: list[Row], to_do: list[list[Row]], folder: Folder, workers: Workers) -> None:
    reported = time.monotonic()
    with tqdm(desc="Generating", total=len(rows), initial=len(folder.finished), unit="image", smoothing=0.05) as bar:

        def keep(outcome: Outcome) -> None:
            nonlocal reported
            folder.add(outcome)
            if outcome.error:
                log.error("%s, line %d: %s", prompts, rows[outcome.number - 1].line, outcome.error)
            with bar.get_lock():
                bar.update()
                if bar.disable and time.monotonic() - reported > REPORT_SECONDS:
                    reported = time.monotonic()
                    log.info("%d of %d images are done.", len(folder.finished), len(rows))

        workers.generate_all(to_do, keep)
