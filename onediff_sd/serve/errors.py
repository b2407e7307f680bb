"""What clients and logs are told of a fault. Neither gets a traceback, a local path or a prompt."""

import logging
import re
import traceback
import warnings
from pathlib import Path

from onediff_sd.errors import OneDiffError, log

# Of an absolute path. A folder's name may hold spaces, but the words between two paths end in one.
FOLDERS = re.compile(r"(?<![\w:/\\.])(?:/|[A-Za-z]:\\)(?:[^\s/\\](?:[^\n/\\]*[^\s/\\])?[/\\])+")


class ApiError(OneDiffError):
    """An error reply. `param` is the field at fault, and `code` is for programs."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str = "invalid_value") -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code

    def to_json(self) -> dict[str, object]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_api_error(error: Exception) -> ApiError:
    """Only our own messages are passed on: a library's may quote the prompt."""
    origin = summary(error)
    # Its frames hold the request's uploads, and the future that holds it: a cycle that Python frees only much later.
    error.__traceback__ = error.__context__ = error.__cause__ = None
    if isinstance(error, ApiError):
        return error
    if isinstance(error, OneDiffError):
        return ApiError(without_folders(str(error)))
    log.error("A request failed with %s.", origin)
    return ApiError("The server failed on this request.", status=500, code="internal_error")


def summary(error: BaseException) -> str:
    """An exception's type, and where it was raised."""
    frames = traceback.extract_tb(error.__traceback__, limit=-1)
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return type(error).__name__ + place


def without_folders(message: str) -> str:
    return FOLDERS.sub("", message)


def keep_logs_private() -> None:
    """For the rest of this process."""
    for name in (log.name, "uvicorn.error", "asyncio"):
        logging.getLogger(name).addFilter(_make_private)
    logging.getLogger("diffusers.pipelines").setLevel(logging.ERROR)  # Flux's and SD3's quote what CLIP cannot read
    warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)  # Python's own names the source file


def _make_private(record: logging.LogRecord) -> bool:
    record.msg = without_folders(record.getMessage())
    record.args = None
    if record.exc_info and record.exc_info[1]:
        record.msg = f"{record.msg.strip()}: {summary(record.exc_info[1])}"
    record.exc_info = None
    return True
