"""A graph file carries its tiles. Without a GPU, the kernels are interpreted."""

import copy

import pytest
import torch
from torch import nn

import onediff_sd as od
from onediff_sd.backends.fused import OpByOp
from onediff_sd.kernels import conv2d, tile_file, tiles
from onediff_sd.kernels.jit import gpu
from tests.kernels.common import DEVICE


@pytest.fixture(autouse=True)
def used(monkeypatch):
    """The tiles that were launched since it was last cleared."""
    if DEVICE == "cpu":
        monkeypatch.setattr(gpu, "has_kernels", lambda device: True)
        monkeypatch.setattr(gpu, "is_verified", lambda device: True)
        monkeypatch.setattr(OpByOp, "prepare", lambda *_: None)
    found = set()
    launch = conv2d.launch_gemm

    def spy(kernel, gemm, tile, *args, **kwargs):
        found.add(tile)
        launch(kernel, gemm, tile, *args, **kwargs)

    monkeypatch.setattr(conv2d, "launch_gemm", spy)
    yield found
    tiles.usual_table.cache_clear()


def tune(to):
    """As a new process would find it. None is no table."""
    card = gpu.gpu_of(torch.device(DEVICE))
    tile_file.path_for(card).unlink(missing_ok=True)
    if to:
        tile_file.write(card, tiles.built_in(card)._replace(plain=((to, (1, 1, 1, 1)),)).to_json())
    tiles.usual_table.cache_clear()


@torch.no_grad()
@pytest.mark.parametrize("tuned_first", [True, False])
def test_a_loaded_graph_has_the_tiles_that_it_was_built_with(used, tuned_first, tmp_path, caplog):
    largest = tiles.candidates(gpu.gpu_of(torch.device(DEVICE)).capability, geglu=False)[0]
    model = nn.Sequential(nn.Conv2d(128, 32, 3, padding=1)).to(DEVICE, torch.float16).eval()
    x = torch.randn(1, 128, 4, 4).to(DEVICE, torch.float16)
    first, loaded, unloaded = (od.oneflow_compile(copy.deepcopy(model)) for _ in range(3))

    def run(module):
        used.clear()
        return module(x), set(used)

    tune(largest if tuned_first else None)
    expected, built_with = run(first)
    assert ({tile.unsplit for tile in built_with} == {largest}) == tuned_first
    first.save_graph(tmp_path / "graph")

    tune(None if tuned_first else largest)
    loaded.load_graph(tmp_path / "graph", run_warmup=False)
    actual, ran_with = run(loaded)
    assert ran_with == built_with
    assert torch.equal(actual, expected)
    assert "other tiles" not in caplog.text

    own, ran_with = run(unloaded)
    assert ran_with != built_with
    unloaded.load_graph(tmp_path / "graph", run_warmup=False)
    assert "other tiles" in caplog.text
    assert torch.equal(unloaded(x), own)
