"""`onediff-sd batch` on a real Ray with CPU workers. It needs the extra [ray], strace, ip and unshare."""

import contextlib
import re
import sys
from pathlib import Path

import psutil
from safetensors.torch import save_file

from onediff_sd.cli import main
from tests import models
from tests.batch.common import assert_complete, images, manifest, wait_for, write_rows
from tests.cli.common import pixels
from tests.on_ray.common import STRACE, assert_only_loopback, running_cluster

BATCH = [sys.executable, "-m", "onediff_sd", "batch"]
JOB = ["--model", "model", "--bits", "16", "--device", "cpu", "--prompts", "prompts.jsonl", "--batch_size", "2"]
# `ray start` adds a node only in the mode that listens on the network.
NODE = """
import sys
from ray._private import node, parameter
ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
resources = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 2**28}
running = node.Node(parameter.RayParams(gcs_address=sys.argv[1], **ports, **resources), head=False)
print("ready", flush=True)
sys.stdin.read()
"""


def busy(processes):
    """A worker of the pool that is generating now, as Ray's title for it says."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if re.match(r"ray::MapWorker.*\.submit", " ".join(process.cmdline())):
                return process


def test_two_workers_share_one_compilation_outlive_a_kill_and_keep_to_loopback(start):
    models.sd_pipeline(sample_size=4).save_pretrained("model")
    write_rows(*[{"steps": 20, "prompt": f"a star {number}"} for number in range(40)], {"steps": 2, "size": "48x32"})
    log = Path("log")
    job = start(*STRACE, *BATCH, *JOB, "--output", "out", "--workers", 2, "--save_graph", log=log)

    wait_for(lambda: len(images()) >= 7, job)
    family = psutil.Process(job.pid).children(recursive=True)
    before = images()
    victim = wait_for(lambda: busy(family), job)
    victim.kill()
    assert len(images()) < 41
    assert job.wait(600) == 0, log.read_text()

    assert_complete(41)
    assert images().items() > before.items()
    assert set(map(int, re.findall(r"pid=(\d+).* Ready to generate", log.read_text()))) > {victim.pid}
    assert re.findall(r"Captured (\w+)", log.read_text()) == ["CLIPTextModel", "UNet2DConditionModel", "Decoder"]
    assert not psutil.wait_procs(family, timeout=60)[1]
    assert_only_loopback()

    assert main(["batch", *JOB, "--output", "alone", "--load_graph"]) == 0
    assert manifest("alone") == manifest()
    assert all(abs(pixels(f"out/{name}") - pixels(f"alone/{name}")).max() <= 1 for name in images())


def test_a_killed_job_leaves_no_process_and_is_finished_on_a_cluster_that_is_already_running(start):
    models.sd_pipeline(sample_size=4).save_pretrained("model")
    write_rows(*[{"steps": 20}] * 24)
    job = [*BATCH, *JOB, "--compile", "false", "--output", "out"]
    killed = start(*job, "--workers", 1, log=Path("killed"))
    wait_for(images, killed)
    family = psutil.Process(killed.pid).children(recursive=True)
    killed.kill()
    assert not psutil.wait_procs(family, timeout=120)[1]
    before = images()
    assert len(before) < 24

    cluster, address, env = running_cluster(start)
    joining = start(*job, "--ray_address", address, log=Path("log"), **env)
    assert joining.wait(600) == 0, Path("log").read_text()
    assert f"{len(before)} already there" in joining.stdout.read()
    assert images().items() > before.items()
    assert_complete(24)
    assert cluster.poll() is None
    cluster.stdin.close()
    assert cluster.wait(60) == 0


def after(setup):
    """Runs the command that follows with mounts of its own, so that it sees other files than the rest."""
    return ["unshare", "--mount", "sh", "-ec", f'{setup}; exec "$@"', "sh"]


def test_a_node_with_other_files_generates_nothing_wrong_and_ends_no_job(start):
    pipe = models.sd_pipeline(sample_size=4)
    pipe.save_pretrained("model")
    for seed, name in enumerate(["ink", "other"]):
        save_file(models.lora(pipe.unet, ("to_v",), seed=seed), name)
    write_rows({"steps": 1, "lora": "ink"}, *[{"steps": 2}] * 16)
    _, address, env = running_cluster(start)
    without_model = after(f"mount -t tmpfs none {Path.cwd()}/model")
    node = start(*without_model, sys.executable, "-c", NODE, address, log=Path("node"), **env)
    assert node.stdout.readline() == "ready\n", Path("node").read_text()

    job = [*BATCH, *JOB, "--compile", "false", "--output", "out", "--ray_address", address, "--workers", 2]
    assert start(*after("mount --bind other ink"), *job, log=Path("log"), **env).wait(600) == 1
    assert "A worker failed to load: On the node" in Path("log").read_text()
    first, *rest = manifest()
    assert "has another ink than the command's node" in first["error"]
    assert all(line["file"] for line in rest)

    Path("private").mkdir()
    elsewhere = after("mount -t tmpfs none private; mkdir private/work; cd private/work; cp -r ../../model ../../ink .")
    assert start(*elsewhere, *job, "--prompts", Path.cwd() / "prompts.jsonl", log=Path("log"), **env).wait(600) == 1
    assert "another node is tried" in Path("log").read_text()
    assert re.search(r"error: .*private/work, is missing, so model cannot be found", Path("log").read_text())
