"""Builds a `oneflow.nn.Graph` for each input shape, and runs it."""

import contextlib
import os
import threading
from typing import Any, NamedTuple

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

    def build(self, *fed: Any) -> list[Any]:
        return self.translation(*fed)

    def finish_complie_and_init_runtime(self) -> None:
        """Starts the graph's threads, which inherit a policy under which they do not preempt the one that wakes them.

        OneFlow notes a run only after waking them, and corrupts its heap if a short run has ended by then.
        """
        before = os.sched_getscheduler(0), os.sched_getparam(0)
        with contextlib.suppress(OSError):  # some sandboxes have only one policy
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        try:
            super().finish_complie_and_init_runtime()
        finally:
            os.sched_setscheduler(0, *before)


class Built(NamedTuple):
    translation: Translation
    function: Graph | Translation
    places: dict[str, int]  # the addresses of the weights that it reads in place


class OnOneFlow(Executable):
    recordable = False

    def __init__(self, graph: fx.Graph, device: torch.device, backend: OneFlow) -> None:
        super().__init__(graph, device)
        self._graph, self._varying, self._backend = graph, varying_nodes(graph), backend
        self._placeholders = [node for node in graph.nodes if node.op == "placeholder"]

    def __call__(self, fixed: list[Any], inputs: list[Tensor]) -> list[Any]:
        arguments = dict(zip(self._placeholders, [*fixed, *inputs]))
        with _one_at_a_time:
            translation, function, _ = self._built(arguments)
            return translation.outputs(function(*translation.inputs(arguments)))

    def prepare(self, fixed: list[Any], inputs: list[Tensor], shapes: Any) -> None:
        """A call builds what it needs."""

    def _built(self, arguments: dict[fx.Node, Any]) -> Built:
        graphs, options = self._backend.graphs, self._backend.options
        lazy = options.use_graph and options.max_cached_graph_size > 0 and bool(self._varying)
        places = {node.meta["source"][1]: x.data_ptr() for node, x in shared_weights(arguments, self.device).items()}
        key = (self, lazy, *(x.shape if isinstance(x, Tensor) else x for x in arguments.values()))
        if key not in graphs or graphs[key].places != places:
            for other, built in list(graphs.items()):  # those on other weights would keep them in memory
                if other == key or any(places.get(name, place) != place for name, place in built.places.items()):
                    del graphs[other]
            while len(graphs) >= max(1, options.max_cached_graph_size):
                graphs.popitem(last=False)
            translation = Translation(self._graph, self._varying, arguments, self.device)
            if lazy:  # what is an exception in an eager run would end the process in a graph
                translation.outputs(translation(*translation.inputs(arguments)))
            graphs[key] = Built(translation, Graph(translation) if lazy else translation, places)
        graphs.move_to_end(key)
        return graphs[key]
