"""`onediff-sd batch` on a real Ray with CPU workers. It needs the extra [ray], strace, ip and unshare."""

import contextlib
import ipaddress
import re
import sys
from pathlib import Path

import psutil

from onediff_sd.batch.cluster import PRIVATE
from onediff_sd.cli import main
from tests import models
from tests.batch.common import assert_complete, images, manifest, wait_for, write_rows
from tests.cli.common import pixels

BATCH = [sys.executable, "-m", "onediff_sd", "batch"]
JOB = ["--model", "model", "--bits", "16", "--device", "cpu", "--prompts", "prompts.jsonl", "--batch_size", "2"]
STRACE = ["strace", "-fqq", "--seccomp-bpf", "-e", "trace=bind,connect,sendto,sendmsg,sendmmsg", "-s", 0, "-o", "trace"]
CLUSTER = """
import os, sys
from onediff_sd.batch import cluster
with cluster.private(1, "cpu"):
    import ray
    print(ray.get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN"], flush=True)
    sys.stdin.read()
"""


def traced(call):
    """The internet addresses of these system calls."""
    lines = [line for line in Path("trace").read_text().splitlines() if re.search(rf" {call}\(.*AF_INET", line)]
    addresses = [ipaddress.ip_address(re.search(r'(?:inet_addr\(|AF_INET6, )"(.+?)"', line)[1]) for line in lines]
    return {getattr(address, "ipv4_mapped", None) or address for address in addresses}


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
    family, before = psutil.Process(job.pid).children(recursive=True), images()
    victim = wait_for(lambda: busy(family), job)
    victim.kill()
    assert len(images()) < 41
    assert job.wait(600) == 0, log.read_text()

    assert_complete(41)
    assert images().items() > before.items()
    assert set(map(int, re.findall(r"pid=(\d+).* Ready to generate", log.read_text()))) > {victim.pid}
    assert re.findall(r"Captured (\w+)", log.read_text()) == ["CLIPTextModel", "UNet2DConditionModel", "Decoder"]
    assert not psutil.wait_procs(family, timeout=60)[1]
    assert traced("bind") and traced("connect")
    assert [address for address in traced(r"\w+") if not address.is_loopback] == []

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

    cluster = start(sys.executable, "-c", CLUSTER, log=Path("cluster"))
    address, token = cluster.stdout.readline().split()
    joining = start(*job, "--ray_address", address, log=Path("log"), RAY_AUTH_TOKEN=token, **PRIVATE)
    assert joining.wait(600) == 0, Path("log").read_text()
    assert f"{len(before)} already there" in joining.stdout.read()
    assert images().items() > before.items()
    assert_complete(24)
    assert cluster.poll() is None
    cluster.stdin.close()
    assert cluster.wait(60) == 0
