import io

import numpy as np
import pytest
from PIL import Image

from onediff_sd.serve import jpeg
from tests.serve.common import distance, file_of


@pytest.mark.parametrize("quality", [0, 20, 90, 100])
@pytest.mark.parametrize("size", [(64, 64), (72, 128), (64, 136), (200, 520), (1024, 1024)])
def test_the_joined_strips_are_pillows_own_file(size, quality):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8))
    contents = jpeg.encode(image, quality)
    assert contents == file_of(image, "JPEG", quality=quality, restart_marker_rows=1)
    usual = file_of(image, "JPEG", quality=quality)
    assert distance(Image.open(io.BytesIO(contents)), Image.open(io.BytesIO(usual))) == 0


def test_a_python_without_memfd_gives_the_same_file(monkeypatch):
    image = Image.radial_gradient("L").convert("RGB")
    expected = jpeg.encode(image, 90)
    monkeypatch.delattr("os.memfd_create", raising=False)
    assert jpeg.encode(image, 90) == expected
