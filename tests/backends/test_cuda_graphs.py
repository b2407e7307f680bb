"""Recordings under the allocator that ComfyUI uses, which is chosen when a process starts."""

import os
import subprocess
import sys

import pytest

from tests.cli.common import ROOT

SCRIPT = """
import torch
from onediff_sd.compiler.hints import Hints
from onediff_sd.compiler.module import compile_module, release
from tests.comfyui.stand_in import Block

assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
model = torch.nn.Sequential(Block(), Block(), torch.nn.Linear(8, 8)).cuda()
compiled = compile_module(model, None, Hints())
with torch.no_grad():
    for in_parts in (False, True):
        if in_parts:
            model[1].register_forward_hook(lambda _, args, output: output / 2)
        inputs = [torch.randn(batch, 32, 8, 8, device="cuda") for batch in (2, 3, 2, 3)]
        for x, actual in [(x, compiled(x)) for x in inputs]:
            with torch.compiler.set_stance("force_eager"):
                torch.testing.assert_close(actual, compiled(x), rtol=0, atol=0.02)
        stats = compiled.graph_stats()
        assert stats.shapes and bool(stats.obstacle) == in_parts
        release(compiled)
"""


@pytest.mark.gpu
def test_under_cuda_malloc_async_a_recording_leaves_nothing_allocated():
    environment = {name: value for name, value in os.environ.items() if not name.endswith("ALLOC_CONF")}
    environment["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "captured allocation" not in done.stderr
