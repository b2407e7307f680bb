"""Workers on Ray. The first compiles on one batch of each shape, and Ray Data's pool generates the rest."""

import contextlib
import dataclasses
import logging
import pickle
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ray
import ray.data

from onediff_sd.batch.actor import Actor, Console, Graphs, PoolActor, Setup
from onediff_sd.batch.rows import Outcome, Row
from onediff_sd.errors import OneDiffError, log
from onediff_sd.generation.model_options import ModelOptions
from onediff_sd.generation.request import Request
from onediff_sd.utils.files import write_atomically

MOST_BLOCKS = 2000  # each takes about 2 ms to make, before the pool can start
RETRIES = 3  # of a batch whose worker dies; without a limit, a row that kills workers would never let the job end


@contextlib.contextmanager
def started(options: ModelOptions, workers: int | None, console: Console) -> Iterator["OnRay"]:
    """On the cluster that this process has joined."""
    gpus = 0 if options.device == "cpu" else int(ray.cluster_resources().get("GPU", 0))
    options = dataclasses.replace(options, device=options.device or ("cuda" if gpus else "cpu"))
    workers = workers or gpus or 1
    log.info("Workers on Ray: %d, on %s.", workers, "a GPU each" if options.device == "cuda" else "the CPU")
    try:
        yield OnRay(Setup(options, console, Path.cwd()), workers)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        message = str(cause) if isinstance(cause, OneDiffError) else f"Ray could not run the job: {error}"
        raise OneDiffError(message) from error


class OnRay:
    def __init__(self, setup: Setup, workers: int) -> None:
        self._setup = setup
        self._workers = workers
        self._needs = {"num_cpus": 1, "num_gpus": int(setup.options.device == "cuda"), "max_task_retries": RETRIES}
        self._first: Any = ray.remote(Actor).options(**self._needs, max_restarts=RETRIES).remote(setup)

    def settings(self) -> dict[str, object]:
        self._settings: dict[str, object] = ray.get(self._first.settings.remote())
        return self._settings

    def resolve(self, requests: Sequence[Request]) -> list[Request | str]:
        return ray.get(self._first.resolve.remote(requests))

    def has_long_prompts(self, requests: Sequence[Request]) -> bool:
        return ray.get(self._first.has_long_prompts.remote(requests))

    def generate_all(self, batches: list[list[Row]], keep: Callable[[Outcome], None]) -> None:
        waiting = {row.number for rows in batches for row in rows}

        def arrived(outcome: Outcome) -> None:
            waiting.remove(outcome.number)
            keep(outcome)

        graphs = self._compile(batches, arrived)
        if self._setup.options.save_graph:
            for name, contents in graphs.items():
                write_atomically(self._setup.options.graph_dir / name, contents)
        if rest := [rows for rows in batches if rows[0].number in waiting]:
            for outcome in self._in_a_pool(rest, graphs):
                arrived(outcome)
        for number in sorted(waiting):
            keep(Outcome(number, error=f"Its worker died on each of {RETRIES + 1} tries. Try a smaller size or batch."))

    def _compile(self, batches: list[list[Row]], keep: Callable[[Outcome], None]) -> Graphs:
        samples: dict[Hashable, list[Row]] = {}
        if self._setup.options.compiled_parts:
            for rows in batches:
                samples.setdefault(_shape(rows), rows)
        try:
            for rows in samples.values():
                for outcome in ray.get(self._first.generate.remote(rows)):
                    keep(outcome)
            return ray.get(self._first.graphs.remote())
        except ray.exceptions.RayActorError:
            log.warning("The worker that compiles has died %d times, so each of the others compiles.", RETRIES + 1)
            return {}
        finally:
            ray.kill(self._first)  # its GPU goes to the pool

    def _in_a_pool(self, batches: list[list[Row]], graphs: Graphs) -> Iterator[Outcome]:
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.max_errored_blocks = -1
        context.execution_no_progress_timeout_s = -1
        options = dataclasses.replace(self._setup.options, load_graph=False)
        setup = dataclasses.replace(self._setup, options=options, graphs=ray.put(graphs), settings=self._settings)
        pool = ray.data.ActorPoolStrategy(
            size=min(self._workers, len(batches)),
            max_concurrent_calls_per_actor=2,
            max_tasks_in_flight_per_actor=2,
            enable_true_multi_threading=True,
        )
        # A block is what Ray schedules, retries and hands back, so each batch is one while there are few.
        pickled = [{"rows": pickle.dumps(rows)} for rows in batches]
        items = ray.data.from_items(pickled, override_num_blocks=min(len(batches), MOST_BLOCKS))
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # there is no other way to limit retries
        generated = items.flat_map(PoolActor, fn_constructor_args=[setup], compute=pool, **self._needs)
        for table in generated.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            yield from (Outcome(**fields) for fields in table.to_pylist())


def _shape(rows: list[Row]) -> Hashable:
    """Batches of one shape run the same compiled parts, on inputs of the same sizes."""
    request = rows[0].request
    return len(rows), request.height, request.width, request.image is None, bool(request.control_image)
