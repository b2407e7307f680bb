"""Tells a callback of the Python functions that this thread calls, at little cost to them."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

MONITORING: Any = getattr(sys, "monitoring", None)  # from Python 3.12 on
TOOL_IDS = (3, 4)  # those that Python reserves for nobody


@contextlib.contextmanager
def python_calls(callback: Callable[[FrameType], bool]) -> Iterator[None]:
    """The callback gets the frame of each function's first call inside, and returns whether it wants the next too."""
    tool = _claim_tool()
    with _by_tracing(callback) if tool is None else _by_monitoring(callback, tool):
        yield


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For much work that is of no interest. Only tracing costs anything after a function's first call."""
    if MONITORING:
        yield
        return
    tracing = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(tracing)


def _claim_tool() -> int | None:
    for tool in TOOL_IDS if MONITORING else ():
        with contextlib.suppress(ValueError):  # it is in use
            MONITORING.use_tool_id(tool, "onediff_sd")
            return tool
    return None


@contextlib.contextmanager
def _by_monitoring(callback: Callable[[FrameType], bool], tool: int) -> Iterator[None]:
    thread = threading.get_ident()

    def on_start(code: CodeType, offset: int) -> object:
        if threading.get_ident() != thread:
            return None
        return None if callback(sys._getframe(1)) else MONITORING.DISABLE

    try:
        MONITORING.register_callback(tool, MONITORING.events.PY_START, on_start)
        MONITORING.set_events(tool, MONITORING.events.PY_START)
        MONITORING.restart_events()  # those that an earlier capture disabled
        yield
    finally:
        MONITORING.set_events(tool, 0)
        MONITORING.register_callback(tool, MONITORING.events.PY_START, None)
        MONITORING.free_tool_id(tool)


@contextlib.contextmanager
def _by_tracing(callback: Callable[[FrameType], bool]) -> Iterator[None]:
    seen: dict[int, CodeType] = {}  # by id, since hashing code is slow

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        if id(frame.f_code) not in seen and not callback(frame):
            seen[id(frame.f_code)] = frame.f_code

    debugger = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(debugger)
