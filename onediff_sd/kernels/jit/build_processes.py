"""Builds kernels in other processes, since Triton's front end is Python and takes one at a time in this one.

They only fill Triton's cache. Whatever they fail to build is then built here, which raises the true error.
"""

import contextlib
import importlib
import json
import multiprocessing.connection
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING
from unittest import mock

from onediff_sd.errors import log

if TYPE_CHECKING:
    from onediff_sd.kernels.jit.variant import Variant

PROCESSES = min(16, os.cpu_count() or 1)
# With fewer cores, threads keep them all busy. A frozen program's executable is the program, not Python.
AVAILABLE = PROCESSES >= 4 and hasattr(os, "fork") and not hasattr(sys, "frozen")
# Not `multiprocessing`'s own way to start, which would run the user's script again.
SCRIPT = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as module; module.main()"

Job = tuple[str, "Variant"]  # with the name of its kernel's module


@contextlib.contextmanager
def building(jobs: Sequence[Job]) -> Iterator[None]:
    """Leaving waits for them."""
    with ThreadPoolExecutor(1) as thread:
        if jobs:
            thread.submit(_run, jobs)
        yield


def _run(jobs: Sequence[Job]) -> None:
    command = [sys.executable, "-c", SCRIPT, *map(str, sys.path)]
    done = subprocess.run(command, input=json.dumps(jobs), capture_output=True, text=True, check=False)
    if done.stderr:
        log.debug("A process that builds kernels wrote: %s", done.stderr)


def main() -> None:
    """Imports the kernels once, and forks for each job on standard input. That is safe with no threads and no CUDA."""
    for name in ("torch", "torch.nn", "torch.nn.functional"):  # it takes seconds to import, and only launches need it
        sys.modules[name] = mock.MagicMock()
    from onediff_sd.kernels.jit.build import build
    from onediff_sd.kernels.jit.variant import Variant

    def build_one(kernel: object, variant: Variant) -> None:
        build(kernel, variant).result()

    for module, fields in json.load(sys.stdin):
        variant = Variant.from_json(fields)
        kernel = getattr(importlib.import_module(module), variant.kernel)
        while len(running := multiprocessing.active_children()) >= PROCESSES:
            multiprocessing.connection.wait([process.sentinel for process in running])
        multiprocessing.get_context("fork").Process(target=build_one, args=(kernel, variant)).start()
