"""Each test has a network namespace of its own, whose one route leads nowhere. Ray never runs outside it."""

import contextlib
import os
import signal
import subprocess

import pytest

from tests.cli.common import ROOT
from tests.cli.conftest import in_an_empty_folder  # noqa: F401

NETWORK = """
ip link set lo up
ip link add name near type veth peer name far
ip address add 192.0.2.2/24 dev near
ip link set near up
ip link set far up
ip route add default dev near
echo ready
exec cat
"""


@pytest.fixture
def start():
    """Starts a command in the namespace, with its standard error in the file `log`."""
    env = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "RAY_DEDUP_LOGS": "0"}
    env.pop("TRITON_INTERPRET", None)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        holder = stack.enter_context(subprocess.Popen(["unshare", "-rn", "sh", "-ec", NETWORK], **pipes))
        assert holder.stdout.readline() == "ready\n"

        def run(*command, log, **more_env):
            inside = ["nsenter", "--target", holder.pid, "--user", "--net", "--preserve-credentials", *command]
            file = stack.enter_context(log.open("w"))
            process = subprocess.Popen(
                map(str, inside), env=env | more_env, stderr=file, start_new_session=True, **pipes
            )
            stack.enter_context(process)
            stack.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGKILL))
            return process

        yield run
