"""Runs a fused graph op by op: Triton kernels on a GPU, their PyTorch references elsewhere."""

from typing import Any

import torch
from torch import Tensor, fx

from onediff_sd.ops.build import Variant
from onediff_sd.ops.launch import has_kernels, load, rehearse


class Executable:
    def __init__(self, graph: fx.Graph, device: torch.device, random: bool, kernels: set[Variant]) -> None:
        self.device, self.random, self.kernels = device, random, kernels
        self.host_work = next(filter(self._needs_host, graph.nodes), None)  # a CUDA graph could not replay it
        self._rehearsed: set[Any] = set()
        namespace = (code := graph.python_code("self")).globals
        exec(compile(code.src, "<onediff_sd graph>", "exec"), namespace)
        self._forward = namespace["forward"]

    def __call__(self, fixed: list[Any], inputs: list[Tensor]) -> list[Any]:
        """The outputs may share memory with the arguments or with each other."""
        return self._forward(None, *fixed, *inputs)

    def prepare(self, fixed: list[Any], inputs: list[Tensor], shapes: Any) -> None:
        """Build and load all that these shapes need, and draw nothing from the random generator."""
        if has_kernels(self.device) and shapes not in self._rehearsed:
            with self.keeping_generators(), rehearse() as rehearsal:
                self(fixed, inputs)
            self.kernels |= rehearsal.used
            load(rehearsal.used, self.device)
            self._rehearsed.add(shapes)

    def keeping_generators(self) -> Any:
        return torch.random.fork_rng([self.device] if self.device.type == "cuda" else [], enabled=self.random)

    def _needs_host(self, node: fx.Node) -> bool:
        if node.meta.get("device", self.device) == self.device:
            return False
        varies = node.meta.get("source", [None])[0] in ("input", "weight")
        moved = any(getattr(user.target, "overloadpacket", None) is torch.ops.aten.to for user in node.users)
        return varies or moved or bool(node.meta["shape"])
