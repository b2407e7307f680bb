"""The 8-bit operands of a W8A8 layer: its weight, and the activation that is quantized for it."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from onediff_sd.errors import OneDiffError
from onediff_sd.kernels.jit.gpu import gpu_of
from onediff_sd.kernels.jit.language import ON_GPU, Value, constexpr, jit, tl

FP8 = torch.float8_e4m3fn
FP8_MAX = 448
MIN_SCALE = 1e-30  # so that zeros divide by something
KERNEL_MIN_SCALE = constexpr(MIN_SCALE)
NOISE_SEED = 0x5D1F0C8B  # not one that weights are likely to have been drawn with


@dataclass(eq=False)
class Int8Weight:
    """The weight `values * scale[output channel] * gain[input channel]` of a Linear or a Conv2d.

    The layer's input is multiplied by `gain` before it is quantized, which undoes SmoothQuant's factors
    in `values`. A static layer's gain also brings the input into ±127; a dynamic layer measures the
    range at run time. FP8 has the same scales, so it has room up to 448 to spare.
    """

    values: Tensor  # int8 or FP8, in the float weight's shape
    scale: Tensor  # float32
    gain: Tensor  # float32
    static: bool
    input_means: Tensor | None = None  # on the CPU; no kernel reads them, but new floats are rounded by them too
    # The sum of each filter's values, in int32, if the layer's input has a zero point. That of a dynamic
    # int8 convolution wider than 1x1 has: it mostly follows a SiLU, which hardly goes below zero.
    sums: Tensor | None = field(init=False)

    def __post_init__(self) -> None:
        asymmetric = not self.static and self.values.dtype == torch.int8 and self.values.shape[2:].numel() > 1
        self.sums = self.values.sum((1, 2, 3), dtype=torch.int32) if asymmetric else None

    @classmethod
    def from_float(cls, weight: Tensor, gain: Tensor, static: bool, dtype: torch.dtype = torch.int8) -> Int8Weight:
        smoothed = weight.float() / along(gain, 1, weight)
        top = 128 if dtype == FP8 else 127  # a value of the format, so that rounding again changes nothing
        scale = (smoothed.abs().flatten(1).amax(1) / top).clamp_min(MIN_SCALE)
        return cls(rounded(smoothed / along(scale, 0, weight), dtype), scale, gain, static)

    def clone(self, device: torch.device | str | None = None) -> Int8Weight:
        twin = copy.copy(self)  # `replace` would add the sums up again, which takes a CPU longer than the move
        twin.values = self.values.to(device, copy=True)
        twin.scale = self.scale.to(device, copy=True)
        twin.gain = self.gain.to(device)
        twin.sums = None if self.sums is None else self.sums.to(device, copy=True)
        return twin

    def copy_(self, other: Int8Weight) -> None:
        """Take the values and scales of a weight with the same gain, in place. Write them in no other way."""
        self.values.copy_(other.values)
        self.scale.copy_(other.scale)
        self.update_sums()

    def update_sums(self) -> None:
        if self.sums is not None:
            torch.sum(self.values, (1, 2, 3), dtype=torch.int32, out=self.sums)

    def tensors(self) -> list[Tensor]:
        """All that the kernels read."""
        return [self.values, self.scale, self.gain, *([] if self.sums is None else [self.sums])]

    def dequantize(self) -> Tensor:
        return self.values.float() * along(self.scale, 0, self.values) * along(self.gain, 1, self.values)

    def plus(self, delta: Tensor) -> Int8Weight:
        """A new weight with `delta` added. Rounding to nearest would drop most of a small one; this is unbiased."""
        steps = torch.addcdiv(self.values.float(), delta / along(self.gain, 1, delta), along(self.scale, 0, delta))
        limit = FP8_MAX if self.values.dtype == FP8 else 127
        widening = torch.linalg.vector_norm(steps.flatten(1), torch.inf, 1).div_(limit).clamp_min_(1)
        seeded = torch.Generator(delta.device).manual_seed(NOISE_SEED)
        noise = torch.rand(delta.shape, generator=seeded, device=delta.device, dtype=torch.float32)
        if self.values.dtype == FP8:
            steps /= along(widening, 0, delta)
            spacing = torch.exp2(torch.frexp(steps).exponent.clamp_min(-5) - 4.0)  # three bits of mantissa
            steps = noise.addcdiv_(steps, spacing).floor_().mul_(spacing).clamp_(-FP8_MAX, FP8_MAX)
        else:
            steps = noise.addcdiv_(steps, along(widening, 0, delta)).floor_().clamp_(-128, 127)
        return Int8Weight(steps.to(self.values.dtype), self.scale * widening, self.gain, self.static)


@dataclass(frozen=True)
class Quantized:
    """An activation times one `Int8Weight`'s gain, as `(values - zero) * scale`.

    With a zero point, the zeros that a convolution pads with are not 0 in `values`. So they are stored:
    `values` has a border of `padding` pixels, and the convolution adds none.
    """

    values: Tensor  # in the weight's format
    scale: Tensor | None  # float32, one for each of so many equal runs of rows; None if static
    dtype: torch.dtype  # of the floats that it stands for
    zero: Tensor | None = None  # int32, one for each scale
    padding: int = 0

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def device(self) -> torch.device:
        return self.values.device

    def reshape(self, shape: list[int]) -> Quantized:
        return replace(self, values=self.values.reshape(shape))

    def centered(self) -> Tensor:
        """`values - zero`, in float32."""
        steps = self.values.float()
        return steps if self.zero is None else steps - along(self.zero, 0, steps)

    def dequantize(self) -> Tensor:
        return times_runs(self.centered(), self.scale)


Activation = Tensor | Quantized
Weight = Tensor | Int8Weight


def along(vector: Tensor, axis: int, like: Tensor) -> Tensor:
    """`vector` shaped to broadcast along one axis of `like`."""
    return vector.view(-1, *[1] * (like.ndim - axis - 1))


def times_runs(x: Tensor, scale: Tensor | None) -> Tensor:
    """Each of so many equal runs of `x`, times its scale."""
    return x if scale is None else (x.reshape(len(scale), -1) * scale[:, None]).reshape(x.shape)


def values_of(operand: Activation | Weight) -> Tensor:
    return operand if isinstance(operand, Tensor) else operand.values


def scale_of(operand: Activation | Weight) -> Tensor | None:
    return None if isinstance(operand, Tensor) else operand.scale


def check_format(dtype: torch.dtype, device: torch.device) -> None:
    if dtype == FP8 and device.type == "cuda" and not torch.version.hip and gpu_of(device).capability < 89:
        name = torch.cuda.get_device_name(device)
        raise OneDiffError(f"FP8 needs an Ada or Hopper GPU or a later one, and this is a {name}. Use int8.")


def rounded(steps: Tensor, dtype: torch.dtype) -> Tensor:
    return (steps.clamp(-FP8_MAX, FP8_MAX) if dtype == FP8 else steps.round().clamp(-127, 127)).to(dtype)


@jit
def larger(a: Value, b: Value) -> Value:
    """Unlike `tl.maximum`, it keeps a NaN. Integers cannot hold one, so their scale must."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@jit
def peak_of(x: Value, axis: tl.constexpr = None) -> Value:
    """The largest value, or zero if that is larger.

    `tl.max` skips a NaN among floats, but by their bits it is the largest. A warp also reduces integers in one step.
    """
    if not ON_GPU:
        x = tl.where(x == x, x, float("nan"))  # a GPU computes only positive NaNs
    return tl.maximum(tl.max(x.to(tl.int32, bitcast=True), axis), 0).to(tl.float32, bitcast=True)


@jit
def nearest_integer(x: Value) -> Value:
    """Adding 1.5 * 2**23 leaves it in the low bits, at a fraction of a conversion's cost."""
    return (x + 12582912.0).to(tl.int32, bitcast=True)


@jit
def rounded_for(out: Value, x: Value, CLAMP: tl.constexpr = True) -> Value:
    """`x` in the type that `out` points to. What was scaled by its own range needs no clamp."""
    if out.dtype.element_ty == tl.int8:
        x = nearest_integer(tl.minimum(tl.maximum(x, -127.0), 127.0) if CLAMP else x)
    elif out.dtype.element_ty == tl.float8e4nv and CLAMP:
        x = tl.minimum(tl.maximum(x, -448.0), 448.0)
    return x.to(out.dtype.element_ty)


@jit
def rounded_rows(x: Value) -> Value:
    """Each row of float32 in int8, to its own range, and the rows' scales as a column."""
    step = larger(peak_of(tl.abs(x), 1) / 127, KERNEL_MIN_SCALE)[:, None]
    return nearest_integer(x * (1 / step)).to(tl.int8), step
