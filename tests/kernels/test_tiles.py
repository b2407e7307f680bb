from hypothesis import given, settings
from hypothesis import strategies as st

from onediff_sd.kernels import tiles
from onediff_sd.kernels.jit.gpu import Gpu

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
