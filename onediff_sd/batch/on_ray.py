"""Workers on Ray. The first compiles on one batch of each shape, and Ray Data's pool generates the rest."""

import functools
import logging
import pickle
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence

import ray
import ray.data

from onediff_sd.batch.actor import Actor, Batch, PoolActor
from onediff_sd.batch.rows import Outcome, Row
from onediff_sd.cluster.node import Console, Graphs, Settings, Setup
from onediff_sd.cluster.placement import on_a_working_node, place
from onediff_sd.errors import log
from onediff_sd.generation import fingerprints
from onediff_sd.generation.model_options import ModelOptions
from onediff_sd.generation.request import Request
from onediff_sd.utils.types import Kwargs

MOST_BLOCKS = 2000  # each takes about 2 ms to make, before the pool can start
RETRIES = 3  # of a batch whose worker dies; without a limit, a row that kills workers would never let the job end
FAILED_LOADS = 10  # for each worker of the pool, in a row and before its first image


class OnRay:
    """On the cluster that this process has joined."""

    def __init__(self, options: ModelOptions, workers: int | None, console: Console) -> None:
        placement = place(options, workers)
        self._setup = Setup.here(placement.options, console)
        self._workers = placement.workers
        self._needs = placement.needs | {"max_task_retries": RETRIES}
        self._fingerprint = functools.cache(fingerprints.of_request_file)
        self._first, self._settings = on_a_working_node(placement, self._load_first)

    def _load_first(self, needs: Kwargs) -> tuple[ray.actor.ActorHandle, Settings]:
        actor = ray.remote(Actor).options(**self._needs | needs, max_restarts=RETRIES).remote(self._setup)
        try:
            return actor, ray.get(actor.settings.remote())
        except ray.exceptions.RayTaskError:
            ray.kill(actor)
            raise

    def settings(self) -> Settings:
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
        self._setup.keep_graphs(graphs)
        rest = [rows for rows in batches if rows[0].number in waiting]
        if rest:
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
                for outcome in ray.get(self._first.generate.remote(self._batch(rows))):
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
        context.max_consecutive_actor_init_deaths = FAILED_LOADS * self._workers
        setup = self._setup.after_first(graphs, self._settings)
        pool = ray.data.ActorPoolStrategy(
            size=min(self._workers, len(batches)),
            max_concurrent_calls_per_actor=2,
            max_tasks_in_flight_per_actor=2,
            enable_true_multi_threading=True,
        )
        # A block is what Ray schedules, retries and hands back, so each batch is one while there are few.
        pickled = [{"batch": pickle.dumps(self._batch(rows))} for rows in batches]
        items = ray.data.from_items(pickled, override_num_blocks=min(len(batches), MOST_BLOCKS))
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # there is no other way to limit retries
        generated = items.flat_map(PoolActor, fn_constructor_args=[setup], compute=pool, **self._needs)
        for table in generated.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            generated.context.max_consecutive_actor_init_deaths = -1  # some worker works, so a bad node ends nothing
            yield from (Outcome(**fields) for fields in table.to_pylist())

    def _batch(self, rows: list[Row]) -> Batch:
        return Batch(rows, {path: self._fingerprint(path) for row in rows for path in row.request.files})


def _shape(rows: list[Row]) -> Hashable:
    """Batches of one shape run the same compiled parts, on inputs of the same sizes."""
    request = rows[0].request
    return len(rows), request.height, request.width, request.image is None, bool(request.control_image)
