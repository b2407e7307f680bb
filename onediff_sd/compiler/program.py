"""A capture made ready to run on one device, with one choice of 8-bit layers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from onediff_sd.backends.interface import Backend
from onediff_sd.compiler.capture.capturing import Capture
from onediff_sd.compiler.passes import fuse
from onediff_sd.compiler.passes.inline_sizes import inline_sizes
from onediff_sd.compiler.passes.name_layers import name_layers
from onediff_sd.compiler.passes.rejoin import rejoin
from onediff_sd.compiler.passes.simulate import simulate_rounding
from onediff_sd.ir import graph as graphs
from onediff_sd.ir.expressions import function_of
from onediff_sd.ir.rewrite import prune
from onediff_sd.kernels.int8 import Int8Weight
from onediff_sd.kernels.jit.gpu import has_kernels


class Program:
    """Its graph takes the weights, the constants, the sizes, the input tensors and the floats, in that order."""

    def __init__(
        self,
        capture: Capture,
        int8: Mapping[str, Int8Weight],
        device: torch.device,
        narrow: bool,
        backend: Backend,
    ) -> None:
        self.device = device
        self.graph = graph = graphs.to_fx(capture.nodes, device)
        if not backend.fuses:
            rejoin(graph)
            simulate_rounding(prune(graph), int8)
        else:
            fuse(graph, int8, narrow and has_kernels(device))
            if device.type == "cuda":
                name_layers(graph)
        if backend.symbolic:
            inline_sizes(graph)
        placeholders = [node for node in graph.nodes if node.op == "placeholder"]
        kinds = ("weight", "slot", "constant", "size", "input", "floats")
        nodes = {kind: [node for node in placeholders if node.meta["source"][0] == kind] for kind in kinds}
        first = next(node for node in graph.nodes if node.op != "placeholder")
        for node in (node for kind in kinds for node in nodes[kind]):
            first.prepend(node)
        self._sources = {kind: [node.meta["source"][1] for node in nodes[kind]] for kind in kinds}
        self._sizes, self._floats = function_of(self._sources["size"]), [*map(function_of, self._sources["floats"])]
        self.slots = [graphs.Slot((name,), as_float=True) for name in self._sources["weight"]] + self._sources["slot"]
        self.constants = [
            torch.tensor(values, dtype=node.meta["dtype"], device=node.meta["device"]).reshape(node.meta["shape"])
            for values, node in zip(self._sources["constant"], nodes["constant"])
        ]
        self.input_types = {
            node.meta["source"][1]: (node.meta["dtype"], node.meta["device"]) for node in nodes["input"]
        }
        self.executable = backend.executable(graph, device)

    def inputs(self, tensors: Mapping[str, Tensor], symbols: Mapping[str, Any]) -> tuple[tuple[Any, ...], list[Tensor]]:
        """The sizes, and the tensors that change from call to call."""
        sizes = self._sizes(symbols)
        floats = [function(symbols) for function in self._floats]
        moved = [torch.tensor(f, dtype=torch.float64, device="cpu").to(self.device, non_blocking=True) for f in floats]
        return sizes, [tensors[path] for path in self.input_types] + moved
