"""A capture made ready to run on one device, with one choice of 8-bit layers."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from onediff_sd.backends.interface import Backend
from onediff_sd.compiler.capture.capturing import Capture
from onediff_sd.compiler.passes import fuse, step_cache
from onediff_sd.compiler.passes.hoist import hoist
from onediff_sd.compiler.passes.inline_sizes import inline_sizes
from onediff_sd.compiler.passes.name_layers import name_layers
from onediff_sd.compiler.passes.rejoin import rejoin
from onediff_sd.compiler.passes.simulate import simulate_rounding
from onediff_sd.ir.expressions import Values, function_of
from onediff_sd.ir.graph import Slot, to_fx
from onediff_sd.ir.rewrite import prune
from onediff_sd.kernels.int8 import Int8Weight
from onediff_sd.kernels.jit.gpu import has_kernels
from onediff_sd.utils.gc import collector_paused

PLACEHOLDERS = ("weight", "slot", "constant", "size", "input", "floats")  # in the order that a graph takes them

_gains_read = WeakIdKeyDictionary()  # for each gain, its address and version when it was last read, and its bytes


class Cut(NamedTuple):
    """What a program does for step caching. By default, nothing."""

    returns_feature: bool = False
    takes_feature: bool = False
    dropped_outputs: tuple[int, ...] = ()


WHOLE = Cut()


class Program:
    @collector_paused()  # a graph is many small objects that all stay
    def __init__(
        self,
        capture: Capture,
        int8: Mapping[str, Int8Weight],
        device: torch.device,
        narrow: bool,
        backend: Backend,
        cut: Cut = WHOLE,
        steady: Collection[str] = (),
    ) -> None:
        self.device = device
        self.graph = to_fx(capture.nodes, device)
        wants_feature = cut.returns_feature or cut.takes_feature
        self.has_feature = wants_feature and step_cache.mark_cut(prune(self.graph)) is not None
        if backend.fuses:
            fuse(self.graph, int8, narrow and has_kernels(device))
        else:
            rejoin(self.graph)
            simulate_rounding(prune(self.graph), int8)
        if self.has_feature:
            (step_cache.take_feature if cut.takes_feature else step_cache.return_feature)(self.graph)
        step_cache.drop_outputs(self.graph, cut.dropped_outputs)
        prune(self.graph)
        self.prelude_inputs: list[str] = []
        if backend.fuses and device.type == "cuda":
            self.prelude_inputs = hoist(self.graph, steady)
            name_layers(self.graph)
        if backend.symbolic:
            inline_sizes(self.graph)

        nodes = _ordered_placeholders(self.graph)
        sources = {kind: [node.meta["source"][1] for node in nodes[kind]] for kind in PLACEHOLDERS}
        self.slots = [Slot((name,), as_float=True) for name in sources["weight"]] + sources["slot"]
        self.constants = [_constant(node) for node in nodes["constant"]]
        self.input_types = {
            path: (node.meta["dtype"], node.meta["device"]) for path, node in zip(sources["input"], nodes["input"])
        }
        self._sizes = function_of(sources["size"])
        self._floats = [function_of(trees) for trees in sources["floats"]]
        self.executable = backend.executable(self.graph, device)

    def inputs(self, tensors: Mapping[str, Tensor], symbols: Values) -> tuple[tuple[float, ...], list[Tensor]]:
        """The sizes, and the tensors that change from call to call."""
        floats = [torch.tensor(function(symbols), dtype=torch.float64, device="cpu") for function in self._floats]
        moved = [tensor.to(self.device, non_blocking=True) for tensor in floats]
        return self._sizes(symbols), [tensors[path] for path in self.input_types] + moved


class Programs:
    """A module's programs for one choice of 8-bit layers."""

    def __init__(self, int8: Mapping[str, Int8Weight], narrow: bool, backend: Backend) -> None:
        self.int8 = int8
        self._layers = _layers(int8)
        self._narrow = narrow
        self._backend = backend
        self.made: dict[tuple[Capture, Cut, torch.device], Program] = {}

    def serve(self, int8: Mapping[str, Int8Weight]) -> bool:
        return _layers(int8) == self._layers

    def get(self, capture: Capture, cut: Cut, device: torch.device, steady: Collection[str]) -> Program:
        key = (capture, cut, device)
        if key not in self.made:
            self.made[key] = Program(capture, self.int8, device, self._narrow, self._backend, cut, steady)
        return self.made[key]


def _layers(int8: Mapping[str, Int8Weight]) -> dict[str, tuple[bytes, bool, torch.dtype]]:
    """All of the weights that fusing depends on. A move changes none of it, so programs outlast offloading."""
    return {name: (_contents(weight.gain), weight.static, weight.values.dtype) for name, weight in int8.items()}


def _contents(gain: Tensor) -> bytes:
    """Reading waits for the GPU, which may have all of an image's steps queued, so an unchanged gain is read once."""
    if gain.is_meta:
        return b""
    if gain.is_inference():  # it has no version
        return gain.numpy(force=True).tobytes()
    revision = (gain.data_ptr(), gain._version)
    last = _gains_read.get(gain)
    if last is None or last[0] != revision:
        last = _gains_read[gain] = (revision, gain.numpy(force=True).tobytes())
    return last[1]


def _ordered_placeholders(graph: fx.Graph) -> dict[str, list[fx.Node]]:
    """Moves them to the top of the graph, by kind."""
    placeholders = [node for node in graph.nodes if node.op == "placeholder"]
    nodes = {kind: [node for node in placeholders if node.meta["source"][0] == kind] for kind in PLACEHOLDERS}
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for kind in PLACEHOLDERS:
        for node in nodes[kind]:
            first.prepend(node)
    return nodes


def _constant(node: fx.Node) -> Tensor:
    values = node.meta["source"][1]
    return torch.tensor(values, dtype=node.meta["dtype"], device=node.meta["device"]).reshape(node.meta["shape"])
