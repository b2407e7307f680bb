import copy

import torch
from torch import nn

import onediff_sd as od
from onediff_sd.backends.cuda_graphs import end_prelude

MARKS = (torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop, end_prelude)


class Function(nn.Module):
    """A module whose `forward` is `function(self, *args)`, with these attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def pair(module, device="cpu", **options):
    """A compiled module, and a plain one that shares nothing with it."""
    module = module.to(device).eval().requires_grad_(False)
    return od.oneflow_compile(copy.deepcopy(module), options=od.OneflowCompileOptions(**options)), module


def agree(compiled, plain, *args, **kwargs):
    torch.testing.assert_close(compiled(*args, **kwargs), plain(*args, **kwargs), rtol=1e-4, atol=1e-4)


def captures(compiled):
    return compiled.graph_stats().captures


def backend_of(compiled):
    return compiled._compiled.compiler.backend


def graph_of(compiled):
    """Its one graph, after the passes."""
    (program,) = compiled._compiled.runtime.programs.made.values()
    return program.graph


def ops_of(compiled):
    """The names of the ops in its fused graph, each with the epilogues it has taken on."""
    epilogues = ("skip", "silu", "geglu", "shift", "residual", "to")
    calls = (node for node in graph_of(compiled).nodes if node.op == "call_function" and node.target not in MARKS)
    return [
        "+".join([node.target.__name__.split(".")[0], *(e for e in epilogues if e in node.kwargs)]) for node in calls
    ]
