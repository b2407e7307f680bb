"""Compiles a graph ahead of time with PyTorch's Inductor, into packages that take the weights as arguments."""

import contextlib
import functools
import hashlib
import itertools
import platform
import shutil
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from onediff_sd.backends.inductor.package import Package
from onediff_sd.backends.inductor.pieces import Piece, cut, is_size
from onediff_sd.backends.interface import Backend, Executable
from onediff_sd.errors import OneDiffError, log
from onediff_sd.kernels.jit.launch import dense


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
        elif packages and not any(package.has(self.settings) for package in packages):
            built_with = packages[-1].settings or "no options"
            log.warning("%s was built with %s, not with %s, so it will be rebuilt.", path, built_with, self.settings)
        return dict.fromkeys(package for package in packages if package.machine in machines)

    @property
    def settings(self) -> str:
        """The user's options for Inductor, as text that does not depend on their order."""
        if not isinstance(given := self.options.inductor, Mapping):
            raise OneDiffError(f"The option `inductor` is a dict, such as {{'max_autotune': True}}, not {given!r}.")
        return ", ".join(f"{name}={given[name]!r}" for name in sorted(given))


class AheadOfTime(Executable):
    """Each piece's package is built for the first shapes, and serves all others that pass its guards."""

    def __init__(self, graph: fx.Graph, device: torch.device, backend: Inductor) -> None:
        super().__init__(graph, device)
        self._graph, self._backend, self._pieces = graph, backend, cut(graph)
        self._chosen: dict[Any, Package] = {}
        self._prepared: set[Any] = set()
        self._outputs: Any = graph.output_node().args[0]
        self._last_reader = {node: piece for piece in self._pieces for node in piece.inputs}

    def __call__(self, fixed: list[Any], inputs: list[Tensor]) -> list[Any]:
        values = dict(zip(self._graph.find_nodes(op="placeholder"), [*fixed, *inputs]))
        with contextlib.ExitStack() as stack:
            make_room = functools.cache(lambda: stack.enter_context(self._backend.making_room()))
            for piece in self._pieces:
                arguments = [values[node] for node in piece.fixed], [values[node] for node in piece.inputs]
                tensors = [part for argument in itertools.chain(*arguments) for part in self._tensors(argument)]
                package = self._package(piece, *arguments, make_room)
                results = package.loaded(self.device).run(tensors)
                values.update(zip(piece.outputs, map(dense, results), strict=True))  # as the next package takes them
                for node in piece.inputs:
                    if self._last_reader[node] is piece and node not in self._outputs:
                        del values[node]

        def output(node: Any) -> Any:
            return node.target(*fx.map_arg(node.args, values.__getitem__)) if is_size(node) else values[node]

        return list(fx.map_arg(self._outputs, output))

    def prepare(self, fixed: list[Any], inputs: list[Tensor], shapes: Any) -> None:
        """Only a run tells the later pieces' shapes. On a CPU nothing is recorded, so the call itself will do."""
        key = self.device.type == "cuda" and (self._weights(fixed), self._backend.settings, shapes)
        if key and key not in self._prepared:
            with self.keeping_generators():
                self(fixed, inputs)
            self._prepared.add(key)

    def _tensors(self, argument: Any) -> list[Tensor]:
        if isinstance(argument, int):
            return [torch.empty(argument, dtype=torch.uint8, device=self.device)]  # a package reads its length
        if is_traceable_wrapper_subclass(argument):
            return [getattr(argument, name) for name in argument.__tensor_flatten__()[0]]
        return [argument]

    def _package(self, piece: Piece, fixed: list[Any], inputs: list[Tensor], make_room: Callable[[], Any]) -> Package:
        backend, types = self._backend, [(x.dtype, x.device.type, x.ndim) for x in inputs]
        graph = hashlib.sha256(f"{piece.code}{self._weights(fixed)}{types}".encode()).hexdigest()
        sizes = [size for size in fixed if isinstance(size, int)] + [size for x in inputs for size in x.shape]
        if (key := (graph, backend.settings, *sizes)) not in self._chosen:
            here, newest_first = machine(self.device), reversed(backend.built)
            package = next((p for p in newest_first if p.has(backend.settings) and p.fits(here, graph, sizes)), None)
            if package is None:
                make_room()
                package = Package(here, graph, backend.settings, *self._build(piece, fixed, inputs))
            self._chosen[key], backend.built[package] = package, None
        return self._chosen[key]

    def _weights(self, fixed: list[Any]) -> str:
        return str([self._describe(weight) for weight in fixed if isinstance(weight, Tensor)])

    def _describe(self, weight: Any) -> Any:
        wrapping = weight.__tensor_flatten__() if is_traceable_wrapper_subclass(weight) else None
        return wrapping, [(x.shape, x.stride(), x.dtype, x.device.type) for x in self._tensors(weight)]

    def _build(self, piece: Piece, fixed: list[Any], inputs: list[Tensor]) -> tuple[str, bytes]:
        from onediff_sd.backends.inductor.building import build  # a process that only loads is spared Inductor

        start = time.perf_counter()
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            built = build(piece, fixed, inputs, self.device, self._backend.options.inductor)
        log.info("Inductor built a package in %.1f s.", time.perf_counter() - start)
        return built


def machine(device: torch.device) -> str:
    """All that a package's native code needs. Inductor uses every instruction that this CPU has."""
    features = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
    cpu = f"{platform.machine()} CPU {hashlib.sha256(str(features).encode()).hexdigest()[:6]}"
    gpu = "sm_{}{}, ".format(*torch.cuda.get_device_capability(device)) if device.type == "cuda" else ""
    return f"{gpu}{cpu} and PyTorch {torch.__version__}"
