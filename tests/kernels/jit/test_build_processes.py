import os
import pkgutil
import subprocess
import sys

import pytest

from onediff_sd import kernels
from onediff_sd.kernels.jit import build_processes

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="Only a system that forks builds in other processes.")

# A user's script, with no `__main__` guard.
SCRIPT = """
import os, sys
from unittest import mock
import torch
from onediff_sd.kernels import attention, layer_norm, linear
from onediff_sd.kernels.jit import build, build_processes, gpu, launch
from tests.kernels import common

print("started")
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
with mock.patch.object(build_processes.subprocess, "run") as run:
    assert built("first") == shared
    assert not run.called
sys.executable = "no-such-python"
assert built("second") == shared
"""


def test_other_processes_build_the_same_kernels_and_are_not_needed(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    paths = os.pathsep.join(sys.path)
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": paths}
    done = subprocess.run([sys.executable, script, tmp_path], env=env, stdout=subprocess.PIPE, text=True, check=True)
    assert done.stdout.splitlines() == ["started", "1 of 4", "0 of 4", "4 of 4"]


def test_every_kernel_imports_without_pytorch():
    modules = [f"{kernels.__name__}.{module.name}" for module in pkgutil.iter_modules(kernels.__path__)]
    script = f"{build_processes.SCRIPT}; import {', '.join(modules)}; assert 'torch._C' not in sys.modules"
    env = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, "-c", script, *sys.path], input=b"[]", env=env, check=True)
