"""Compiles a graph ahead of time with PyTorch's Inductor, into a package that takes the weights as arguments."""

import hashlib
import platform
import shutil
import time
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from onediff_sd.backends.inductor.package import Package
from onediff_sd.backends.interface import Backend, Executable
from onediff_sd.errors import OneDiffError, log


class Inductor(Backend):
    name, symbolic, takes_wrapped_weights = "inductor", True, True
    built: dict[Package, None]

    def executable(self, graph: fx.Graph, device: torch.device) -> Executable:
        return AheadOfTime(graph, device, self)

    def check_compiles_for(self, device: torch.device) -> None:
        from torch._inductor import config  # a process that only loads is spared Inductor
        from torch.utils import cpp_extension

        needs = "it loads graph files, but to compile it needs"
        if not any(map(shutil.which, filter(None, config.cpp.cxx))):
            raise OneDiffError(f"{needs} g++, or another C++ compiler named in CXX.")
        if device.type == "cuda" and not cpp_extension.CUDA_HOME:
            raise OneDiffError(f"{needs} a CUDA toolkit, named in CUDA_HOME.")

    def to_json(self) -> Any:
        return [package.to_json() for package in self.built]

    def from_json(self, saved: Any, path: Any, device: torch.device) -> dict[Package, None]:
        packages, machines = [*map(Package.from_json, saved)], {machine(device)}
        machines |= {machine(torch.device("cuda"))} if torch.cuda.is_available() else set()  # if it is offloaded
        if other := next((package.machine for package in packages if package.machine not in machines), None):
            log.warning("%s has a package for %s, so it will be rebuilt.", path, other)
        return dict.fromkeys(package for package in packages if package.machine in machines)


class AheadOfTime(Executable):
    """A package is built for the first shapes, and serves all others that pass its guards."""

    def __init__(self, graph: fx.Graph, device: torch.device, backend: Inductor) -> None:
        super().__init__(graph, device)
        self._graph, self._backend, self._code = graph, backend, graph.python_code("self").src
        self._chosen: dict[Any, Package] = {}
        self._outputs: Any = graph.output_node().args[0]

    def __call__(self, fixed: list[Any], inputs: list[Tensor]) -> list[Any]:
        tensors = [part for argument in (*fixed, *inputs) for part in self._tensors(argument)]
        results = iter(self._package(fixed, inputs).loaded(self.device).run(tensors))
        given = dict(zip(self._graph.find_nodes(op="placeholder"), fixed))

        def output(node: Any) -> Any:
            """A package gives only the tensors."""
            return node.target(*fx.map_arg(node.args, given.__getitem__)) if "is_size" in node.meta else next(results)

        return list(fx.map_arg(self._outputs, output))

    def prepare(self, fixed: list[Any], inputs: list[Tensor], shapes: Any) -> None:
        known = len(self._chosen)
        self._package(fixed, inputs)
        if len(self._chosen) > known and self.device.type == "cuda":  # it loads its kernels on their first launch
            with self.keeping_generators():
                self(fixed, inputs)

    def _tensors(self, argument: Any) -> list[Tensor]:
        if isinstance(argument, int):
            return [torch.empty(argument, dtype=torch.uint8, device=self.device)]  # a package reads its length
        if is_traceable_wrapper_subclass(argument):
            return [getattr(argument, name) for name in argument.__tensor_flatten__()[0]]
        return [argument]

    def _package(self, fixed: list[Any], inputs: list[Tensor]) -> Package:
        settings = self._backend.options.inductor
        weights = str([self._describe(weight) for weight in fixed if isinstance(weight, Tensor)])
        sizes = [size for size in fixed if isinstance(size, int)] + [size for x in inputs for size in x.shape]
        key = (weights, str(settings), *sizes)
        if key not in self._chosen:
            types = [(x.dtype, x.device.type, x.ndim) for x in inputs]
            graph = hashlib.sha256(f"{self._code}{weights}{types}{settings}".encode()).hexdigest()
            fitting = (p for p in self._backend.built if p.fits(machine(self.device), graph, sizes))
            self._chosen[key] = next(fitting, None) or self._build(graph, fixed, inputs)
        return self._chosen[key]

    def _describe(self, weight: Any) -> Any:
        wrapping = weight.__tensor_flatten__() if is_traceable_wrapper_subclass(weight) else None
        return wrapping, [(x.shape, x.stride(), x.dtype, x.device.type) for x in self._tensors(weight)]

    def _build(self, graph: str, fixed: list[Any], inputs: list[Tensor]) -> Package:
        from onediff_sd.backends.inductor.building import build  # a process that only loads is spared Inductor

        start, backend = time.perf_counter(), self._backend
        with backend.making_room(), torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            archive, guards = build(self._graph, fixed, inputs, self.device, backend.options.inductor)
        log.info("Inductor built a package in %.1f s.", time.perf_counter() - start)
        package = Package(machine(self.device), graph, guards, archive)
        backend.built[package] = None
        return package


def machine(device: torch.device) -> str:
    """All that a package's native code needs. Inductor uses every instruction that this CPU has."""
    features = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
    cpu = f"{platform.machine()} CPU {hashlib.sha256(str(features).encode()).hexdigest()[:6]}"
    gpu = "sm_{}{}, ".format(*torch.cuda.get_device_capability(device)) if device.type == "cuda" else ""
    return f"{gpu}{cpu} and PyTorch {torch.__version__}"
