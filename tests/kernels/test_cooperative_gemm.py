import pytest
import torch

from onediff_sd.kernels import conv2d, tiles
from onediff_sd.kernels import linear as module
from onediff_sd.kernels.linear import linear, reference
from onediff_sd.kernels.quantize import reference as quantize
from tests.kernels.common import ON_HOPPER, assert_matches, operands, randn

pytestmark = ON_HOPPER
every_tile = pytest.mark.parametrize("tile", tiles.HOPPER, ids=str)


@pytest.fixture(autouse=True)
def only_cooperative(monkeypatch):
    monkeypatch.setattr(module, "CUBLAS_ELEMENTS", float("inf"))
    for op in (module, conv2d):
        monkeypatch.setattr(op, "cooperates", lambda *_: True)


@every_tile
@pytest.mark.parametrize(("ranges", "splits"), [(None, 1), ("measured", 1), ("measured", 3)])
def test_awkward_shapes(tile, ranges, splits):
    for rows, columns, depth in [(1, 16, 16), (131, 208, 1168)]:
        x, weight = operands((2, rows, depth), (columns, depth), ranges, runs=2 * rows)
        arguments = (x, weight, randn(columns), randn(2, rows, 2 * columns)[..., columns:] / 4)
        with tiles.choosing(lambda *_: tile._replace(splits=splits)):
            assert_matches(linear(*arguments), reference(*arguments))


@every_tile
def test_gelu_and_a_gate_in_bfloat16(tile):
    x, weight = operands((2, 131, 96), (208, 96), "measured", runs=262, dtype=torch.bfloat16)
    gated = {"residual": randn(2, 131, 208, dtype=x.dtype), "gate": randn(2, 1, 208, dtype=x.dtype)}
    for options in ({}, {"gelu": True}, gated):
        with tiles.choosing(lambda *_: tile):
            assert_matches(linear(x, weight, None, **options), reference(x, weight, None, **options))


@every_tile
@pytest.mark.parametrize(("ranges", "splits"), [(None, 2), ("measured", 1)])
def test_a_convolution(tile, ranges, splits):
    _, weight = operands((80,), (176, 80, 3, 3), ranges, runs=1)
    for shape in [(1, 1, 1, 80), (3, 9, 17, 80), (5, 4, 4, 80)]:
        x = quantize(randn(*shape), weight, per_sample=True, padding=1) if ranges else randn(*shape)
        for added in ({"shift": randn(shape[0], 1, 1, 176) / 4}, {"residual": randn(*shape[:3], 176) / 4}):
            with tiles.choosing(lambda *_: tile._replace(splits=splits)):
                actual = conv2d.conv2d(x, weight, None, 1, 1, **added)
            assert_matches(actual, conv2d.reference(x, weight, None, 1, 1, **added))


@pytest.mark.parametrize("depth", [128, 1280, 5120])
def test_integer_sums_are_exact_and_repeat_on_a_full_gpu(depth):
    x, weight = operands((2048, depth), (1280, depth), "static", runs=1)
    weight.scale.fill_(2**-12)
    residual = randn(2048, 1280)
    exact = (x.values.double() @ weight.values.double().T * 2**-12).half() + residual
    for _ in range(50):
        assert torch.equal(linear(x, weight, None, residual), exact)
