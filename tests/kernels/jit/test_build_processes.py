import os
import pkgutil
import signal
import subprocess
import sys
from unittest import mock

import pytest

from onediff_sd import kernels
from onediff_sd.kernels.jit import build, build_processes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux builds in other processes.")

# A daemon's script, with no `__main__` guard.
SCRIPT = """
import os, signal, sys
from unittest import mock
import torch
from onediff_sd.kernels import attention, layer_norm, linear
from onediff_sd.kernels.jit import build, build_processes, gpu, launch
from tests.kernels import common

print("started")
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # so that the jobs must wait for each other
common.DEVICE = "cpu"
gpu.has_kernels = gpu.is_verified = lambda device: True
build.lower = mock.Mock(wraps=build.lower)
launch.OWN_BUILDS = 1
build_processes.AVAILABLE = True

def built(cache):
    os.environ["TRITON_CACHE_DIR"] = os.path.join(sys.argv[1], cache)
    launch.binaries.clear()
    build.lower.reset_mock()
    with launch.precompile():
        for ranges in (None, "measured"):
            linear.linear(*common.operands((64, 128), (64, 128), ranges, runs=64), None)
        layer_norm.layer_norm(common.randn(4, 64), None, None, 1e-5)
        attention.attention(*common.randn(3, 1, 77, 2, 16).transpose(2, 3))
    print(build.lower.call_count, "of", len(launch.binaries))
    return dict(launch.binaries)

shared = built("first")
with mock.patch.object(build_processes.subprocess, "Popen") as start:
    assert built("first") == shared
    assert not start.called
sys.executable = "no-such-python"
assert built("second") == shared
"""


def test_other_processes_build_the_same_kernels_and_are_not_needed(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    paths = os.pathsep.join(sys.path)
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": paths}
    printed = subprocess.check_output([sys.executable, script, tmp_path], env=env, text=True, timeout=300)
    assert printed.splitlines() == ["started", "1 of 4", "0 of 4", "4 of 4"]


def test_every_kernel_imports_without_pytorch():
    modules = [f"{kernels.__name__}.{module.name}" for module in pkgutil.iter_modules(kernels.__path__)]
    script = f"{build_processes.SCRIPT}; import {', '.join(modules)}; assert 'torch._C' not in sys.modules"
    env = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, "-c", script, *sys.path], input=b"[]", env=env, check=True)


def test_an_interrupt_ends_the_process(monkeypatch):
    sleeper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    monkeypatch.setattr(subprocess, "Popen", mock.Mock(return_value=sleeper))
    with pytest.raises(KeyboardInterrupt), build_processes.building([("module", "variant")]):
        raise KeyboardInterrupt
    assert sleeper.wait() == -signal.SIGKILL


def test_a_cache_that_cannot_be_made_holds_nothing(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert not build.is_cached("variant")
