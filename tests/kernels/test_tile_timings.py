"""The timing of candidates, on the kernels themselves. Without a GPU, the clock only counts launches."""

import functools
from dataclasses import dataclass

import pytest
import torch
from torch.overrides import TorchFunctionMode

from onediff_sd.bench import layers as bench_layers
from onediff_sd.bench import tile_timings
from onediff_sd.kernels import linear, tiles
from onediff_sd.kernels.int8 import values_of
from onediff_sd.kernels.jit import gpu
from tests.kernels.common import DEVICE, operands

KERNELS = ("right", "wrong")


@dataclass(frozen=True)
class Layer:
    depth: int
    geglu: bool = False

    def runs(self, ours):
        x, weight = operands((8, self.depth), (32, self.depth), "static", runs=1)
        return [functools.partial(linear.linear, x, weight, None, geglu=self.geglu)]


@pytest.fixture
def launched(monkeypatch):
    """Each launch's tile."""
    found = []
    launch = linear.launch_gemm

    def spy(kernel, gemm, tile, *args, **kwargs):
        found.append(tile)
        if DEVICE == "cuda":
            launch(kernel, gemm, tile, *args, **kwargs)

    monkeypatch.setattr(linear, "launch_gemm", spy)
    if DEVICE == "cpu":
        monkeypatch.setattr(tile_timings, "microseconds", lambda runs: (runs[0](), len(found))[1])
    return found


def test_each_candidate_is_timed_on_its_own_tile(loads, launched):
    layers = [Layer(256), Layer(256, geglu=True)]
    trials = tile_timings.build_trials(layers)
    launched.clear()
    timings = tile_timings.time_trials(trials)
    for layer in layers:
        expected = tiles.candidates(linear.gpu_of(torch.device(DEVICE)).capability, layer.geglu)
        assert [timing.tile for timing in timings[layer]] == expected
        assert all(timing.microseconds > 0 and timing.gemm.geglu == layer.geglu for timing in timings[layer])
    assert set(launched) == {timing.tile for found in timings.values() for timing in found}


def test_a_tile_with_a_distrusted_kernel_is_left_out_of_every_layer(monkeypatch):
    good, bad = list(tiles.OTHERS)[:2]
    gemm = tiles.Gemm((8,), 32, 256)
    binaries = {name: tile_timings.launch.driver.Binary(name, b"", 0, 0, {}, {}, name == "right") for name in KERNELS}
    monkeypatch.setattr(tile_timings.launch, "binaries", binaries)
    monkeypatch.setattr(tile_timings, "microseconds", lambda runs: 1.0)
    trials = {
        Layer(256): [tile_timings.Trial(gemm, tile, {"right"}) for tile in (good, bad)],
        Layer(512): [tile_timings.Trial(gemm, bad._replace(splits=2), set(KERNELS))],
    }
    assert tile_timings.time_trials(trials) == {Layer(256): [(gemm, good, 1.0)]}


def test_the_layers_come_at_both_widths():
    layers = tile_timings.distinct_layers(["sd15"], [2])
    geglu = {(layer.x, layer.weight, layer.int8) for layer in layers if layer.geglu}
    assert geglu >= {((2, 4096, 320), (2560, 320), int8) for int8 in (False, True)}
    assert not any(layer.int8 for layer in layers if layer.weight[1] == 4)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("kind", [{"geglu": True}, {"residual": True}, {"stride": 2, "residual": True}], ids=str)
def test_a_layers_operands_suit_the_reference_that_unverified_gpus_check_against(monkeypatch, int8, kind):
    class OnThisDevice(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            return function(*args, **kwargs | ({"device": DEVICE} if "device" in kwargs else {}))

    monkeypatch.setattr(gpu, "has_kernels", lambda device: False)
    weight = (32, 320, 3, 3) if "stride" in kind else (32, 320)
    with OnThisDevice():
        result = bench_layers.Layer((2, 4, 4, 320), weight, int8, **kind).runs(ours=True)[0]()
    assert values_of(result).isfinite().all()
    assert (values_of(result) != 0).float().mean() > 0.5
