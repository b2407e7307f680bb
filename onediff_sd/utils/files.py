"""Writing a file so that no reader ever sees part of it, and telling whether source code has changed."""

import functools
import hashlib
import os
import tempfile
from pathlib import Path

from onediff_sd.errors import OneDiffError
from onediff_sd.utils.partials import partial_path, remove_leftovers

# Listing a folder for each of a batch's many images would take longer than writing them.
_remove_leftovers_once = functools.lru_cache(maxsize=256)(remove_leftovers)


def write_atomically(path: Path, contents: bytes) -> None:
    """Makes the folder if need be. What was at `path` stays there until the new file is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_leftovers_once(path.parent.absolute())
    with partial_path(path.parent) as partial:
        with partial.open("xb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def check_writable(path: Path) -> None:
    """Raise now, and leave nothing behind, if `path` is not one for `write_atomically`."""
    try:
        if path.exists() and not path.is_file():
            raise OneDiffError(f"Cannot write {path}: it is not a file.")
        if path.exists() and not os.access(path, os.W_OK):
            raise OneDiffError(f"Cannot write {path}: it is read-only.")
        nearest = next(folder for folder in path.absolute().parents if os.path.lexists(folder))
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise OneDiffError(f"Cannot write {path}: {error.strerror}.") from error


def source_digest(folder: Path) -> str:
    """Of the names and contents of all Python files in a folder and below it."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*.py")):
        digest.update(path.relative_to(folder).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]
