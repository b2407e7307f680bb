import io
import zlib

import numpy as np
import pytest
from PIL import Image

from onediff_sd.generation import png


def noise(height, width, levels=256):
    return Image.fromarray(np.random.default_rng(0).integers(levels, size=(height, width, 3), dtype=np.uint8))


@pytest.mark.parametrize("levels", [1, 4, 256])  # with few, Paeth's neighbours often tie
@pytest.mark.parametrize("height", [1, png.STRIP_ROWS, png.STRIP_ROWS + 1, 3 * png.STRIP_ROWS - 8])
@pytest.mark.parametrize("width", [1, 40])
def test_pillow_reads_the_same_pixels(height, width, levels):
    image = noise(height, width, levels)
    read = Image.open(io.BytesIO(png.encode(image, {})))
    assert (read.mode, read.size, read.tobytes()) == (image.mode, image.size, image.tobytes())


def test_the_stream_ends_and_the_checksums_hold():
    """Pillow stops reading at the last pixel, and other readers do not."""
    file = png.encode(noise(300, 40), {})
    Image.open(io.BytesIO(file)).verify()
    assert len(zlib.decompress(file.partition(b"IDAT")[2])) == 300 * (1 + 40 * 3)


def test_text_in_any_script_is_kept():
    text = {"prompt": "雪の上の星", "settings": '{"seed": 1}', "latin": "étoile"}
    assert Image.open(io.BytesIO(png.encode(noise(8, 8), text))).info == text
