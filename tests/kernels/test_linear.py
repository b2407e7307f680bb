import pytest
import torch
import torch.nn.functional as F

from onediff_sd.kernels import tiles
from onediff_sd.kernels.linear import linear, reference
from tests.kernels.common import DEVICE, DTYPES, RANGES, assert_matches, consumer, every_tile, operands, randn

LATE_AND_PRELOADED = [tiles.Tile(128, 128, 32, 128, 3), tiles.Tile(64, 64, 0, 128, 6, preload=True)]


@pytest.mark.parametrize("ranges", RANGES)
@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 7, 5), (77, 320, 96), (131, 200, 1040)])
def test_gemm(loads, ranges, rows, columns, depth):
    x, weight = operands((2, rows, depth), (columns, depth), ranges, runs=2 * rows)
    bias = randn(columns)
    residual = randn(2 * rows, columns)
    assert_matches(linear(x, weight, bias, residual), reference(x, weight, bias, residual), ranges)


@pytest.mark.parametrize("ranges", RANGES)
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float32])
def test_pointwise_convolution_with_a_scale_per_sample(ranges, dtype):
    x, weight = operands((3, 5, 7, 48), (32, 48, 1, 1), ranges, runs=3, dtype=dtype)
    assert_matches(linear(x, weight, None), reference(x, weight, None), ranges)


@pytest.mark.parametrize("ranges", RANGES)
@pytest.mark.parametrize("splits", [1, 3, 7])
def test_split_along_k(monkeypatch, ranges, splits):
    monkeypatch.setattr(tiles, "choose", lambda *_: tiles.Tile(64, 128, 32, 64, 3, splits=splits))
    x, weight = operands((70, 720), (176, 720), ranges, runs=70)
    bias = randn(176)
    residual = randn(70, 176)
    assert_matches(linear(x, weight, bias, residual), reference(x, weight, bias, residual), ranges)


@pytest.mark.parametrize(("ranges", "onward"), [(None, None), ("static", "static"), ("measured", "measured")])
@pytest.mark.parametrize("columns", [6, 144])
def test_geglu(loads, ranges, onward, columns):
    x, weight = operands((133, 80), (2 * columns, 80), ranges, runs=133)
    bias = randn(2 * columns)
    to = consumer(columns, onward)
    assert_matches(linear(x, weight, bias, geglu=True, to=to), reference(x, weight, bias, geglu=True, to=to))


@pytest.mark.parametrize("ranges", RANGES)
@pytest.mark.parametrize("tile", LATE_AND_PRELOADED, ids=str)
def test_gelu_and_a_gate_for_each_sample(monkeypatch, ranges, tile):
    monkeypatch.setattr(tiles, "choose", lambda *_: tile)
    x, weight = operands((3, 45, 80), (176, 80), ranges, runs=135)
    bias = randn(176)
    gated = {"gate": randn(3, 1, 352)[..., 176:], "residual": randn(3, 45, 176)}
    for options in ({"gelu": True}, gated):
        assert_matches(linear(x, weight, bias, **options), reference(x, weight, bias, **options), ranges)


@pytest.mark.parametrize("tile", LATE_AND_PRELOADED, ids=str)
def test_a_gated_gemm_past_float16_is_brought_back_by_its_residual(loads, monkeypatch, tile):
    monkeypatch.setattr(tiles, "choose", lambda *_: tile)
    x = torch.full((2, 5, 160), 4e4, device=DEVICE).half()
    gate = torch.full((2, 1, 160), -2.0, device=DEVICE)
    for function in (linear, reference):
        assert torch.equal(function(x, torch.eye(160).to(x), None, residual=x, gate=gate), -x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_largest_gemms_get_their_epilogue_after_cublas(monkeypatch, dtype):
    monkeypatch.setattr("onediff_sd.kernels.linear.CUBLAS_MULTIPLICATIONS", 0)
    monkeypatch.setattr("onediff_sd.kernels.linear.CUBLAS_DEPTH", 0)
    monkeypatch.delattr("onediff_sd.kernels.linear.launch_gemm")
    x, weight = operands((3, 45, 80), (176, 80), None, runs=135, dtype=dtype)
    gate = {"gate": randn(3, 1, 352, dtype=dtype)[..., 176:]}
    residual = {"residual": randn(135, 176, dtype=dtype)}
    for bias in (randn(176, dtype=dtype), None):
        for options in ({"gelu": True}, gate, residual, gate | residual):
            assert_matches(linear(x, weight, bias, **options), reference(x, weight, bias, **options))


@pytest.mark.parametrize("ranges", RANGES[:2])
@every_tile(tiles.HOPPER)
def test_every_tile(loads, monkeypatch, ranges, tile):
    monkeypatch.setattr(tiles, "choose", lambda *_: tile)
    x, weight = operands((130, 1168), (176, 1168), ranges, runs=1)
    bias = randn(176)
    residual = randn(130, 176)
    assert_matches(linear(x, weight, bias, residual), reference(x, weight, bias, residual))


@every_tile(tiles.HOPPER_GEGLU)
def test_every_geglu_tile(loads, monkeypatch, tile):
    monkeypatch.setattr(tiles, "choose", lambda *_: tile)
    x, weight = operands((130, 656), (160, 656), "static", runs=1)
    bias = randn(160)
    to = consumer(80, "static")
    assert_matches(linear(x, weight, bias, geglu=True, to=to), reference(x, weight, bias, geglu=True, to=to))


@pytest.mark.gpu
@every_tile(tiles.HOPPER)
def test_integer_sums_are_exact_on_a_full_gpu(loads, monkeypatch, tile):
    """A step that read its buffers too early or too late would show here."""
    monkeypatch.setattr(tiles, "choose", lambda *_: tile)
    x, weight = operands((8192, 2560), (1280, 2560), "static", runs=1, dtype=torch.float32)
    weight.scale.fill_(1)
    exact = (x.values.double() @ weight.values.double().T).float()
    for _ in range(20):
        assert torch.equal(linear(x, weight, None), exact)


def test_gelu_is_exact_over_the_whole_range():
    gates = torch.cat([torch.linspace(-8, 8, 253), torch.tensor([-6e4, -30, 30])]).to(DEVICE)
    x, weight = operands((1, 32), (512, 32), "static", runs=1, dtype=torch.float32)
    weight.values.zero_()
    y = linear(x, weight, torch.cat([torch.ones_like(gates), gates]), geglu=True)
    torch.testing.assert_close(y[0], F.gelu(gates), rtol=1e-6, atol=2e-6)
    y = linear(x, weight, torch.cat([gates, gates]), gelu=True)
    torch.testing.assert_close(y[0, :256], F.gelu(gates, approximate="tanh"), rtol=1e-6, atol=2e-6)


def test_views_of_other_tensors():
    x = randn(9, 70)[:, 3:67]
    weight = randn(64, 41).T[1:] / 8
    bias = randn(41)[1:]
    assert_matches(linear(x, weight, bias), reference(x, weight, bias))
