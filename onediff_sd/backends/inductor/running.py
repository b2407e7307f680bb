"""Runs a graph piece by piece, and finds or builds the package for each."""

import contextlib
import functools
import hashlib
import time
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from onediff_sd.backends.inductor import Inductor
from onediff_sd.backends.inductor.package import Fixed, Package, machine, plain_tensors
from onediff_sd.backends.inductor.pieces import Piece, cut, is_size
from onediff_sd.backends.interface import Executable
from onediff_sd.errors import log
from onediff_sd.kernels.jit.launch import dense


class AheadOfTime(Executable):
    """Each piece's package is built for the first shapes, and serves all others that pass its guards."""

    def __init__(self, graph: fx.Graph, device: torch.device, backend: Inductor) -> None:
        super().__init__(graph, device)
        self._backend = backend
        self._pieces = cut(graph)
        self._placeholders = graph.find_nodes(op="placeholder")
        self._outputs: Any = graph.output_node().args[0]
        self._last_reader = {node: piece for piece in self._pieces for node in piece.inputs}
        self._chosen: dict[Hashable, Package] = {}
        self._prepared: set[Hashable] = set()

    def __call__(self, fixed: list[Fixed], inputs: list[Tensor]) -> list[object]:
        values: dict[fx.Node, Any] = dict(zip(self._placeholders, [*fixed, *inputs]))
        with contextlib.ExitStack() as stack:
            # Room is made before the first build, if there is one, and kept until the last piece.
            make_room = functools.cache(lambda: stack.enter_context(self._backend.making_room()))
            for piece in self._pieces:
                self._run(piece, values, make_room)

        def output(node: Any) -> Any:
            if is_size(node):
                return node.target(*fx.map_arg(node.args, values.__getitem__))
            return values[node]

        return list(fx.map_arg(self._outputs, output))

    def prepare(self, fixed: list[Fixed], inputs: list[Tensor], shapes: Hashable) -> None:
        """Only a run tells the later pieces' shapes."""
        if self.device.type != "cuda":
            return  # no CUDA graph is recorded, so the call itself will do
        key = (_describe_weights(fixed), self._backend.settings, shapes)
        if key not in self._prepared:
            with self.keeping_generators():
                self(fixed, inputs)
            self._prepared.add(key)

    def _run(self, piece: Piece, values: dict[fx.Node, Any], make_room: Callable[[], object]) -> None:
        """Adds the piece's outputs to `values`, and frees the inputs that no later piece reads."""
        fixed = [values[node] for node in piece.fixed]
        inputs = [values[node] for node in piece.inputs]
        tensors = [tensor for argument in fixed + inputs for tensor in self._tensors(argument)]
        package = self._package(piece, fixed, inputs, make_room)
        results = package.loaded(self.device).run(tensors)
        for node, result in zip(piece.outputs, results, strict=True):
            values[node] = dense(result)  # as the next package takes it
        for node in piece.inputs:
            if self._last_reader[node] is piece and node not in self._outputs:
                del values[node]

    def _tensors(self, argument: Fixed) -> list[Tensor]:
        if isinstance(argument, int):
            # A package takes only tensors, and reads this one's length.
            return [torch.empty(argument, dtype=torch.uint8, device=self.device)]
        return plain_tensors(argument)

    def _package(
        self, piece: Piece, fixed: list[Fixed], inputs: list[Tensor], make_room: Callable[[], object]
    ) -> Package:
        types = [(x.dtype, x.device.type, x.ndim) for x in inputs]
        digest = hashlib.sha256(f"{piece.code}{_describe_weights(fixed)}{types}".encode()).hexdigest()
        sizes = [size for size in fixed if isinstance(size, int)]
        sizes += [size for x in inputs for size in x.shape]
        key = (digest, self._backend.settings, *sizes)
        if key not in self._chosen:
            package = self._find(digest, sizes)
            if package is None:
                make_room()
                package = self._build(digest, piece, fixed, inputs)
            self._chosen[key] = package
            self._backend.built[package] = None
        return self._chosen[key]

    def _find(self, digest: str, sizes: list[int]) -> Package | None:
        """The newest package that serves this call."""
        here = machine(self.device)
        for package in reversed(self._backend.built):
            if package.has(self._backend.settings) and package.fits(here, digest, sizes):
                return package
        return None

    def _build(self, digest: str, piece: Piece, fixed: list[Fixed], inputs: list[Tensor]) -> Package:
        from onediff_sd.backends.inductor.building import build  # a process that only loads is spared Inductor

        start = time.perf_counter()
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            guards, archive = build(piece, fixed, inputs, self.device, self._backend.options.inductor)
        log.info("Inductor built a package in %.1f s.", time.perf_counter() - start)
        return Package(machine(self.device), digest, self._backend.settings, guards, archive)


def _describe_weights(fixed: list[Fixed]) -> str:
    """All that a package assumes of them."""
    descriptions = []
    for weight in fixed:
        if isinstance(weight, Tensor):
            layouts = [(x.shape, x.stride(), x.dtype, x.device.type) for x in plain_tensors(weight)]
            wrapping = weight.__tensor_flatten__() if is_traceable_wrapper_subclass(weight) else None
            descriptions.append((wrapping, layouts))
    return str(descriptions)
