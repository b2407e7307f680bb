"""Says which of many dicts were written to, by their versions."""

import itertools
import threading
from collections.abc import Iterable
from operator import ne

from torch._C._dynamo.guards import dict_version

_readings = itertools.count()
_reading = threading.Lock()


def _clock() -> int:
    """All versions come from one counter, and this is what it has counted besides these readings.

    From Python 3.12 on, that is the writes to dicts whose version was ever read. Before, it is those to any dict.
    """
    with _reading:
        return dict_version({}) - next(_readings)


def _clock_counts_writes() -> bool:
    """PyTorch does not promise it."""
    watched = {"written": False}
    dict_version(watched)
    before = _clock()
    watched["written"] = True
    return _clock() > before


CLOCK_COUNTS_WRITES = _clock_counts_writes()


class DictWatch:
    def __init__(self, dicts: Iterable[dict]) -> None:
        self.dicts = list(dicts)
        self._accepted = self._versions = list(map(dict_version, self.dicts))
        self._written: list[int] = []
        self._time: int | None = None

    def written(self) -> list[int]:
        """The indices of the dicts with writes that are not accepted. While the clock stands, none is looked at."""
        now = _clock()
        if now != self._time or not CLOCK_COUNTS_WRITES:
            self._versions = list(map(dict_version, self.dicts))
            differ = () if self._versions == self._accepted else map(ne, self._versions, self._accepted)
            self._written = list(itertools.compress(itertools.count(), differ))
            self._time = now
        return self._written

    def accept(self) -> None:
        """The writes that `written` last told of."""
        self._accepted = self._versions
        self._written = []
