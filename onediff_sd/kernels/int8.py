"""The 8-bit operands: a layer's weight, and the activation made for it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from onediff_sd.errors import OneDiffError
from onediff_sd.kernels.jit.launch import Value, gpu_of

FP8 = torch.float8_e4m3fn
TINY = tl.constexpr(1e-30)  # the least scale, so that zeros divide by something
NOISE_SEED = 0x5D1F0C8B  # not one that weights are likely to have been drawn with


@dataclass(eq=False)
class Int8Weight:
    """The weight `values * scale[output channel] * gain[input channel]` of a Linear or a Conv2d.

    The layer's input is multiplied by `gain` before it is rounded, which undoes the smoothing in `values`. A static
    layer's gain also brings the input into ±127; any other layer then measures the range at run time. FP8 has
    the same scales, so it has room up to 448 to spare.
    """

    values: Tensor  # int8 or FP8, in the float weight's shape
    scale: Tensor  # float32
    gain: Tensor  # float32
    static: bool

    @classmethod
    def from_float(cls, weight: Tensor, gain: Tensor, static: bool, dtype: torch.dtype = torch.int8) -> "Int8Weight":
        smoothed = weight.float() / along(gain, 1, weight)
        top = 128 if dtype == FP8 else 127  # a value of the format, so that rounding again changes nothing
        scale = (smoothed.abs().flatten(1).amax(1) / top).clamp_min(TINY.value)
        return cls(rounded(smoothed / along(scale, 0, weight), dtype), scale, gain, static)

    def clone(self, device: torch.device | str | None = None) -> "Int8Weight":
        values = self.values.to(device, copy=True)
        return replace(self, values=values, scale=self.scale.to(device, copy=True), gain=self.gain.to(device))

    def copy_(self, other: "Int8Weight") -> None:
        """Take the values and scales of a weight with the same gain, in place. Write them in no other way."""
        self.values.copy_(other.values)
        self.scale.copy_(other.scale)

    def dequantize(self) -> Tensor:
        return self.values.float() * along(self.scale, 0, self.values) * along(self.gain, 1, self.values)

    def plus(self, delta: Tensor) -> "Int8Weight":
        """A new weight with `delta` added. Rounding to nearest would drop most of a small one; this is unbiased."""
        steps = torch.addcdiv(self.values.float(), delta / along(self.gain, 1, delta), along(self.scale, 0, delta))
        limit = 448 if self.values.dtype == FP8 else 127
        widening = torch.linalg.vector_norm(steps.flatten(1), torch.inf, 1).div_(limit).clamp_min_(1)
        seeded = torch.Generator(delta.device).manual_seed(NOISE_SEED)
        noise = torch.rand(delta.shape, generator=seeded, device=delta.device, dtype=torch.float32)
        if self.values.dtype == FP8:
            steps /= along(widening, 0, delta)
            spacing = torch.exp2(torch.frexp(steps).exponent.clamp_min(-5) - 4.0)  # three bits of mantissa
            steps = noise.addcdiv_(steps, spacing).floor_().mul_(spacing).clamp_(-448, 448)
        else:
            steps = noise.addcdiv_(steps, along(widening, 0, delta)).floor_().clamp_(-128, 127)
        return Int8Weight(steps.to(self.values.dtype), self.scale * widening, self.gain, self.static)


@dataclass(frozen=True)
class Quantized:
    """An activation rounded for one `Int8Weight`."""

    values: Tensor  # in the weight's format
    scale: Tensor | None  # measured at run time: one for each of so many equal runs of rows
    dtype: torch.dtype  # of the floats it stands for

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def device(self) -> torch.device:
        return self.values.device

    def reshape(self, shape: Any) -> "Quantized":
        return replace(self, values=self.values.reshape(shape))


def along(vector: Tensor, axis: int, like: Tensor) -> Tensor:
    """`vector` shaped to broadcast along one axis of `like`."""
    return vector.view(-1, *[1] * (like.ndim - axis - 1))


def values_of(operand: Tensor | Int8Weight | Quantized) -> Tensor:
    return operand if isinstance(operand, Tensor) else operand.values


def scale_of(operand: Tensor | Int8Weight | Quantized) -> Tensor | None:
    return None if isinstance(operand, Tensor) else operand.scale


def check_format(dtype: torch.dtype, device: torch.device) -> None:
    if dtype == FP8 and device.type == "cuda" and gpu_of(device).capability < 89:
        name = torch.cuda.get_device_name(device)
        raise OneDiffError(f"FP8 needs an Ada or Hopper GPU or a later one, and this is a {name}. Use int8.")


def rounded(steps: Tensor, dtype: torch.dtype) -> Tensor:
    return (steps.clamp(-448, 448) if dtype == FP8 else steps.round().clamp(-127, 127)).to(dtype)


@triton.jit
def rounded_for(out: Value, x: Value) -> Value:
    """`x` in the type that `out` points to."""
    if out.dtype.element_ty == tl.int8:
        # Adding 1.5 * 2**23 leaves the nearest integer in the low bits, at a fraction of a conversion's cost.
        x = (tl.minimum(tl.maximum(x, -127.0), 127.0) + 12582912.0).to(tl.int32, bitcast=True)
    elif out.dtype.element_ty == tl.float8e4nv:
        x = tl.minimum(tl.maximum(x, -448.0), 448.0)
    return x.to(out.dtype.element_ty)
