"""`onediff-sd serve` on a real Ray with CPU replicas."""

import contextlib
import re
import sys
from pathlib import Path

import psutil

from tests.batch.common import wait_for
from tests.on_ray.common import STRACE, assert_only_loopback, running_cluster
from tests.serve.common import TINY, Server, write_tiny_model

SERVE = [sys.executable, "-m", "onediff_sd", "serve", *TINY, "--batch_size", 1]


def replicas(process):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if re.match("ray::.*ServeReplica", " ".join(child.cmdline())):
                found.append(child)
    return found


def answers():
    return [tuple(line.split()) for line in Path("answers").read_text().splitlines()]


def test_two_replicas_share_one_compilation_outlive_a_kill_and_keep_to_loopback(start):
    write_tiny_model(Path())
    log = Path("log")
    server = Server(start(*STRACE, *SERVE, "--workers", 2, "--save_graph", log=log), log)
    server.wait_for(lambda: log.read_text().count("A replica is warm") == 2 and "Ready" in log.read_text())
    (command,) = psutil.Process(server.process.pid).children()
    family = command.children(recursive=True)

    Path("answers").touch()
    clients = start(sys.executable, "-m", "tests.on_ray.clients", server.port, log=Path("clients"))
    wait_for(lambda: len(answers()) > 40, clients)
    victim, _ = replicas(server.process)
    victim.kill()
    before = len(answers())
    wait_for(lambda: len(answers()) > before + 40, clients)
    Path("enough").touch()
    assert clients.wait(120) == 0, Path("clients").read_text()
    server.wait_for(lambda: log.read_text().count("A replica is warm") == 3)

    assert {status for status, _, _ in answers()} == {"200"}
    assert len(set(answers())) == len({image for _, _, image in answers()}) == 8  # one image for each seed
    assert "A replica died with a request in hand" in log.read_text()
    assert re.findall(r"Captured (\w+)", log.read_text()).count("UNet2DConditionModel") == 1
    assert Path("graphs/base_unet_compiled").is_file()
    command.terminate()
    assert server.process.wait(120) == 0
    assert not psutil.wait_procs(family, timeout=60)[1]
    assert [text for text in ("Traceback", str(Path.cwd())) if text in log.read_text()] == []
    assert_only_loopback()


def test_a_killed_server_leaves_no_replica_on_a_cluster_that_it_joined(start):
    write_tiny_model(Path())
    cluster, address, env = running_cluster(start)
    log = Path("log")
    server = Server(start(*SERVE, "--compile", "false", "--ray_address", address, log=log, **env), log)
    server.wait_until_ready()
    (replica,) = replicas(cluster)
    server.process.kill()
    assert not psutil.wait_procs([replica], timeout=120)[1]
    assert replicas(cluster) == []
