"""Runs a fused graph op by op: Triton kernels on a GPU, their PyTorch references elsewhere."""

from typing import Any

import torch
from torch import Tensor, fx

from onediff_sd.backends.interface import Backend, Executable
from onediff_sd.errors import log
from onediff_sd.kernels.jit import build, launch
from onediff_sd.kernels.jit.driver import Binary


class Fused(Backend):
    name, fuses = "fused", True
    built: dict[build.Variant, Binary]

    def executable(self, graph: fx.Graph, device: torch.device) -> Executable:
        return OpByOp(graph, device, self.built)

    def to_json(self) -> Any:
        kernels = [[variant, self.built[variant].to_json()] for variant in sorted(self.built, key=str)]
        return {"toolchain": build.toolchain(), "kernels": kernels}

    def from_json(self, saved: Any, path: Any, device: torch.device) -> dict[build.Variant, Binary]:
        kernels = {
            build.Variant._make([*options, tuple(map(tuple, parameters))]): Binary.from_json(binary)
            for (*options, parameters), binary in saved["kernels"]
        }
        if not kernels or not torch.cuda.is_available():
            return {}
        device = device if device.type == "cuda" else torch.device("cuda")  # an offloaded module will run there
        built_for, toolchain = {variant.capability for variant in kernels}, saved["toolchain"]
        if toolchain != build.toolchain() or launch.gpu_of(device).capability not in built_for:
            log.warning("%s has kernels for sm_%d from %s, so they will be rebuilt.", path, min(built_for), toolchain)
        if toolchain != build.toolchain():
            return {}
        launch.binaries.update(kernels)
        return kernels


class OpByOp(Executable):
    def __init__(self, graph: fx.Graph, device: torch.device, kernels: dict[build.Variant, Binary]) -> None:
        """It adds the kernels that it uses to `kernels`."""
        super().__init__(graph, device)
        self._kernels, self._rehearsed = kernels, set[Any]()
        namespace = (code := graph.python_code("self")).globals
        exec(compile(code.src, "<onediff_sd graph>", "exec"), namespace)
        self._forward = namespace["forward"]

    def __call__(self, fixed: list[Any], inputs: list[Tensor]) -> list[Any]:
        return self._forward(None, *fixed, *inputs)

    def prepare(self, fixed: list[Any], inputs: list[Tensor], shapes: Any) -> None:
        if launch.has_kernels(self.device) and shapes not in self._rehearsed:
            with self.keeping_generators(), launch.rehearse() as rehearsal:
                self(fixed, inputs)
            self._kernels |= {variant: launch.binaries[variant] for variant in rehearsal.used}
            launch.load(rehearsal.used, self.device)
            self._rehearsed.add(shapes)
