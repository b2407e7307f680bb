"""Writing a file so that no reader ever sees part of it."""

import os
import uuid
from pathlib import Path


def write_atomically(path: Path, contents: bytes) -> None:
    """Makes the folder if need be. What was at `path` stays there until the new file is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
