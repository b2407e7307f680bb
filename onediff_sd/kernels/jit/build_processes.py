"""Builds kernels in other processes, since Triton's front end is Python and takes one at a time in this one.

They only fill Triton's cache. Whatever they fail to build is then built here, which raises the true error.
"""

import contextlib
import importlib
import json
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING
from unittest import mock

from onediff_sd.errors import log

if TYPE_CHECKING:
    from onediff_sd.kernels.jit.variant import Variant

PROCESSES = min(16, len(os.sched_getaffinity(0))) if sys.platform == "linux" else 1
# With fewer cores, threads keep them all busy. A frozen program's executable is the program, not Python.
AVAILABLE = PROCESSES >= 4 and not hasattr(sys, "frozen")
# Not `multiprocessing`'s own way to start, which would run the user's script again.
SCRIPT = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as module; module.main()"

Job = tuple[str, "Variant"]  # with the name of its kernel's module


@contextlib.contextmanager
def building(jobs: Sequence[Job]) -> Iterator[None]:
    """Leaving waits for them. After an exception, no further job starts."""
    process = _started(jobs) if jobs else None
    if process is None:
        yield
        return
    with process:
        try:
            yield
            _, errors = process.communicate()
        finally:
            process.kill()
    if errors or process.returncode:
        log.debug("The process that builds kernels ended with status %s: %s", process.returncode, errors)


def _started(jobs: Sequence[Job]) -> subprocess.Popen[str] | None:
    command = [sys.executable, "-c", SCRIPT, *map(str, sys.path)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # or importing NumPy would start threads
    try:
        with tempfile.TemporaryFile("w+") as file:  # a pipe would keep us waiting until the process reads it
            json.dump(jobs, file)
            file.seek(0)
            return subprocess.Popen(command, stdin=file, stderr=subprocess.PIPE, env=environment, errors="replace")
    except OSError as error:
        log.debug("No process could start to build kernels: %s", error)
        return None


def main() -> None:
    """Imports the kernels once, and forks for each job on standard input. That is safe with no threads and no CUDA."""
    parent = os.getppid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a daemon may ignore it, and then no child is seen to end
    sys.modules["torch"] = mock.MagicMock()  # it takes seconds to import, and only launches need it
    from onediff_sd.kernels.jit.build import build
    from onediff_sd.kernels.jit.variant import Variant

    def build_one(kernel: object, variant: Variant) -> None:
        build(kernel, variant).result()

    for module, fields in json.load(sys.stdin):
        variant = Variant.from_json(fields)
        kernel = getattr(importlib.import_module(module), variant.kernel)
        while len(running := multiprocessing.active_children()) >= PROCESSES:
            multiprocessing.connection.wait([process.sentinel for process in running])
        if os.getppid() != parent:
            return
        multiprocessing.get_context("fork").Process(target=build_one, args=(kernel, variant)).start()
