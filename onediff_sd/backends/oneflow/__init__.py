"""Runs a captured graph on OneFlow 0.9.0. Only this file can be imported where that package is missing."""

import importlib
import sys
from collections import OrderedDict
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from onediff_sd.backends.interface import Backend, Executable
from onediff_sd.errors import OneDiffError

if TYPE_CHECKING:
    from onediff_sd.backends.oneflow.running import Built

PYTHON = (3, 10)  # the last that OneFlow has a wheel for
GENERATIONS = (6, 7, 8)  # of GPUs: it has code for sm_60 to sm_86, and the last of those runs on sm_89
INSTALL = 'pip install ".[oneflow]"'


class OneFlow(Backend):
    name = "oneflow"

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        if sys.version_info[:2] != PYTHON:
            raise OneDiffError(
                f"The oneflow backend needs Python 3.{PYTHON[1]}, and this is 3.{sys.version_info.minor}. "
                f"Use the default backend, or with that Python, in a clone: {INSTALL}"
            )
        try:
            importlib.import_module("oneflow")
        except ImportError as error:
            raise OneDiffError(f"The oneflow backend cannot import OneFlow ({error}). In a clone: {INSTALL}") from error
        self.graphs: OrderedDict[Hashable, Built] = OrderedDict()  # the least recently used first

    def executable(self, graph: fx.Graph, device: torch.device) -> Executable:
        from onediff_sd.backends.oneflow.running import OnOneFlow

        check_device(device)
        return OnOneFlow(graph, device, self)

    def check_compiles_for(self, device: torch.device) -> None:
        check_device(device)


def check_device(device: torch.device) -> None:
    """OneFlow would end the process at its first kernel."""
    if device.type not in ("cpu", "cuda"):
        raise OneDiffError(f"OneFlow cannot run on {device}. Use the CPU or the default backend.")
    if device.type == "cpu":
        return
    major, minor = torch.cuda.get_device_capability(device)
    if major not in GENERATIONS:
        raise OneDiffError(
            f"OneFlow has no code for the {torch.cuda.get_device_name(device)} (sm_{major}{minor}); "
            "it runs on sm_60 to sm_89. Use the CPU or the default backend."
        )
