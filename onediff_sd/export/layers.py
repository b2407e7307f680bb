"""An 8-bit layer as ONNX spells it: a float GEMM or convolution of two DequantizeLinear nodes."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onediff_sd.errors import OneDiffError
from onediff_sd.ir.shapes import is_pointwise
from onediff_sd.kernels.int8 import Int8Weight, along
from onediff_sd.quant.selection import Layer, layers_of
from onediff_sd.quant.weights.tensor import QuantizedWeight

OPSET = 20  # 19 brought FP8 and float16 scales, and 20 brought Gelu
STEP = 2.0**-7  # of every 8-bit input. At our kernels' step of 1, the weights' scales would be too small for float16.
LEAST_SCALE = 2.0**-24  # float16's least positive number: TensorRT refuses a scale of 0


def traceable_copy(module: nn.Module) -> nn.Module:
    """It shares the module's weights, and has a `QuantizedLayer` for each 8-bit layer."""
    memo: dict[int, object] = {id(parameter): parameter for parameter in module.parameters()}
    for name, layer in layers_of(module).items():
        if isinstance(layer.weight, QuantizedWeight):
            memo[id(layer)] = QuantizedLayer(name, layer, layer.weight.int8)
    return copy.deepcopy(module, memo)


class QuantizedLayer(nn.Module):
    """Stands in for an 8-bit Linear or Conv2d while a model is traced.

    TensorRT wants one constant scale for a whole input. So SmoothQuant is a multiplication
    before the Q/DQ pair, and dynamic quantization divides the input by its range there and
    multiplies the result by it afterwards.
    """

    def __init__(self, name: str, layer: Layer, int8: Int8Weight) -> None:
        super().__init__()
        dtype = layer.weight.dtype
        self.static = int8.static
        self.window: Any = (layer.stride, layer.padding, layer.dilation) if isinstance(layer, nn.Conv2d) else None
        self.bias = layer.bias
        self.values = nn.Buffer(int8.values if self.window else int8.values.T)  # as Conv and MatMul read them
        self.scale = nn.Buffer((int8.scale / STEP).clamp_min(LEAST_SCALE).to(dtype))
        self.zeros = nn.Buffer(int8.values.new_zeros(len(int8.scale)))
        self.gain = nn.Buffer(self._by_channel(int8.gain * (STEP if self.static else 1)).to(dtype))
        self.step = nn.Buffer(torch.tensor(STEP, dtype=dtype))
        self.zero = nn.Buffer(int8.values.new_zeros(()))
        if not (self.scale.isfinite().all() and self.gain.isfinite().all()):
            raise OneDiffError(f"The scales of {name} do not fit {dtype}. Export with --dtype float32.")

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.gain
        if self.static:
            return self._quantized_op(x, self.bias)
        absmax = x.abs().amax(self._range_dims(), keepdim=True).clamp_min(torch.finfo(x.dtype).tiny)
        y = self._quantized_op(x / absmax * (127 * STEP), None) * (absmax / 127)
        return y if self.bias is None else y + self._by_channel(self.bias)

    def _quantized_op(self, x: Tensor, bias: Tensor | None) -> Tensor:
        rounded = _node("QuantizeLinear", x, self.step, self.zero, dtype=self.zero.dtype)
        x = _node("DequantizeLinear", rounded, self.step, self.zero, dtype=x.dtype)
        axis = 0 if self.window else 1  # of the output channels
        weight = _node("DequantizeLinear", self.values, self.scale, self.zeros, dtype=x.dtype, axis=axis)
        if self.window:
            return F.conv2d(x, weight, bias, *self.window)
        # ONNX Runtime would give a float32 MatMul to an int8 kernel, which takes no FP8 and saturates without VNNI.
        y = torch.einsum("...i,io->...o", x, weight) if x.dtype == torch.float32 else x @ weight
        return y if bias is None else y + bias

    def _range_dims(self) -> tuple[int, ...]:
        """As in dynamic quantization: a token's channels, or the whole sample where a convolution mixes pixels."""
        if not self.window:
            return (-1,)
        stride, padding, _ = self.window
        return (1,) if is_pointwise(self.values.shape, stride, padding) else (1, 2, 3)

    def _by_channel(self, vector: Tensor) -> Tensor:
        return along(vector, 1, self.values)


def _node(op: str, x: Tensor, scale: Tensor, zero: Tensor, dtype: torch.dtype, **attributes: Any) -> Tensor:
    return torch.onnx.ops.symbolic(op, (x, scale, zero), attributes, dtype=dtype, shape=x.shape, version=OPSET)
