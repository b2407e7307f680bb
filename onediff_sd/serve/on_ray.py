"""A worker on each GPU, as the replicas of a Ray Serve deployment.

The command's own process speaks HTTP, and calls them through Serve's router. So the key, the limits, the errors and
the metrics are those of a single worker, and no other node listens for HTTP.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Iterator

import ray
from ray import serve
from ray.serve._private import replica as serve_replica
from ray.serve.handle import DeploymentHandle

from onediff_sd.cluster import node
from onediff_sd.cluster.node import Console, Graphs, Settings, Setup
from onediff_sd.cluster.placement import NODE_LABEL, Placement, on_a_working_node, place
from onediff_sd.errors import OneDiffError, log
from onediff_sd.generation import fingerprints
from onediff_sd.generation.model_options import ModelOptions
from onediff_sd.serve import lora_folder
from onediff_sd.serve.body import Body
from onediff_sd.serve.config import Config
from onediff_sd.serve.errors import ApiError, as_api_error, keep_logs_private
from onediff_sd.serve.worker import Reply, Worker

LOOPBACK = "127.0.0.1"
TRIES = 2  # of a request whose replica dies; with more, one that kills replicas would take them all
BATCHES_PER_REPLICA = 4  # that it holds at once, so that it has a choice of requests to run together
LOGGING = {"log_level": "CRITICAL", "enable_access_log": False}  # Serve's own messages come with tracebacks
QUIET_CONTROLLER = {"runtime_env": {"env_vars": {"PYTHONWARNINGS": "ignore"}}}  # it calls deprecated parts of Ray


class Replica:
    def __init__(self, setup: Setup, config: Config, lifeline: ray.actor.ActorHandle) -> None:
        keep_logs_private()
        _keep_to_loopback()
        self._lifeline = lifeline
        try:
            self._worker = Worker(setup.load(), config, node.leave)
        except OneDiffError as error:
            log.error("A replica failed to start: %s", error)
            raise
        log.info("A replica is warm.")

    async def generate(self, body: Body, loras: lora_folder.Contents) -> Reply | ApiError:
        """An error is returned, since Ray would wrap a raised one in its traceback."""
        try:
            await asyncio.to_thread(lora_folder.check_same, loras)
            return await self._worker.generate(body)
        except Exception as error:  # noqa: BLE001
            return as_api_error(error)

    async def check_health(self) -> None:
        """Serve keeps an application when its command is killed, and this one would hold its GPUs for nobody."""
        try:
            await self._lifeline.ping.remote()
        except ray.exceptions.ActorDiedError:
            await asyncio.to_thread(serve.delete, serve.get_replica_context().app_name, _blocking=False)


class OnRay:
    def __init__(self, name: str, handle: DeploymentHandle, count: int) -> None:
        self.count = count
        self._name = name
        self._handle = handle

    async def is_healthy(self) -> bool:
        return await asyncio.to_thread(_running_replicas, self._name) > 0

    async def generate(self, body: Body) -> Reply:
        """A body has its seed, so another replica gives the same image."""
        loras = await asyncio.to_thread(lora_folder.contents_of, body.fields.get("loras", ()))
        for _ in range(TRIES):
            response = self._handle.generate.remote(body, loras)
            try:
                reply = await response
            except asyncio.CancelledError:
                response.cancel()
                raise
            except ray.exceptions.RayActorError:
                log.warning("A replica died with a request in hand.")
                continue
            if isinstance(reply, ApiError):
                raise reply
            return reply
        raise ApiError(f"The worker died on each of {TRIES} tries.", status=503, code="unavailable")


@contextlib.contextmanager
def started(options: ModelOptions, config: Config, workers: int | None, console: Console) -> Iterator[OnRay]:
    """On the cluster that this process has joined. It yields when the first replica is warm."""
    placement = place(options, workers)
    setup = Setup.here(placement.options, console)
    graphs, settings = on_a_working_node(
        placement, lambda needs: ray.get(_compile.options(**needs).remote(setup, config))
    )
    setup.keep_graphs(graphs)
    setup = setup.after_first(graphs, settings)
    lifeline = _lifeline()

    name = f"onediff-sd-{secrets.token_hex(4)}"
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
    # An instance of Serve that is already running stays as it is.
    serve.start(proxy_location="Disabled", logging_config=LOGGING, controller_options=QUIET_CONTROLLER)
    try:
        application = _deployment(placement, config).bind(setup, config, lifeline)
        target = serve.RunTarget(application, name, route_prefix=None)
        (handle,) = serve.run_many([target], wait_for_applications_running=False)
        _wait_for_a_replica(name)
        yield OnRay(name, handle, placement.workers)
    finally:
        serve.delete(name)
        status = serve.status()
        if not (status.applications or status.proxies):  # left running, it would give the next user no HTTP proxy
            serve.shutdown()


@ray.remote(max_calls=1)  # its process ends with it, which frees the GPU for a replica
def _compile(setup: Setup, config: Config) -> tuple[Graphs, Settings]:
    keep_logs_private()
    engine = setup.load()
    Worker(engine, config, node.leave).close()
    return node.graphs_of(engine), fingerprints.of_engine(engine)


def _keep_to_loopback() -> None:
    """Even on a node that is on loopback, Serve opens a replica's gRPC port on every interface, and has no setting."""
    if ray.util.get_node_ip_address() == LOOPBACK:
        add_port = serve_replica.add_port_to_grpc_server
        serve_replica.add_port_to_grpc_server = lambda server, _: add_port(server, f"{LOOPBACK}:0")


def _lifeline() -> ray.actor.ActorHandle:
    """An actor that dies when this process does, and no sooner."""

    class Lifeline:  # local, so that its process gets it by value and imports no PyTorch
        def ping(self) -> None:
            pass

    this_node = {NODE_LABEL: ray.get_runtime_context().get_node_id()}
    return ray.remote(Lifeline).options(num_cpus=0, label_selector=this_node, max_restarts=-1).remote()


def _deployment(placement: Placement, config: Config) -> serve.Deployment:
    return serve.deployment(
        Replica,
        num_replicas=placement.workers,
        ray_actor_options=placement.needs,
        max_ongoing_requests=BATCHES_PER_REPLICA * config.batch_size,
        max_constructor_retry_count=3,
        health_check_period_s=2,
        health_check_timeout_s=120,  # a capture holds the interpreter for long stretches
        graceful_shutdown_wait_loop_s=0.1,
        logging_config=LOGGING,
    )


def _wait_for_a_replica(name: str) -> None:
    while not _running_replicas(name):
        if serve.status().applications[name].status == "DEPLOY_FAILED":
            raise OneDiffError("No replica could start on Ray. The log above says why.")
        time.sleep(0.5)


def _running_replicas(name: str) -> int:
    application = serve.status().applications.get(name)
    deployments = application.deployments.values() if application else ()
    return sum(deployment.replica_states.get("RUNNING", 0) for deployment in deployments)
