"""Finds the ops that have a weight.

Leaves each in an NVTX range named after its layer, which a profiler shows when no CUDA graph replays them.
"""

import torch
from torch import fx

from onediff_sd.ir.rewrite import names_of


def name_layers(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if names := names_of(node.kwargs.get("weight")):
            label = names[0].removesuffix(".weight") + (f" and {len(names) - 1} more" if len(names) > 1 else "")
            with graph.inserting_before(node):
                graph.call_function(torch.cuda.nvtx.range_push, (label,))
            with graph.inserting_after(node):
                graph.call_function(torch.cuda.nvtx.range_pop)
