import io

import numpy as np
import pytest
from PIL import Image

from onediff_sd.generation import image_files


@pytest.fixture
def image():
    """Smooth, with a little grain, as a photograph is."""
    random = np.random.default_rng(0)
    smooth = Image.fromarray(random.integers(250, size=(16, 16, 3), dtype=np.uint8)).resize((256, 256))
    grain = random.integers(4, size=(256, 256, 3))
    image = Image.fromarray((np.asarray(smooth) + grain).clip(max=255).astype(np.uint8))
    image.info = {"prompt": "a star", "settings": "{}"}
    return image


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tiff"])
def test_no_pixel_changes(image, suffix):
    assert Image.open(io.BytesIO(image_files.encoded(image, suffix))).tobytes() == image.tobytes()


def test_a_png_is_about_as_small_as_pillow_makes_it(image):
    usual = io.BytesIO()
    image.save(usual, "PNG")
    assert len(image_files.encoded(image)) < 1.05 * usual.tell()
