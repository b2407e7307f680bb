"""The errors we raise on purpose, and the notices we give."""

import functools
import logging

log = logging.getLogger("onediff_sd")


class OneDiffError(Exception):
    """A problem the user can fix. The message names the cause and the cure."""


class CalibrationError(OneDiffError):
    """A calibration file is missing, damaged or made for another model."""


class CaptureError(OneDiffError):
    """A module does something that a graph cannot hold."""


class GraphFileError(OneDiffError):
    """A graph file is missing, damaged or made for another model."""


@functools.cache
def notice_once(message: str) -> None:
    log.warning(message)
