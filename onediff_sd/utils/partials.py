"""Hidden `.partial` files and folders, in which things are written before they get their names.

A writer holds a lock beside its partial, which the system releases when the writer dies. So a later
run can tell what a killed process left from what a live one is still writing.
"""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

NAME = re.compile(r"(\.[0-9a-f]{32}\.partial)(\.lock)?")

# In a partial folder: what is being written, and the folder that holds what it replaces.
NEW = "new"
OLD = "old"


@contextlib.contextmanager
def partial_path(folder: Path) -> Iterator[Path]:
    """An unused path in `folder`. What is still there when the block ends is removed."""
    partial = folder / f".{uuid.uuid4().hex}.partial"
    try:
        with FileLock(_lock_path(partial)):
            try:
                yield partial
            finally:
                _discard(partial)
    finally:
        _lock_path(partial).unlink(missing_ok=True)


@contextlib.contextmanager
def staged_folder(parent: Path) -> Iterator[Path]:
    """An empty folder on `parent`'s file system, to fill and then to give to `publish`."""
    remove_leftovers(parent)
    with partial_path(parent) as partial:
        staged = partial / NEW
        staged.mkdir(parents=True)
        yield staged


def publish(staged: Path, folder: Path, replace: bool = False) -> None:
    """Rename `staged` to `folder`. To `replace` one that holds files, it must be staged beside it."""
    # safetensors makes its files private. A new folder's mode shows the umask, which cannot be
    # read without changing it for all threads.
    file_mode = staged.stat().st_mode & 0o666
    for path in filter(Path.is_file, staged.rglob("*")):
        with path.open("r+b") as file:
            os.fsync(file.fileno())
        with contextlib.suppress(PermissionError):  # some file systems have no modes
            path.chmod(file_mode)

    if replace and folder.exists():
        old = staged.with_name(OLD)
        old.mkdir()
        folder.rename(old / folder.name)
    elif folder.exists():
        folder.rmdir()  # Windows renames nothing over a folder, even an empty one
    folder.parent.mkdir(parents=True, exist_ok=True)
    staged.rename(folder)


def remove_leftovers(folder: Path) -> None:
    """Remove the partials of dead writers, and put back a folder that one was about to replace."""
    with contextlib.suppress(OSError):
        matches = [NAME.fullmatch(name) for name in os.listdir(folder)]  # noqa: PTH208
        for name in {match[1] for match in matches if match}:
            # A live writer's raises `filelock.Timeout`, and another user's `PermissionError`.
            with contextlib.suppress(OSError):
                _remove_if_dead(folder / name)


def _remove_if_dead(partial: Path) -> None:
    lock = _lock_path(partial)
    with FileLock(lock, timeout=0):
        _discard(partial)
        # Under the lock, so that a writer who is just taking it finds the file gone and starts anew.
        lock.unlink(missing_ok=True)


def _discard(partial: Path) -> None:
    if partial.is_symlink() or not partial.is_dir():
        partial.unlink(missing_ok=True)
        return
    if (partial / NEW).exists():
        # Stopped between the two renames, so this is the only copy. If its place has been taken,
        # the rename fails and it stays here.
        for old in (partial / OLD).glob("*"):
            old.rename(partial.with_name(old.name))
    shutil.rmtree(partial)


def _lock_path(partial: Path) -> Path:
    return partial.with_name(f"{partial.name}.lock")
