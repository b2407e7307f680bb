import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import onediff_sd as od
from onediff_sd.backends import cuda_graphs
from onediff_sd.bench.architectures import step_arguments
from onediff_sd.compiler.steady import one_image
from tests import models
from tests.cli.common import ROOT

# The allocator that ComfyUI uses is chosen when a process starts.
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


class Scaling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(16, 16))

    def forward(self, x):
        return x * self.weight


@pytest.mark.parametrize(
    "make",
    [lambda: torch.nn.Linear(16, 16), lambda: torch.nn.Conv2d(16, 16, 3), Scaling],
    ids=["moved", "copied", "read"],
)
@torch.no_grad()
def test_a_weight_that_is_transposed_where_it_lies_is_seen(device, make):
    model = torch.nn.Sequential(make()).to(device)
    compiled = od.oneflow_compile(model)
    x = torch.randn(2, 16, 16, 16, device=device)
    before = [compiled(x) for _ in range(3)][-1]
    model[0].weight.data = model[0].weight.data.transpose(-1, -2)
    after = compiled(x)
    assert not torch.allclose(after, before, atol=0.02)
    torch.testing.assert_close(after, model(x), rtol=0, atol=0.02)


@torch.no_grad()
def test_a_controlnets_residuals_reach_the_unet_without_a_transpose(device):
    unet = od.oneflow_compile(models.unet().to(device))
    arguments = step_arguments(unet, 2, seed=0)
    image = torch.rand(2, 3, *(8 * side for side in arguments["sample"].shape[2:]), device=device)
    controlnet = od.oneflow_compile(models.controlnet().to(device))
    assert controlnet(**arguments, controlnet_cond=image)[1].is_contiguous()  # a user may take a view of it
    with one_image():
        down, middle = controlnet(**arguments, controlnet_cond=image)
    assert all(x.is_contiguous(memory_format=torch.channels_last) for x in (*down, middle))

    def denoised(layout):
        residuals = [x.contiguous(memory_format=layout) for x in down]
        return unet(**arguments, down_block_additional_residuals=residuals, mid_block_additional_residual=middle)[0]

    assert torch.equal(denoised(torch.channels_last), denoised(torch.contiguous_format))
    (program,) = unet._compiled.runtime.programs.made.values()
    inputs = [down[0]] * len(program.input_types)
    kept = {path for path, x in zip(program.input_types, program.executable.laid_out(inputs)) if x is down[0]}
    assert {path for path in program.input_types if "residual" in path} <= kept


def test_after_a_move_only_what_repaid_its_recording_is_recorded_at_once(monkeypatch):
    def record(self, executable, fixed, inputs):
        return cuda_graphs.Recording(mock.Mock(), [], [], None, torch.device("cpu"), None, None)

    def run(executable, times):
        """How often it ran without a CUDA graph."""
        executable.reset_mock()
        for _ in range(times):
            graphs.run(executable, [], (), [], limit=9)
        return executable.call_count

    monkeypatch.setattr(cuda_graphs, "_can_record", lambda executable: True)
    monkeypatch.setattr(cuda_graphs.CudaGraphs, "_record", record)
    graphs = cuda_graphs.CudaGraphs()
    denoiser, decoder = (mock.Mock(return_value=[], laid_out=list) for _ in range(2))
    assert (run(denoiser, 3), run(decoder, 1)) == (0, 0)
    for _ in range(2):
        graphs.clear()
        assert (run(denoiser, 3), run(decoder, 1)) == (0, 1)
    graphs.clear()
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(run, denoiser, 3).result() == 1
