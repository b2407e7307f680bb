"""The graph file: a line with the format, a line with the SHA-256 of the rest, then zlib-compressed JSON."""

import hashlib
import json
import os
import re
import zlib
from pathlib import Path

from onediff_sd.errors import GraphFileError
from onediff_sd.utils.files import write_atomically
from onediff_sd.utils.types import JsonObject

VERSION = 4
HEADER = re.compile(rb"onediff_sd graph (\d{1,9})\n([0-9a-f]{64})\n")
MAX_BYTES = 256 << 20  # stored or unpacked; SDXL's UNet takes a few MB


def write(path: str | os.PathLike[str], contents: JsonObject) -> None:
    if len(text := json.dumps(contents).encode()) > MAX_BYTES:
        raise GraphFileError(f"Cannot write the graph file {path}: it would hold over {MAX_BYTES >> 20} MB.")
    packed = zlib.compress(text, 1)
    header = f"onediff_sd graph {VERSION}\n{hashlib.sha256(packed).hexdigest()}\n"
    try:
        write_atomically(Path(path), header.encode() + packed)
    except OSError as error:
        raise GraphFileError(f"Cannot write the graph file {path}: {error.strerror}.") from error


def read(path: str | os.PathLike[str]) -> JsonObject | None:
    """The contents, or None for a whole file in another release's format."""
    version, packed = read_packed(path)
    if version != VERSION:
        return None
    try:
        return dict(json.loads(zlib.decompressobj().decompress(packed, MAX_BYTES)))
    except (zlib.error, ValueError, TypeError, RecursionError) as error:
        raise damaged(path, "its contents cannot be unpacked") from error


def read_packed(path: str | os.PathLike[str]) -> tuple[int, bytes]:
    """The format's version, and the contents as stored. It finds a missing or damaged file at little cost."""
    try:
        with Path(path).open("rb") as file:
            stored = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise GraphFileError(
            f"Cannot read the graph file {path}: {error.strerror}. Make it with save_graph, or with --save_graph."
        ) from error
    if (header := HEADER.match(stored)) is None:
        raise GraphFileError(f"{path} is not a graph file of onediff_sd; OneDiff's own cannot be read. Save it again.")
    packed = stored[header.end() :]
    if len(stored) > MAX_BYTES:
        raise damaged(path, f"it is over {MAX_BYTES >> 20} MB")
    if hashlib.sha256(packed).hexdigest().encode() != header[2]:
        raise damaged(path, "its checksum does not match")
    return int(header[1]), packed


def damaged(path: str | os.PathLike[str], how: str) -> GraphFileError:
    return GraphFileError(f"The graph file {path} is damaged: {how}. Delete it and save it again.")
