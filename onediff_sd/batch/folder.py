"""A batch's output folder, which stays whole and of one kind wherever the process is killed.

`.batch.json` says what each image is generated from, and is written before any of them. An image appears under its name
only when it is whole, so its being there is what makes a row finished. The manifest is made from those two.
"""

import contextlib
import json
import re
import threading
from collections.abc import Iterator
from pathlib import Path

import filelock

from onediff_sd.batch import plan
from onediff_sd.batch.rows import Outcome, Row
from onediff_sd.errors import OneDiffError
from onediff_sd.generation.image_files import file_names
from onediff_sd.generation.request import Request
from onediff_sd.utils.files import check_writable, write_atomically

PLAN = ".batch.json"
MANIFEST = "manifest.jsonl"
LOCK = ".batch.lock"
IMAGE = re.compile(r"([0-9]{6}|[1-9][0-9]{6,})\.png")
# A line of the manifest has these, and then whichever other fields are set.
ALWAYS_LISTED = ("prompt", "negative_prompt", "seed", "steps", "height", "width", "lora")
ELSEWHERE = "Undo the change, or choose another --output."


@contextlib.contextmanager
def claimed(path: Path) -> Iterator["Folder"]:
    """No other batch can use the folder until the block ends or this process does."""
    check_writable(path / MANIFEST)
    with _reporting(path):
        path.mkdir(parents=True, exist_ok=True)
        names = [entry.name for entry in path.iterdir()]
        if PLAN not in names and (taken := [name for name in names if name == MANIFEST or IMAGE.fullmatch(name)]):
            raise OneDiffError(f"{path} holds a {min(taken)} that no batch wrote there. Choose another --output.")
        lock = filelock.FileLock(path / LOCK)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise OneDiffError(f"Another batch is generating into {path}. Wait for it to end.") from None
    try:
        yield Folder(path)
    finally:
        lock.release()


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.finished = {int(entry.stem) for entry in path.iterdir() if IMAGE.fullmatch(entry.name)}
        self.errors: dict[int, str] = {}
        self._rows: list[Row] = []
        self._appending = threading.Lock()

    def begin(self, settings: plan.Values, rows: list[Row]) -> plan.Plan | None:
        """Refuse unless each image here is one that these settings and rows would generate. Returns their plan."""
        new = plan.make(settings, rows)
        old = plan.read(self.path / PLAN, max(self.finished)) if self.finished else None
        if old:
            self._check(old, new, rows)
        self._rows = rows
        with _reporting(self.path):
            write_atomically(self.path / PLAN, new.encoded())
        self.write_manifest()
        return old

    def add(self, outcome: Outcome) -> None:
        """Any thread may call this."""
        number = outcome.number
        with _reporting(self.path):
            if outcome.error:
                self.errors[number] = _without_folders(outcome.error, self._rows[number - 1].request)
            else:
                write_atomically(self.path / _name(number), outcome.png)
                self.finished.add(number)
            with self._appending, (self.path / MANIFEST).open("ab") as manifest:
                manifest.write(self._line(number))

    def write_manifest(self) -> None:
        """In the order of the rows. `add` appends in the order in which images finish."""
        lines = map(self._line, sorted(self.finished | self.errors.keys()))
        with _reporting(self.path):
            write_atomically(self.path / MANIFEST, b"".join(lines))

    def _line(self, number: int) -> bytes:
        row = self._rows[number - 1]
        error = self.errors.get(number)
        line: plan.Values = {"row": number, "line": row.line, "file": None if error else _name(number), "error": error}
        line |= dict.fromkeys(ALWAYS_LISTED) | row.request.described(file_names)
        line["lora"] = (line["lora"] or [])[row.shared_loras :]
        return json.dumps(line).encode() + b"\n"

    def _check(self, old: plan.Plan, new: plan.Plan, rows: list[Row]) -> None:
        if change := plan.changed_setting(old, new):
            raise OneDiffError(f"The images in {self.path} were generated with {change}. {ELSEWHERE}")
        for number in sorted(self.finished):
            if not 0 < number <= len(rows):
                raise OneDiffError(f"There is no longer a prompt for {self.path / _name(number)}. {ELSEWHERE}")
            if change := plan.changed_field(old, new, number):
                image = self.path / _name(number)
                raise OneDiffError(
                    f"{image}, for line {rows[number - 1].line}, was generated with {change}. {ELSEWHERE}"
                )


def _without_folders(error: str, request: Request) -> str:
    """The manifest is shared with the images, so an error in it also names a file alone."""
    for path in request.files:
        error = error.replace(str(path), path.name)
    return error


def _name(number: int) -> str:
    return f"{number:06}.png"


@contextlib.contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OneDiffError(f"Cannot write to {path}: {error.strerror}.") from error
