"""The LoRAs that clients can ask for: the files of one folder, by name."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path

from onediff_sd.errors import OneDiffError, log
from onediff_sd.generation import fingerprints
from onediff_sd.generation.fields import FieldError, Lora
from onediff_sd.serve.errors import ApiError

SUFFIX = ".safetensors"

Contents = dict[Path, str | None]  # the fingerprint of each file, or None if it cannot be read


def names(folder: Path | None) -> list[str]:
    """As the folder is now, so that files can be added to a running server."""
    try:
        files = os.listdir(folder) if folder else []  # noqa: PTH208 (a Path for each of thousands would be slow)
    except OSError as error:
        log.warning("Cannot read --lora_dir: %s.", error.strerror)
        raise ApiError("The server's folder of LoRAs cannot be read.", "loras", 503, "unavailable") from None
    return sorted(file.removesuffix(SUFFIX) for file in files if file.endswith(SUFFIX) and not file.startswith("."))


def find(folder: Path | None, name: str) -> Path:
    """A name is looked up in the folder's listing, so none can lead out of it."""
    if folder is None:
        raise FieldError("this server has none, as it was started without --lora_dir")
    name = name.removesuffix(SUFFIX)
    if name not in names(folder):
        raise FieldError(f"there is none named {name!r:.80}; the list of models has their names")
    return folder / f"{name}{SUFFIX}"


def contents_of(loras: Iterable[Lora]) -> Contents:
    return {path: _fingerprint(path) for path, _ in loras}


def check_same(expected: Contents) -> None:
    """On a replica's node, where another file of the same name would silently give another image."""
    for path, fingerprint in expected.items():
        if _fingerprint(path) != fingerprint:
            log.warning("This node's %s is missing or differs. Give every node the same --lora_dir.", path.name)
            raise ApiError(f"The LoRA {path.stem} is not the same on every node.", "loras", 503, "unavailable")


def _fingerprint(path: Path) -> str | None:
    try:
        status = path.stat()
        return _fingerprint_of_version(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except (OneDiffError, OSError):
        return None


@functools.lru_cache(maxsize=4096)
def _fingerprint_of_version(path: Path, version: tuple[int, ...]) -> str:
    """A file is read again only once it has changed."""
    return fingerprints.of_request_file(path)
