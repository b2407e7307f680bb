import pytest
import torch

from onediff_sd.kernels.upsample import reference, upsample
from tests.kernels.common import randn


@pytest.mark.parametrize("size", [None, [9, 13], [10, 14], [41, 3]])
def test_picks_the_pixels_that_pytorch_picks(size):
    x = randn(2, 5, 7, 130)
    assert torch.equal(upsample(x, size), reference(x, size))
