"""Encodes a PNG in strips, side by side. Pillow uses one core, which at 1024² takes as long as several steps."""

import struct
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image, PngImagePlugin

SIGNATURE = b"\x89PNG\r\n\x1a\n"
RGB = 2  # the colour type
PAETH = 4  # the filter
ZLIB_HEADER = b"\x78\x01"
LAST_BLOCK = b"\x03\x00"  # an empty one, which ends a deflate stream
STRIP_ROWS = 128


def encode(image: Image.Image, text: Mapping[str, str]) -> bytes:
    """`image` is RGB."""
    pixels = np.pad(np.asarray(image), ((1, 0), (1, 0), (0, 0)))  # the filter sees zeros above and to the left
    strips = [pixels[top : top + STRIP_ROWS + 1] for top in range(0, image.height, STRIP_ROWS)]
    with ThreadPoolExecutor(thread_name_prefix="onediff_sd-png") as pool:
        rows = list(pool.map(_filtered, strips))
        blocks = b"".join(pool.map(_deflated, rows))
    checksum = zlib.adler32(b"".join(rows)).to_bytes(4, "big")

    fields = PngImagePlugin.PngInfo()
    for name, value in text.items():
        fields.add_text(name, value)
    chunks = [
        _chunk(b"IHDR", struct.pack(">IIBB3x", image.width, image.height, 8, RGB)),
        *(_chunk(kind, data) for kind, data, _ in fields.chunks),
        _chunk(b"IDAT", ZLIB_HEADER + blocks + LAST_BLOCK + checksum),
        _chunk(b"IEND", b""),
    ]
    return SIGNATURE + b"".join(chunks)


def _filtered(strip: np.ndarray) -> bytes:
    """Each byte minus Paeth's guess at it. `strip` is [1 + rows, 1 + width, 3], with its neighbours above and left."""
    levels = strip.astype(np.int16)
    left = levels[1:, :-1]
    above = levels[:-1, 1:]
    corner = levels[:-1, :-1]
    estimate = left + above - corner
    to_left, to_above, to_corner = (abs(estimate - neighbour) for neighbour in (left, above, corner))
    guess = np.where(to_above <= to_corner, above, corner)
    guess = np.where(to_left <= np.minimum(to_above, to_corner), left, guess)
    rows = (levels[1:, 1:] - guess).astype(np.uint8).reshape(len(guess), -1)
    return np.pad(rows, ((0, 0), (1, 0)), constant_values=PAETH).tobytes()


def _deflated(rows: bytes) -> bytes:
    """Blocks that end on a byte, so that the next strip's can follow."""
    # A photograph has few repeats for zlib to find. Coding only runs is 4 times as fast, and the PNG is about as small.
    compressor = zlib.compressobj(wbits=-zlib.MAX_WBITS, strategy=zlib.Z_RLE)
    return compressor.compress(rows) + compressor.flush(zlib.Z_SYNC_FLUSH)


def _chunk(kind: bytes, data: bytes) -> bytes:
    body = kind + data
    return len(data).to_bytes(4, "big") + body + zlib.crc32(body).to_bytes(4, "big")
