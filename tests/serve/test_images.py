import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from onediff_sd.errors import OneDiffError
from onediff_sd.generation.request import Request
from onediff_sd.serve import images
from tests.serve.common import file_of


def photo(kind):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "a camera", 0x011A: 72.0})
    return file_of(Image.radial_gradient("L").resize((16, 8)).convert("RGB"), kind, exif=exif)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", images.FORMATS)
@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(changes=st.dictionaries(st.integers(0, 200), st.integers(0, 255), max_size=3))
def test_a_damaged_upload_is_read_or_refused(kind, changes):
    contents = bytearray(photo(kind))
    for place, byte in changes.items():
        contents[place % len(contents)] = byte
    with contextlib.suppress(OneDiffError) if changes else contextlib.nullcontext():
        fields = images.decode_uploads({"image": bytes(contents)}, max_pixels=10**5)
        assert changes or fields["image"].size == (8, 16)
        assert images.fitted(Request("a", width=64, height=64, **fields)).image.size == (64, 64)
