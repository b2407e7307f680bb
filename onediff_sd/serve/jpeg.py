"""Encodes one JPEG on several cores. On one, a megapixel at full quality takes longer than all else in a request.

With a restart marker after each row of blocks, the rows are coded independently. So strips can be encoded as files
of their own, and their scans joined. The result is byte for byte the file that Pillow writes with those markers.
"""

import functools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from PIL import Image

STRIP_HEIGHT = 8 * 16  # the markers count to 8 and start again, and a row of blocks is 16 pixels high in 4:2:0
LAST_RESTART = b"\xff\xd7"
START_OF_FRAME = b"\xff\xc0"
START_OF_SCAN = b"\xff\xda"
END_OF_IMAGE = b"\xff\xd9"

_threads = ThreadPoolExecutor(8, "onediff_sd-jpeg")


def encode(image: Image.Image, quality: int) -> bytes:
    strips = list(_threads.map(functools.partial(_strip, image, quality), range(0, image.height, STRIP_HEIGHT)))
    frame, _ = _segment(strips[0], START_OF_FRAME)
    _, scan = _segment(strips[0], START_OF_SCAN)
    header = bytearray(strips[0][:scan])
    header[frame + 5 : frame + 7] = image.height.to_bytes(2, "big")  # after the marker, the length and the precision
    parts: list[bytes | bytearray | memoryview] = [header]
    for strip in strips:
        parts += [memoryview(strip)[scan : -len(END_OF_IMAGE)], LAST_RESTART]
    parts[-1] = END_OF_IMAGE
    return b"".join(parts)


def _strip(image: Image.Image, quality: int, top: int) -> bytes:
    strip = image.crop((0, top, image.width, min(top + STRIP_HEIGHT, image.height)))
    with _nameless_file() as file:
        strip.save(file, "jpeg", quality=quality, subsampling="4:2:0", restart_marker_rows=1)
        file.seek(0)
        return file.read()


def _nameless_file() -> IO[bytes]:
    """Pillow gives up the GIL only while it encodes to a file descriptor."""
    if hasattr(os, "memfd_create"):  # only on Linux, and not in conda's Python
        return os.fdopen(os.memfd_create("strip"), "w+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _segment(contents: bytes, marker: bytes) -> tuple[int, int]:
    """Where it starts and ends. Each has a marker and a length, of two bytes each."""
    end = 2  # of the marker that starts the file
    while True:
        start = end
        end += 2 + int.from_bytes(contents[start + 2 : start + 4], "big")
        if contents.startswith(marker, start):
            return start, end
