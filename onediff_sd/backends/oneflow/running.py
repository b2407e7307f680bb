"""Builds a `oneflow.nn.Graph` for each input shape, and runs it."""

import contextlib
import os
import threading
from collections.abc import Hashable
from typing import NamedTuple

import oneflow as flow
import torch
from torch import Tensor, fx

from onediff_sd.backends.interface import Executable
from onediff_sd.backends.oneflow import OneFlow
from onediff_sd.backends.oneflow.translating import Translation, shared_weights, varying_nodes

_one_at_a_time = threading.Lock()  # OneFlow builds a graph in state that the whole process shares


class Graph(flow.nn.Graph):
    def __init__(self, translation: Translation) -> None:
        super().__init__()
        self.translation = translation

    def build(self, *fed: flow.Tensor) -> list[flow.Tensor]:
        return self.translation(*fed)

    def finish_complie_and_init_runtime(self) -> None:
        """Starts the graph's threads, which inherit a policy under which they do not preempt the one that wakes them.

        OneFlow notes a run only after waking them, and corrupts its heap if a short run has ended by then.
        """
        policy = os.sched_getscheduler(0)
        priority = os.sched_getparam(0)
        with contextlib.suppress(OSError):  # some sandboxes have only one policy
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        try:
            super().finish_complie_and_init_runtime()
        finally:
            os.sched_setscheduler(0, policy, priority)


class Built(NamedTuple):
    translation: Translation
    function: Graph | Translation
    addresses: dict[str, int]  # of the weights that it reads in place


class OnOneFlow(Executable):
    recordable = False

    def __init__(self, graph: fx.Graph, device: torch.device, backend: OneFlow) -> None:
        super().__init__(graph, device)
        self._graph = graph
        self._varying = varying_nodes(graph)
        self._backend = backend
        self._placeholders = graph.find_nodes(op="placeholder")

    def __call__(self, fixed: list[object], inputs: list[Tensor]) -> list[object]:
        arguments = dict(zip(self._placeholders, [*fixed, *inputs]))
        with _one_at_a_time:
            translation, function, _ = self._built(arguments)
            return translation.outputs(function(*translation.inputs(arguments)))

    def prepare(self, fixed: list[object], inputs: list[Tensor], shapes: Hashable) -> None:
        """A call builds what it needs."""

    def _built(self, arguments: dict[fx.Node, object]) -> Built:
        graphs = self._backend.graphs
        options = self._backend.options
        lazy = options.use_graph and options.max_cached_graph_size > 0 and bool(self._varying)
        weights = shared_weights(arguments, self.device)
        addresses = {node.meta["source"][1]: weight.data_ptr() for node, weight in weights.items()}
        shapes = [x.shape if isinstance(x, Tensor) else x for x in arguments.values()]
        key = (self, lazy, *shapes)
        if key not in graphs or graphs[key].addresses != addresses:
            graphs.pop(key, None)
            self._evict(addresses)
            translation = Translation(self._graph, self._varying, arguments, self.device)
            if lazy:
                # Run it eagerly first: what is an exception there would end the process in a graph.
                translation.outputs(translation(*translation.inputs(arguments)))
            function = Graph(translation) if lazy else translation
            graphs[key] = Built(translation, function, addresses)
        graphs.move_to_end(key)
        return graphs[key]

    def _evict(self, addresses: dict[str, int]) -> None:
        """Makes room for one more graph, and drops those that would keep replaced weights in memory."""
        graphs = self._backend.graphs
        for key, built in list(graphs.items()):
            common = addresses.keys() & built.addresses.keys()
            if any(addresses[name] != built.addresses[name] for name in common):
                del graphs[key]
        while len(graphs) >= max(1, self._backend.options.max_cached_graph_size):
            graphs.popitem(last=False)
