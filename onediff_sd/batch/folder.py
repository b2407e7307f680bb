"""A batch's output folder, which stays whole and of one kind wherever the process is killed.

`.batch.json` says what each image is generated from, and is written before any of them. An image appears under its name
only when it is whole, so its being there is what makes a row finished. The manifest is made from those two.
"""

import contextlib
import fcntl
import json
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onediff_sd.batch import fingerprints
from onediff_sd.batch.rows import Outcome, Row
from onediff_sd.errors import OneDiffError
from onediff_sd.utils.files import check_writable, write_atomically

PLAN, MANIFEST, LOCK = ".batch.json", "manifest.jsonl", ".batch.lock"
IMAGE = re.compile(r"([0-9]{6}|[1-9][0-9]{6,})\.png")
PARTIAL = f".{'[0-9a-f]' * 32}.partial"  # as `write_atomically` names them
DECIDING = ("prompt", "negative_prompt", "seed", "steps", "height", "width", "lora")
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
        lock = (path / LOCK).open("a")
    with lock:
        with _reporting(path):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OneDiffError(f"Another batch is generating into {path}. Wait for it to end.") from None
        yield Folder(path)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.finished = {int(entry.stem) for entry in path.iterdir() if IMAGE.fullmatch(entry.name)}
        self.errors: dict[int, str] = {}
        self._rows: list[Row] = []
        self._appending = threading.Lock()

    def begin(self, settings: dict[str, Any], rows: list[Row]) -> None:
        """Refuse unless each image here is one that these settings and rows would generate."""
        loras = {path: fingerprints.of_lora(path) for path in {path for row in rows for path, _ in row.lora}}
        planned = [[*(getattr(r, name) for name in DECIDING[:-1]), [[loras[p], w] for p, w in r.lora]] for r in rows]
        if self.finished:
            self._check(settings, planned, rows)
        self._rows = rows
        with _reporting(self.path):
            for partial in self.path.glob(PARTIAL):
                partial.unlink()
            write_atomically(self.path / PLAN, json.dumps({"settings": settings, "rows": planned}).encode())
        self.write_manifest()

    def add(self, outcome: Outcome) -> None:
        """Any thread may call this."""
        number = outcome.number
        with _reporting(self.path):
            if outcome.error:
                self.errors[number] = outcome.error
            else:
                write_atomically(self.path / _name(number), outcome.png)
                self.finished.add(number)
            with self._appending, (self.path / MANIFEST).open("ab") as manifest:
                manifest.write(self._line(number))

    def write_manifest(self) -> None:
        """In the order of the rows. `add` appends in the order of generating."""
        lines = map(self._line, sorted(self.finished | self.errors.keys()))
        with _reporting(self.path):
            write_atomically(self.path / MANIFEST, b"".join(lines))

    def _line(self, number: int) -> bytes:
        row, error = self._rows[number - 1], self.errors.get(number)
        line = {"row": number, "line": row.line, "file": None if error else _name(number), "error": error}
        return json.dumps(line | {name: getattr(row, name) for name in DECIDING}, default=str).encode() + b"\n"

    def _check(self, settings: dict[str, Any], planned: list[list[Any]], rows: list[Row]) -> None:
        try:
            plan = json.loads((self.path / PLAN).read_bytes())
            earlier, generated = dict(plan["settings"]), {n: list(plan["rows"][n - 1]) for n in sorted(self.finished)}
        except (LookupError, OSError, TypeError, ValueError) as error:
            raise OneDiffError(
                f"{self.path / PLAN} is damaged, or does not list all the images beside it. Choose another --output."
            ) from error
        if change := _change(earlier, settings):
            raise OneDiffError(f"The images in {self.path} were generated with {change}. {ELSEWHERE}")
        for number, values in generated.items():
            if not 0 < number <= len(rows):
                raise OneDiffError(f"There is no longer a prompt for {self.path / _name(number)}. {ELSEWHERE}")
            if values != (now := planned[number - 1]):
                change = _change(dict(zip(DECIDING, values)), dict(zip(DECIDING, now)))
                image, line = self.path / _name(number), rows[number - 1].line
                raise OneDiffError(f"{image}, for line {line}, was generated with {change}. {ELSEWHERE}")


def _name(number: int) -> str:
    return f"{number:06}.png"


def _change(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    for name, value in new.items():
        if old.get(name) != value:
            by_contents = name in ("model", "config", "calibration", "lora")
            return f"another {name}" if by_contents else f"{name} {old.get(name)!r:.80}, not {value!r:.80}"
    return None


@contextlib.contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OneDiffError(f"Cannot write to {path}: {error.strerror}.") from error
