import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from onediff_sd.kernels import conv2d, gemm
from onediff_sd.kernels import linear as module
from onediff_sd.kernels.int8 import Int8Weight
from onediff_sd.kernels.linear import linear, reference
from onediff_sd.kernels.quantize import reference as quantize
from tests.kernels.common import DTYPES, ON_HOPPER, assert_matches, consumer, operands, randn
from tests.kernels.test_conv2d import check as check_convolution

pytestmark = ON_HOPPER
SHAPES = [(1, 192, 16), (131, 208, 1040), (4300, 1200, 96), (1500, 4112, 400)]  # rows, columns, depth


@pytest.fixture(autouse=True)
def always_persistent(monkeypatch):
    monkeypatch.setattr(gemm, "PERSISTENT_TILES", 0)
    monkeypatch.setattr(module, "PERSISTENT_GEGLU_DEPTH", 0)
    monkeypatch.delattr(module, "launch_gemm")


@pytest.fixture(params=range(3))
def each_tile(request, monkeypatch):
    from onediff_sd.kernels import persistent_gemm

    assert len(persistent_gemm.TILES) == 3
    monkeypatch.setattr(persistent_gemm, "TILES", [persistent_gemm.TILES[request.param]])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "columns", "depth"), SHAPES)
def test_awkward_shapes(each_tile, rows, columns, depth, dtype):
    x, weight = operands((2, rows, depth), (columns, depth), "measured", runs=2 * rows, dtype=dtype)
    for bias, gelu in ((None, False), (randn(columns, dtype=dtype), True)):
        assert_matches(linear(x, weight, bias, gelu=gelu), reference(x, weight, bias, gelu=gelu))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("samples", "rows", "columns"), [(1, 1, 192), (1, 9001, 1208), (3, 1411, 4112), (9, 20, 256)])
def test_a_gate_and_a_residual(each_tile, samples, rows, columns, dtype):
    x, weight = operands((samples, rows, 144), (columns, 144), "measured", runs=samples * rows, dtype=dtype)
    bias = randn(columns, dtype=dtype)
    residual = randn(samples, rows, columns + 8, dtype=dtype)[..., 8:]
    gate = randn(samples, 1, 2 * columns, dtype=dtype)[..., columns:]
    for more in ({"residual": residual}, {"gate": gate}, {"residual": residual, "gate": gate}):
        assert_matches(linear(x, weight, bias, **more), reference(x, weight, bias, **more))


@pytest.mark.parametrize(("ranges", "onward"), [("measured", None), ("static", "static"), ("measured", "measured")])
@pytest.mark.parametrize(("rows", "columns", "depth"), SHAPES)
def test_geglu(rows, columns, depth, ranges, onward):
    x, weight = operands((rows, depth), (2 * columns, depth), ranges, runs=rows)
    bias = randn(2 * columns)
    to = consumer(columns, onward)
    assert_matches(linear(x, weight, bias, geglu=True, to=to), reference(x, weight, bias, geglu=True, to=to))


@pytest.mark.parametrize("each_tile", range(2), indirect=True)  # the third takes no patches
@pytest.mark.parametrize("ranges", ["static", "measured"])
@pytest.mark.parametrize(
    ("shape", "outputs", "taps", "stride", "padding"),
    [
        ((1, 1, 1, 80), 160, (3, 3), 1, 1),
        ((37, 5, 3, 80), 176, (3, 3), 1, 1),  # a patch has several samples
        ((3, 151, 170, 80), 320, (3, 3), 2, 1),
        ((2, 125, 131, 144), 256, (3, 3), 1, 0),
        ((2, 70, 99, 96), 488, (1, 5), 1, 2),
    ],
)
def test_convolutions(monkeypatch, each_tile, ranges, shape, outputs, taps, stride, padding):
    monkeypatch.delattr(conv2d.tiles, "choose")
    arguments, shift = check_convolution(shape, outputs, ranges, taps, stride, padding)
    assert_matches(conv2d.conv2d(*arguments, shift / 4), conv2d.reference(*arguments, shift / 4), ranges)


@pytest.mark.parametrize("outputs", [128, 176, 320])
def test_a_convolution_with_zero_points(monkeypatch, outputs):
    monkeypatch.delattr(conv2d.tiles, "choose")
    _, filters = operands((80,), (outputs, 80, 3, 3), "measured", runs=1)
    x = quantize(F.silu(randn(5, 65, 67, 80) * 2), filters, per_sample=True, padding=1)
    arguments = (x, filters, randn(outputs), 1, 1)
    for added in ({"shift": randn(5, 1, 1, outputs) / 4}, {"residual": randn(5, 65, 67, outputs) / 4}):
        assert_matches(conv2d.conv2d(*arguments, **added), conv2d.reference(*arguments, **added))


def test_overlapping_tiles_write_the_same_bits(each_tile):
    """A column lies elsewhere in its tile when the layer is cut short, and must round alike."""
    x, weight = operands((1, 3000, 256), (1000, 256), "measured", runs=3000)
    bias = randn(1000)
    gate = randn(1, 1, 1000)
    residual = randn(1, 3000, 1000)
    rest = Int8Weight(weight.values[40:], weight.scale[40:], weight.gain, static=False)
    whole = linear(x, weight, bias, residual, gelu=True, gate=gate)
    assert torch.equal(whole[..., 40:], linear(x, rest, bias[40:], residual[..., 40:], gelu=True, gate=gate[..., 40:]))


def test_overlapping_geglu_tiles_repeat():
    x, weight = operands((8192, 256), (2 * 1000, 256), "measured", runs=8192)
    bias = randn(2 * 1000)
    first = linear(x, weight, bias, geglu=True)
    assert all(torch.equal(linear(x, weight, bias, geglu=True), first) for _ in range(50))


@pytest.mark.parametrize("depth", [128, 640, 3072])
def test_integer_sums_are_exact_and_repeat_on_a_full_gpu(each_tile, depth):
    """A stage or an output buffer that was reused too early would show here."""
    x, weight = operands((8192, depth), (3840, depth), "static", runs=1)
    weight.scale.fill_(2**-12)
    exact = (x.values.double() @ weight.values.double().T * 2**-12).half()
    residual = randn(8192, 3840)
    for _ in range(50):
        assert torch.equal(linear(x, weight, None), exact)
        assert torch.equal(linear(x, weight, None, residual), exact + residual)


RIVAL = """
import torch
x = torch.randn(4096, 4096, device="cuda")
print(flush=True)
while True:
    (x @ x).sum().item()
"""


@pytest.fixture(scope="module")
def another_process_on_the_gpu():
    with subprocess.Popen([sys.executable, "-c", RIVAL], stdout=subprocess.PIPE) as rival:
        assert rival.stdout.readline()
        yield
        rival.kill()


@pytest.mark.parametrize("adds", [False, True])
def test_it_repeats_when_it_is_preempted(another_process_on_the_gpu, each_tile, adds):
    x, weight = operands((4608, 15360), (3072, 15360), "measured", runs=4608)
    residual = randn(4608, 3072) if adds else None
    first = linear(x, weight, None, residual)
    differences = [(linear(x, weight, None, residual) != first).sum() for _ in range(200)]
    assert sum(differences) == 0
