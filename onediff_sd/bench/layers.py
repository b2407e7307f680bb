"""The products that a step computes, each timed alone beside cuBLAS or cuDNN at 16 bits."""

import functools
import math
from collections import Counter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from onediff_sd.backends.fused import Fused
from onediff_sd.bench.architectures import step_arguments
from onediff_sd.bench.timing import microseconds
from onediff_sd.compiler.capture.capturing import capture
from onediff_sd.compiler.guards.call import Call
from onediff_sd.compiler.guards.state import Survey
from onediff_sd.compiler.program import Program
from onediff_sd.compiler.weights import int8_of
from onediff_sd.ir.rewrite import names_of, shape_of, source
from onediff_sd.kernels.conv2d import conv2d
from onediff_sd.kernels.int8 import Int8Weight, Quantized
from onediff_sd.kernels.linear import linear
from onediff_sd.pipeline.hints import DiffusersHints

CACHE_BYTES = 64 << 20  # more than the GPU's cache holds


class Layer(NamedTuple):
    """A product that a step computes, with Q, K and V merged as they run."""

    x: tuple[int, ...]  # channels last
    weight: tuple[int, ...]
    int8: bool
    stride: int = 0  # 0 for a linear
    geglu: bool = False
    residual: bool = False

    @property
    def out(self) -> tuple[int, ...]:
        sides = [(side - 1) // self.stride + 1 for side in self.x[1:-1]] if self.stride else self.x[1:-1]
        return self.x[0], *sides, self.weight[0]

    @property
    def operations(self) -> int:
        return 2 * math.prod(self.out) * math.prod(self.weight[1:])

    def runs(self, ours: bool) -> list[Any]:
        """Calls on random operands, each with a weight of its own, since a step finds none in the cache."""
        int8, outputs = self.int8 and ours, self.weight[0]
        x: Any = _random(self.x, int8)
        weights = [
            _random(self.weight, int8, weight=True) for _ in range(min(24, CACHE_BYTES // math.prod(self.weight) + 1))
        ]
        bias = _random((outputs,), False)
        if not ours and self.stride:
            planes, padding = x.movedim(-1, 1), self.weight[-1] // 2
            return [functools.partial(F.conv2d, planes, w, None, self.stride, padding) for w in weights]
        if not ours:
            return [functools.partial(F.linear, x, w.flatten(1), bias) for w in weights]
        options: dict[str, Any] = {"residual": _random(self.out, False) if self.residual else None}
        options |= {"stride": self.stride, "padding": self.weight[-1] // 2} if self.stride else {"geglu": self.geglu}
        if int8:
            ones = torch.ones(outputs, device="cuda")
            x, scale = Quantized(x, None, torch.float16), ones * 1e-5
            weights = [Int8Weight(w, scale, ones, static=True) for w in weights]  # type: ignore[misc]
            options |= {"to": weights[0]} if self.geglu else {}
        return [functools.partial(conv2d if self.stride else linear, x, w, bias, **options) for w in weights]


def _random(shape: tuple[int, ...], int8: bool, weight: bool = False) -> Tensor:
    x = torch.randn(shape, device="cuda", dtype=torch.float16)
    x = x.contiguous(memory_format=torch.channels_last) if weight and x.ndim == 4 else x
    return (x * 30).clamp(-127, 127).to(torch.int8) if int8 else x / 8


def layers_of(module: Any, arguments: dict[str, Any]) -> Counter[Layer]:
    """Read off the fused graph of one call."""
    hints, device = DiffusersHints(), next(module.parameters()).device
    survey = Survey(module, hints)
    captured = capture(survey, Call(module, (), arguments, hints, device), (), dynamic=False)
    int8 = {name: weight for name, tensor in survey.tensors.items() if (weight := int8_of(tensor))}
    found: Counter[Layer] = Counter()
    for node in Program(captured, int8, device, False, Fused(None)).graph.nodes:
        if node.target in (linear, conv2d):
            weight, options = node.kwargs["weight"], node.kwargs
            adds = "residual" in options or "shift" in options
            kind = (names_of(weight)[0] in int8, options.get("stride", 0), "geglu" in options, adds)
            found[Layer(shape_of(source(node)), shape_of(weight), *kind)] += 1
    return found


def single_ops(unet: Any) -> list[dict[str, Any]]:
    """The peak is that of a large cuBLAS product on this GPU, doubled for 8 bits."""
    square = Layer((8192, 8192), (8192, 8192), int8=False)
    peak = square.operations / microseconds(square.runs(ours=False))
    rows = []
    for layer, count in layers_of(unet, step_arguments(unet, 2, seed=0)).items():
        ours, library = microseconds(layer.runs(ours=True)), microseconds(layer.runs(ours=False))
        share = layer.operations / ours / (2 * peak if layer.int8 else peak)
        rows.append(layer._asdict() | {"count": count, "us": ours, "library_us": library, "of_peak": share})
    return sorted(rows, key=lambda row: -row["us"] * row["count"])
