"""Compiles a graph ahead of time with PyTorch's Inductor, into packages that take the weights as arguments."""

import os
import shutil
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from onediff_sd.backends.inductor.package import Package, machine
from onediff_sd.backends.interface import Backend, Executable
from onediff_sd.errors import OneDiffError, log

OLDEST_TORCH = "2.11"  # the rest of the project needs less


class Inductor(Backend):
    name = "inductor"
    symbolic = True
    takes_wrapped_weights = True
    built: dict[Package, None]  # an ordered set, with the newest last

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        if torch.__version__ < OLDEST_TORCH:
            raise OneDiffError(
                f"The inductor backend needs PyTorch {OLDEST_TORCH} or newer, and this is {torch.__version__}. "
                "Use the default backend, or upgrade PyTorch."
            )

    def executable(self, graph: fx.Graph, device: torch.device) -> Executable:
        from onediff_sd.backends.inductor.running import AheadOfTime

        return AheadOfTime(graph, device, self)

    def check_compiles_for(self, device: torch.device) -> None:
        from torch._inductor import config  # a process that only loads is spared Inductor
        from torch.utils import cpp_extension

        needs = "it loads graph files, but to compile it needs"
        if not any(shutil.which(compiler) for compiler in config.cpp.cxx if compiler):
            raise OneDiffError(f"{needs} g++, or another C++ compiler named in CXX.")
        if device.type == "cuda" and not cpp_extension.CUDA_HOME:
            raise OneDiffError(f"{needs} a CUDA toolkit, named in CUDA_HOME.")

    def to_json(self) -> list[list[str]]:
        return [package.to_json() for package in self.built]

    def from_json(
        self, saved: list[list[str]], path: str | os.PathLike[str], device: torch.device
    ) -> dict[Package, None]:
        packages = [Package.from_json(fields) for fields in saved]
        machines = {machine(device)}
        if torch.cuda.is_available():
            machines.add(machine(torch.device("cuda")))  # the module may be offloaded just now

        foreign = [package for package in packages if package.machine not in machines]
        if foreign:
            log.warning("%s has a package for %s, so it will be rebuilt.", path, foreign[0].machine)
        elif packages and not any(package.has(self.settings) for package in packages):
            built_with = packages[-1].settings or "no options"
            log.warning("%s was built with %s, not with %s, so it will be rebuilt.", path, built_with, self.settings)
        return dict.fromkeys(package for package in packages if package.machine in machines)

    @property
    def settings(self) -> str:
        """The user's options for Inductor, as text that does not depend on their order."""
        given = self.options.inductor
        if not isinstance(given, Mapping):
            raise OneDiffError(f"The option `inductor` is a dict, such as {{'max_autotune': True}}, not {given!r}.")
        return ", ".join(f"{name}={given[name]!r}" for name in sorted(given))
