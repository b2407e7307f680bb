"""What the tests of `compile_blocks` share."""

import pytest
import torch
from torch import nn

from onediff_sd.bench.transformer_architectures import Size

SIZES = [Size(64, 96, 7, frames=9), Size(96, 128, 11, frames=9), Size(160, 160, 13, frames=9)]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


class Recorder:
    """A backend that keeps each graph, and hands it to one of PyTorch's."""

    def __init__(self, backend="eager"):
        self.graphs = []
        self.backend = torch._dynamo.lookup_backend(backend)

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return self.backend(graph, inputs)

    def targets(self):
        return [node.target for graph in self.graphs for node in graph.graph.nodes]

    def regions(self):
        """The body that each block of the last graph runs."""
        nodes = self.graphs[-1].graph.nodes
        return [node.args[1] for node in nodes if node.target is torch.ops.higher_order.invoke_subgraph]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.up = nn.Linear(8, 16)
        self.down = nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Stack(nn.Module):
    def __init__(self, block=Block, depth=3):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 8))
        self.blocks = nn.ModuleList(block() for _ in range(depth))

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return x


def gradients(model, *args, **kwargs):
    model.zero_grad()
    output = model(*args, **kwargs)
    (output[0] if isinstance(output, tuple) else output).square().mean().backward()
    return {name: p.grad.cpu() for name, p in model.named_parameters() if p.grad is not None}
