"""Each test has a network namespace of its own, whose only interface is loopback. Ray never runs outside it."""

import contextlib
import os
import signal
import subprocess

import pytest

from tests.cli.common import ROOT
from tests.cli.conftest import in_an_empty_folder  # noqa: F401

# The second address stands for the machine's own, which Ray must not listen on.
NETWORK = "ip link set lo up; ip address add 192.0.2.2/32 dev lo; echo ready; exec cat"


@pytest.fixture
def start():
    """Starts a command in the namespace, with its standard error in the file `log`."""
    env = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "RAY_DEDUP_LOGS": "0"}
    env["RAY_worker_niceness"] = "0"  # or on a busy machine its workers get hardly any CPU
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
