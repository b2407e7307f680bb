"""How many workers a cluster gets, and on what."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import ray
from ray.autoscaler.v2.sdk import get_cluster_status

from onediff_sd.cluster.node import LoadError
from onediff_sd.errors import OneDiffError, log
from onediff_sd.generation.model_options import ModelOptions
from onediff_sd.utils.types import Kwargs

Result = TypeVar("Result")

NODE_LABEL = "ray.io/node-id"
MOST_NODES_TRIED = 3  # after that, the fault is likely the model's
NOTICE_SECONDS = 10
WAIT_SECONDS = 20 * 60  # a cloud may take ten minutes to start a GPU node and pull its image


class Placement(NamedTuple):
    options: ModelOptions  # with its device settled
    workers: int

    @property
    def needs(self) -> dict[str, int]:
        """Of each worker, as Ray's options."""
        return {"num_cpus": 1, "num_gpus": int(self.options.device == "cuda")}


def place(options: ModelOptions, workers: int | None) -> Placement:
    """By default a worker for each GPU that is up. Returns once the cluster has room for one."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    device = options.device or ("cuda" if gpus or _has_autoscaler() else "cpu")
    count = workers or (gpus if device == "cuda" else 0) or 1
    placement = Placement(dataclasses.replace(options, device=device), count)
    log.info("Workers on Ray: %d, on %s.", count, "a GPU each" if device == "cuda" else "the CPU")
    _wait_for_room(placement)
    return placement


def on_a_working_node(placement: Placement, load: Callable[[Kwargs], Result]) -> Result:
    """What `load` returns, given Ray's options for the first worker. If that fails to load, another node is tried."""
    failed: list[str] = []
    while True:
        selector = {NODE_LABEL: f"!in({','.join(failed)})"} if failed else {}
        try:
            return load({**placement.needs, "label_selector": selector})
        except ray.exceptions.RayTaskError as error:
            if not isinstance(error.cause, LoadError):
                raise
            failed.append(error.cause.node_id)
            if len(failed) == MOST_NODES_TRIED or not _suitable_nodes(placement).difference(failed):
                raise
            log.warning("A worker failed to load, so another node is tried: %s", error.cause)


def _suitable_nodes(placement: Placement) -> set[str]:
    resource = "GPU" if placement.needs["num_gpus"] else "CPU"
    return {node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get(resource, 0) >= 1}


def _has_autoscaler() -> bool:
    """It starts GPU nodes only when a GPU is asked for. The nodes that it manages have a type."""
    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    nodes = status.active_nodes + status.idle_nodes
    return any(node.ray_node_type_name != f"node_{node.node_id}" for node in nodes)  # Ray's stand-in for no type


def _wait_for_room(placement: Placement) -> None:
    """Ray itself would wait for ever."""
    gpus = placement.needs["num_gpus"]
    wanted = "GPU" if gpus else "CPU"
    advice = " To run on CPUs, give --device cpu." if gpus else ""
    reservation = ray.util.placement_group([{"CPU": placement.needs["num_cpus"], "GPU": gpus}])
    try:
        if reservation.wait(NOTICE_SECONDS):
            return
        log.warning("Waiting up to %d s for the cluster to free or add a %s.%s", WAIT_SECONDS, wanted, advice)
        if not reservation.wait(WAIT_SECONDS):
            raise OneDiffError(f"The Ray cluster had no free {wanted} within {WAIT_SECONDS} s.{advice}")
    finally:
        ray.util.remove_placement_group(reservation)
