import sys
from pathlib import Path

from tests.on_ray.common import running_cluster

PLACE = """
import sys
from onediff_sd.cluster import joining
from onediff_sd.generation.model_options import ModelOptions
with joining.connected("data", "auto", None, None):
    from ray._private import ray_constants
    from onediff_sd.cluster import placement
    print("uploads:", ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV)
    print("workers:", placement.place(ModelOptions("demo", device="cpu"), None).workers)
    placement.NOTICE_SECONDS = placement.WAIT_SECONDS = 1
    placement.place(ModelOptions("demo"), None)
"""


def test_a_cluster_with_an_autoscaler_is_asked_for_a_gpu_and_not_for_ever(start):
    _, address, env = running_cluster(start, RAY_NODE_TYPE_NAME="head")
    env |= {"RAY_ADDRESS": address, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "1"}
    job = start(sys.executable, "-c", PLACE, log=Path("log"), **env)
    assert job.wait(300) == 1
    assert job.stdout.read().splitlines()[:2] == ["uploads: False", "workers: 1"]  # Ray may add its own
    assert "to free or add a GPU" in Path("log").read_text()
    assert "had no free GPU within 1 s" in Path("log").read_text()
