"""Pauses Python's garbage collector, for any number of threads."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_lock = threading.Lock()
_pauses: list[bool] = []  # for each open one, whether the collector was on before it


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    with _lock:
        _pauses.append(gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _lock:
            was_enabled = _pauses.pop()
            if was_enabled and not _pauses:
                gc.enable()
