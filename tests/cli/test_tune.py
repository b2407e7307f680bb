import pytest
import torch

from onediff_sd.bench import tile_timings
from onediff_sd.bench.layers import Layer
from onediff_sd.kernels import tile_file, tiles
from onediff_sd.kernels.jit import gpu
from onediff_sd.utils.user_cache import user_cache


def test_a_cpu_has_nothing_to_tune(command):
    done = command("tune", "--device", "cpu")
    assert done.returncode == 1
    assert done.stderr.startswith("error: The fused kernels do not run on cpu")
    assert not user_cache().exists()


@pytest.mark.parametrize("flags", [["--batches", 0], ["--batches", 17], ["--model", "flux"]])
def test_a_bad_flag(command, flags):
    assert command("tune", *flags).returncode == 2


@pytest.mark.gpu
def test_it_stores_a_table_that_a_later_run_finds(command, monkeypatch):
    layers = [Layer((2, rows, 640), (640, 640), int8=True, residual=True) for rows in (64, 1024, 2048)]
    layers += [Layer((2, 64, 320), (2560, 320), int8=True, geglu=True)]
    monkeypatch.setattr(gpu, "is_verified", lambda device: False)  # as on the cards that need tuning
    monkeypatch.setattr(tile_timings, "distinct_layers", lambda *_: layers)
    done = command("tune")
    assert done.returncode == 0
    card = gpu.gpu_of(torch.device("cuda"))
    assert "on 4 layers" in done.stdout
    assert str(tile_file.path_for(card)) in done.stdout
    assert tile_file.read(card, lambda fields: tiles.Table.from_json(card.capability, fields))
