"""What a command shows on standard error: our progress and notices, without the libraries' false alarms."""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator

from tqdm import tqdm

from onediff_sd.errors import log
from onediff_sd.utils.log_filters import hide_noise


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    hide_noise()
    level = log.level
    handler = _AboveProgressBars()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with contextlib.nullcontext() if sys.stderr.isatty() else _without_progress_bars():
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Every library's bar is a tqdm. TQDM_DISABLE would not do: they pass `disable=False` themselves."""
    original = tqdm.__init__

    @functools.wraps(original)
    def disabled(self: tqdm, *args: object, **kwargs: object) -> None:
        original(self, *args, **kwargs | {"disable": True})

    tqdm.__init__ = disabled
    try:
        yield
    finally:
        tqdm.__init__ = original
