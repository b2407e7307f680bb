import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from onediff_sd import OneDiffError
from onediff_sd.generation import start_images

SIZE = (24, 16)


def photo():
    """White, with a red corner."""
    image = Image.new("RGB", SIZE, "white")
    image.paste("red", (0, 0, 8, 8))
    return image


def corner(mode, inside, outside):
    image = Image.new(mode, SIZE, outside)
    image.paste(inside, (0, 0, 8, 8))
    return image


def turned():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return photo().transpose(Image.Transpose.ROTATE_90), {"exif": exif, "quality": 100, "subsampling": 0}


def palette_with_a_transparent_colour():
    image = corner("P", 1, 0)
    image.putpalette([0, 255, 0, 255, 0, 0])
    return image, {"transparency": 0}


def swapped_profile():
    """sRGB with red and blue exchanged, so that ignoring it would show."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    return corner("RGB", "blue", "white"), {"icc_profile": profile}


SAVED = {
    "turned.jpg": turned,
    "turned.png": turned,
    "turned.tiff": lambda: (turned()[0], {"exif": turned()[1]["exif"]}),
    "alpha.png": lambda: (corner("RGBA", "red", (0, 255, 0, 0)), {}),
    "alpha.webp": lambda: (corner("RGBA", "red", (0, 255, 0, 0)), {"lossless": True}),
    "palette.png": palette_with_a_transparent_colour,
    "palette.gif": palette_with_a_transparent_colour,
    "cmyk.jpg": lambda: (photo().convert("CMYK"), {"quality": 100}),
    "profile.png": swapped_profile,
    "damaged profile.png": lambda: (photo(), {"icc_profile": b"nothing"}),
    "misnamed.jpg": lambda: (photo(), {"format": "PNG"}),
}


@pytest.mark.parametrize("name", SAVED)
def test_an_image_reads_the_same_however_it_was_saved(tmp_path, name):
    image, options = SAVED[name]()
    image.save(tmp_path / name, **options)
    with Image.open(tmp_path / name) as opened:
        for source in (tmp_path / name, opened):
            assert start_images.upright_size(source) == SIZE
            read = start_images.read_image(source)
            assert read is not source
            assert abs(np.asarray(read, int) - photo()).max() <= 2
            assert start_images.read_image(read).tobytes() == read.tobytes()  # the server reads it, and then `Engine`


@pytest.mark.parametrize(("name", "dtype", "white"), [("a.png", np.uint16, 65535), ("a.tiff", np.float32, 1)])
def test_deep_grays_are_scaled_and_not_clipped(tmp_path, name, dtype, white):
    levels = np.arange(256).reshape(16, 16)
    Image.fromarray((levels * (white / 255)).astype(dtype)).save(tmp_path / name)
    assert np.array_equal(start_images.read_image(tmp_path / name).getchannel("G"), levels)


def with_a_hole():
    image = Image.effect_noise(SIZE, 90).convert("RGBA")
    image.putalpha(corner("L", 0, 255))
    return image


@pytest.mark.parametrize(
    "mask",
    [
        corner("1", 1, 0),
        corner("RGBA", "white", "black"),
        corner("RGBA", "white", (255, 255, 255, 0)),
        corner("LA", (0, 0), (0, 255)),
        with_a_hole(),
    ],
)
def test_a_mask_reads_the_same_however_it_was_drawn(mask):
    assert np.array_equal(start_images.read_mask(mask, SIZE), corner("L", 255, 0))


def test_a_mask_that_marks_nothing_is_refused():
    with pytest.raises(OneDiffError, match="The mask marks nothing"):
        start_images.read_mask(Image.new("L", SIZE), SIZE)


def test_control_lines_on_a_transparent_layer_stay_visible():
    white_lines = corner("RGB", "white", "black")
    for colour, expected in (("white", white_lines), ("black", ImageOps.invert(white_lines))):
        assert np.array_equal(start_images.read_control_image(corner("RGBA", colour, (0,) * 4), SIZE), expected)


def png_bytes():
    file = io.BytesIO()
    Image.effect_noise((64, 64), 90).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize("side", [8200, 100_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    contents = png_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + contents[24:29]
    (tmp_path / "a.png").write_bytes(contents[:12] + header + struct.pack(">I", zlib.crc32(header)) + contents[33:])
    with pytest.raises(OneDiffError, match="over the limit of 67,108,864 pixels"):
        start_images.upright_size(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("contents", "message"), [(b"", "not an image"), (png_bytes()[:500], "truncated")], ids=["empty", "cut"]
)
def test_a_damaged_file_is_refused(tmp_path, contents, message):
    (tmp_path / "a.png").write_bytes(contents)
    with pytest.raises(OneDiffError, match=rf"a\.png.*{message}"):
        start_images.read_image(tmp_path / "a.png")


PAST_THE_END = b"Exif\0\0MM\0*" + struct.pack(">IHHHII4x", 8, 1, ExifTags.Base.Orientation, 3, 3, 1000)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exif", [b"Exif\0\0not a TIFF header", b"Exif\0\0MM\0*\0", PAST_THE_END])
def test_damaged_exif_is_ignored(exif, tmp_path):
    photo().save(tmp_path / "a.png", exif=exif)
    assert start_images.upright_size(tmp_path / "a.png") == photo().size
    assert start_images.read_image(tmp_path / "a.png").tobytes() == photo().tobytes()


def test_a_slow_image_holds_up_only_the_threads_that_share_it():
    slow = photo()
    with ThreadPoolExecutor(2) as threads, start_images._opened(slow):
        shared = threads.submit(start_images.read_image, slow)
        assert threads.submit(start_images.read_image, photo()).result(timeout=30).size == SIZE
        assert not shared.done()
    assert shared.result().size == SIZE
