"""Reads a .safetensors file onto a device in a few large copies, where its own library makes thousands."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

RUN_BYTES = 32 << 20  # of neighbouring tensors that are copied together
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class Entry(NamedTuple):
    start: int
    end: int
    name: str
    dtype: torch.dtype
    shape: list[int]


Bytes = list[tuple[Entry, Tensor]]

_read_ahead: dict[tuple[Path, torch.device], Future[Bytes]] = {}


def read_tensors(
    path: Path, device: torch.device, stays_on_host: Callable[[str], bool] = lambda name: False
) -> dict[str, Tensor]:
    """Each has memory of its own. Raises `OSError`, `SafetensorError` or, for an unknown dtype, `KeyError`."""
    begun = _read_ahead.pop((path.resolve(), device), None)
    stored = begun.result() if begun else [pair for run in _read_runs(path, device, stays_on_host) for pair in run]
    return {entry.name: data.view(entry.dtype).resize_(entry.shape) for entry, data in stored}


@contextlib.contextmanager
def reading_ahead(paths: Iterable[Path], device: torch.device) -> Iterator[None]:
    """Another thread reads these files for `read_tensors`. Leaving drops what was not taken."""
    left = threading.Event()

    def read(path: Path) -> Bytes:
        stored: Bytes = []
        for run in _read_runs(path, device, lambda name: False):
            if left.is_set():
                return []
            stored += run
        return stored

    keys = [(path.resolve(), device) for path in paths]
    with ThreadPoolExecutor(1, "onediff_sd-read") as reader:
        for key in keys:
            _read_ahead[key] = reader.submit(read, key[0])
        try:
            yield
        finally:
            left.set()
            for key in keys:
                _read_ahead.pop(key, None)


def is_read_ahead(path: Path, device: torch.device) -> bool:
    return (path.resolve(), device) in _read_ahead


def holds_only(path: Path, dtype: torch.dtype) -> bool:
    """False for a file that cannot be read: whoever loads it says why."""
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            return all(DTYPES.get(file.get_slice(name).get_dtype()) == dtype for name in names)
    except (OSError, SafetensorError):
        return False


def _read_runs(path: Path, device: torch.device, stays_on_host: Callable[[str], bool]) -> Iterator[Bytes]:
    """It makes few calls, since each may wait 5 ms for the GIL while another thread imports."""
    with safe_open(path, "pt"):  # which checks that the tensors fill the file, without gaps
        pass
    with path.open("rb") as file:
        runs = _runs(_read_header(file))
        room = max((run[-1].end - run[0].start for run in runs), default=0)
        staging = torch.empty(room, dtype=torch.uint8, device="cpu")
        for run in runs:
            first = run[0].start
            data = staging[: run[-1].end - first]
            if file.readinto(data.numpy().data) != len(data):
                raise OSError(f"{path} was cut short while it was read")
            parts = torch.ops.aten.split_with_sizes_copy(data.to(device), [entry.end - entry.start for entry in run])
            for index, entry in enumerate(run):
                if stays_on_host(entry.name):
                    parts[index] = data[entry.start - first : entry.end - first].clone()
            yield list(zip(run, parts))


def _read_header(file: BinaryIO) -> list[Entry]:
    """In the order of their bytes, at whose start it leaves the file."""
    length = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    entries = []
    for name, fields in header.items():
        start, end = fields["data_offsets"]
        entries.append(Entry(start, end, name, DTYPES[fields["dtype"]], fields["shape"]))
    return sorted(entries)


def _runs(entries: list[Entry]) -> list[list[Entry]]:
    runs: list[list[Entry]] = []
    for entry in entries:
        if not runs or entry.end - runs[-1][0].start > RUN_BYTES:
            runs.append([])
        runs[-1].append(entry)
    return runs
