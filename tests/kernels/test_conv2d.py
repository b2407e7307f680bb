import pytest
import torch
import torch.nn.functional as F

from onediff_sd.kernels import tiles
from onediff_sd.kernels.conv2d import conv2d, reference
from onediff_sd.kernels.quantize import reference as quantize
from tests.kernels.common import DTYPES, RANGES, assert_matches, every_tile, operands, randn


def check(shape, outputs, ranges, taps=(3, 3), stride=1, padding=1, dtype=torch.float16):
    x, weight = operands(shape, (outputs, shape[-1], *taps), ranges, runs=shape[0], dtype=dtype)
    arguments = (x, weight, randn(outputs, dtype=dtype), stride, padding)
    plain = reference(*arguments)
    shift = randn(shape[0], 1, 1, 3 * outputs, dtype=dtype)[..., outputs : 2 * outputs]
    residual = randn(*plain.shape, dtype=dtype)
    added = {"shift": shift / 4} if ranges == "static" else {"residual": residual / 4}
    assert_matches(conv2d(*arguments, **added), reference(*arguments, **added), ranges)
    return arguments, shift


@pytest.mark.parametrize("ranges", RANGES)
@pytest.mark.parametrize(("shape", "outputs"), [((1, 1, 1, 16), 16), ((3, 9, 17, 80), 176), ((2, 7, 5, 4), 3)])
def test_awkward_shapes(loads, ranges, shape, outputs):
    check(shape, outputs, ranges)


@pytest.mark.parametrize("ranges", [None, "static"])
@pytest.mark.parametrize(
    ("taps", "stride", "padding"), [((3, 3), 2, 1), ((3, 3), 2, 0), ((1, 5), 1, 2), ((2, 2), 3, 0)]
)
def test_strides_and_paddings(ranges, taps, stride, padding):
    if torch.cuda.is_available():
        check((3, 151, 170, 32), 176, ranges, taps, stride, padding)  # more tiles than SMs
    check((2, 11, 8, 32), 48, ranges, taps, stride, padding)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float32])
def test_shift_sliced_from_merged_projections(dtype):
    arguments, shift = check((3, 6, 6, 32), 32, "static", dtype=dtype)
    assert_matches(conv2d(*arguments, shift), reference(*arguments, shift))
    residual = randn(3, 6, 6, 32, dtype=dtype) / 4
    assert_matches(conv2d(*arguments, shift / 4, residual), reference(*arguments, shift / 4, residual))


@pytest.mark.parametrize(("preload", "joins_the_bias"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(("shape", "offset"), [((3, 20, 17, 32), 176), ((5, 4, 4, 32), 176), ((2, 1, 9, 32), 3)])
def test_each_sample_gets_its_own_shift(monkeypatch, preload, joins_the_bias, shape, offset):
    monkeypatch.setattr("onediff_sd.kernels.conv2d.SHIFT_PIXELS", 2 if joins_the_bias else 4096)
    monkeypatch.setattr(tiles, "choose", lambda *_: tiles.Tile(64, 128, 32, 128, 3, preload=preload))
    arguments, _ = check(shape, 176, "measured")
    shift = randn(shape[0], 1, 1, 2 * 176)[..., offset : offset + 176] / 4
    assert_matches(conv2d(*arguments, shift), reference(*arguments, shift), "measured")


@pytest.mark.parametrize("ranges", RANGES[:2])
@every_tile(tiles.HOPPER)
def test_every_tile(loads, monkeypatch, ranges, tile):
    monkeypatch.setattr(tiles, "choose", lambda *_: tile)
    check((2, 9, 8, 80), 176, ranges)


@pytest.mark.parametrize("ranges", RANGES)
def test_split_along_k(loads, monkeypatch, ranges):
    monkeypatch.setattr(tiles, "choose", lambda *_: tiles.Tile(128, 128, 32, 64, 3, splits=5))
    check((3, 8, 7, 96), 176, ranges)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    "tile", [tiles.Tile(128, 128, 32, 128, 3), tiles.Tile(64, 64, 0, 128, 4, preload=True, splits=2)], ids=str
)
def test_an_input_with_a_zero_point_is_padded_with_true_zeros(loads, monkeypatch, stride, tile):
    monkeypatch.setattr(tiles, "choose", lambda *_: tile)
    x = F.silu(randn(3, 6, 5, 32) * 2)
    weight = operands((32,), (176, 32, 3, 3), "measured", runs=1)[1]
    quantized = quantize(x, weight, True, padding=1)
    bias = randn(176)
    assert (quantized.zero < -64).all()
    floats = (quantized.dequantize()[:, 1:-1, 1:-1] / weight.gain).movedim(-1, 1).double()
    expected = F.conv2d(floats, weight.dequantize().double(), bias.double(), stride, 1)
    assert_matches(conv2d(quantized, weight, bias, stride, 1), expected.movedim(1, -1).half())
    assert_matches(reference(quantized, weight, bias, stride, 1), expected.movedim(1, -1).half())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "taps", "padding"), [(3, (3, 3), 1), (4, (3, 3), 0), (1, (1, 5), 2)])
def test_few_outputs_take_one_plain_gemm(monkeypatch, dtype, outputs, taps, padding):
    monkeypatch.delattr("onediff_sd.kernels.conv2d._convolve")
    x, weight = operands((2, 9, 7, 136), (outputs, 136, *taps), None, runs=1, dtype=dtype)
    for bias in (None, randn(outputs, dtype=dtype)):
        assert_matches(conv2d(x, weight, bias, 1, padding), reference(x, weight, bias, 1, padding))
