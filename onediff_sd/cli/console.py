"""What a command shows on standard error: our progress and notices, without the libraries' false alarms."""

import contextlib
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
    level, handler = log.level, _AboveProgressBars()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
