"""The GEMMs and convolutions that a step computes, each timed alone beside cuBLAS or cuDNN at 16 bits."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from diffusers import UNet2DConditionModel
from torch import Tensor, nn

from onediff_sd.backends.fused import Fused
from onediff_sd.bench.architectures import step_arguments
from onediff_sd.bench.timing import microseconds
from onediff_sd.compiler.capture.capturing import capture
from onediff_sd.compiler.guards.call import Call
from onediff_sd.compiler.guards.state import State
from onediff_sd.compiler.program import Program
from onediff_sd.compiler.weights import int8_of
from onediff_sd.ir.rewrite import names_of, shape_of, source
from onediff_sd.kernels.conv2d import conv2d
from onediff_sd.kernels.int8 import Int8Weight, Quantized
from onediff_sd.kernels.linear import linear
from onediff_sd.pipeline.hints import DiffusersHints
from onediff_sd.utils.types import JsonObject, Kwargs

CACHE_BYTES = 64 << 20  # more than the GPU's cache holds


class Layer(NamedTuple):
    """A GEMM or convolution that a step computes, with Q, K and V merged as they run."""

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

    def runs(self, ours: bool) -> list[Callable[[], object]]:
        """Calls on random operands, each with a weight of its own, since a step finds none in the cache."""
        int8 = self.int8 and ours
        copies = min(24, CACHE_BYTES // math.prod(self.weight) + 1)
        x = _random(self.x, int8)
        weights = [_random(self.weight, int8, weight=True) for _ in range(copies)]
        bias = _random(self.weight[:1], int8=False)
        return self._our_runs(x, weights, bias) if ours else self._library_runs(x, weights, bias)

    def _library_runs(self, x: Tensor, weights: list[Tensor], bias: Tensor) -> list[Callable[[], object]]:
        if not self.stride:
            return [functools.partial(F.linear, x, weight.flatten(1), bias) for weight in weights]
        planes = x.movedim(-1, 1)
        padding = self.weight[-1] // 2
        return [functools.partial(F.conv2d, planes, weight, None, self.stride, padding) for weight in weights]

    def _our_runs(self, x: Tensor, weights: list[Tensor], bias: Tensor) -> list[Callable[[], object]]:
        op: Callable[..., object] = conv2d if self.stride else linear
        options: Kwargs = {"residual": _random(self.out, int8=False) if self.residual else None}
        if self.stride:
            options |= {"stride": self.stride, "padding": self.weight[-1] // 2}
        else:
            options["geglu"] = self.geglu
        if not self.int8:
            return [functools.partial(op, x, weight, bias, **options) for weight in weights]
        scale = torch.full(self.weight[:1], 1e-5, device="cuda")
        gain = torch.ones(self.weight[1], device="cuda")
        int8_weights = [Int8Weight(weight, scale, gain, static=False) for weight in weights]
        ranges = torch.ones(len(x) if self.stride else math.prod(self.x[:-1]), device="cuda")
        quantized = Quantized(x, ranges, torch.float16, zero=None if int8_weights[0].sums is None else ranges.int())
        return [functools.partial(op, quantized, weight, bias, **options) for weight in int8_weights]


def _random(shape: tuple[int, ...], int8: bool, weight: bool = False) -> Tensor:
    x = torch.randn(shape, device="cuda", dtype=torch.float16)
    x = x.contiguous(memory_format=torch.channels_last) if weight and x.ndim == 4 else x
    return (x * 30).clamp(-127, 127).to(torch.int8) if int8 else x / 8


def layers_of(module: nn.Module, arguments: Kwargs) -> Counter[Layer]:
    """Read off the fused graph of one call."""
    hints = DiffusersHints()
    device = next(module.parameters()).device
    state = State(module, hints)
    captured = capture(state, Call(module, (), arguments, hints, device), (), dynamic=False)
    int8 = {name: weight for name, tensor in state.tensors.items() if (weight := int8_of(tensor))}
    found: Counter[Layer] = Counter()
    for node in Program(captured, int8, device, False, Fused(None)).graph.nodes:
        if node.target in (linear, conv2d):
            options = node.kwargs
            weight = options["weight"]
            adds = "residual" in options or "shift" in options
            kind = (names_of(weight)[0] in int8, options.get("stride", 0), "geglu" in options, adds)
            found[Layer(shape_of(source(node)), shape_of(weight), *kind)] += 1
    return found


def single_ops(unet: UNet2DConditionModel) -> list[JsonObject]:
    """The peak is that of a large cuBLAS GEMM on this GPU, doubled for 8 bits."""
    square = Layer((8192, 8192), (8192, 8192), int8=False)
    peak = square.operations / microseconds(square.runs(ours=False))
    rows = []
    for layer, count in layers_of(unet, step_arguments(unet, 2, seed=0)).items():
        ours = microseconds(layer.runs(ours=True))
        library = microseconds(layer.runs(ours=False))
        share = layer.operations / ours / (2 * peak if layer.int8 else peak)
        rows.append(layer._asdict() | {"count": count, "us": ours, "library_us": library, "of_peak": share})
    return sorted(rows, key=lambda row: -row["us"] * row["count"])
