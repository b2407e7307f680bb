import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onediff_sd.kernels import conv2d, linear, tiles
from onediff_sd.kernels.jit.gpu import Gpu
from tests.kernels.common import assert_matches, operands, randn

sizes = st.integers(1, 300)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from([80, 90]), st.tuples(sizes) | st.tuples(sizes, sizes, sizes), sizes, sizes, st.booleans())
def test_tiles_cover_the_gemm_and_no_split_is_empty(capability, shape, columns, depth, splittable):
    gemm = tiles.Gemm(shape, 8 * columns, 16 * depth, taps=len(shape) ** 2, splittable=splittable)
    tile = tiles.choose(Gpu(capability, 132), gemm)
    block = tiles.block(tile.m, shape)
    rows = covered = 1
    for size, side in zip(shape, block):
        rows = rows * size
        covered = covered * side
    assert covered == tile.m
    assert tiles.programs(tile, gemm) * tile.m * (tile.n + tile.extra) >= rows * gemm.columns
    assert tile.splits <= (gemm.taps * -(-gemm.depth // tile.k) if splittable else 1)


def test_a_small_feature_map_is_split_to_fill_the_gpu():
    gpu = Gpu(90, 132)
    gemm = tiles.Gemm((2, 8, 8), 1280, 2560, taps=9)
    tile = tiles.choose(gpu, gemm)
    assert tiles.programs(tile, gemm) * tile.splits >= 0.9 * gpu.sms


def test_a_card_with_less_shared_memory_has_fewer_candidates():
    small, large = (set(tiles.candidates(capability, geglu=False)) for capability in (86, 80))
    assert set(tiles.OTHERS) < small < large
    assert set(tiles.candidates(130, geglu=False)) == small


@pytest.mark.parametrize("loads", [80], indirect=True)
@pytest.mark.parametrize("tile", tiles.MORE_FOR_OTHERS, ids=str)
def test_each_further_candidate_computes_what_the_reference_does(loads, tile):
    tokens = (*operands((260, 272), (176, 272), "measured", runs=260), randn(176))
    pixels = (*operands((1, 9, 7, 48), (176, 48, 3, 3), None, runs=1), randn(176), 1, 1)
    with tiles.choosing(lambda *_: tile):
        assert_matches(linear.linear(*tokens), linear.reference(*tokens))
        assert_matches(conv2d.conv2d(*pixels), conv2d.reference(*pixels))
        if tile in tiles.candidates(80, geglu=True):
            assert_matches(linear.linear(*tokens, geglu=True), linear.reference(*tokens, geglu=True))
