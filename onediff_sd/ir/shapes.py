"""Output shapes of the heavy ops.

PyTorch's own rules trace a decomposition or pick a library's algorithm, which is slow, differs between devices and
guards on sizes that make no difference to us.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._ops import OpOverload

aten = torch.ops.aten

Size = int | torch.SymInt
Pair = int | Sequence[int]  # down and across, or one number for both


def _equal(size: object, expected: object, what: str) -> None:
    if size != expected:
        raise ValueError(f"expected {expected} {what}, got {size}")


def _same_dtype(input: Tensor, weight: Tensor) -> None:
    if input.dtype != weight.dtype:
        raise TypeError(f"the input is {input.dtype} but the weight is {weight.dtype}")


def _linear(input: Tensor, weight: Tensor, **_: object) -> Sequence[Size]:
    _same_dtype(input, weight)
    _equal(input.shape[-1], weight.shape[-1], "features")
    return [*input.shape[:-1], *weight.shape[:-1]]


def _conv2d(
    input: Tensor, weight: Tensor, stride: Pair, padding: Pair, dilation: Pair, groups: int, **_: object
) -> Sequence[Size]:
    _same_dtype(input, weight)
    _equal(input.shape[-3], weight.shape[1] * groups, "channels")
    sides = zip(input.shape[-2:], weight.shape[2:], pair(stride), pair(padding), pair(dilation))
    return [*input.shape[:-3], weight.shape[0], *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in sides)]


def _group_norm(input: Tensor, weight: Tensor | None, **_: object) -> Sequence[Size]:
    if weight is not None:
        _equal(input.shape[1], weight.shape[0], "channels")
    return list(input.shape)


def _layer_norm(input: Tensor, normalized_shape: list[Size], **_: object) -> Sequence[Size]:
    _equal(list(input.shape[-len(normalized_shape) :]), normalized_shape, "as the last axes")
    return list(input.shape)


def _attention(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool, **_: object) -> Sequence[Size]:
    batch = query.shape[:-2] if enable_gqa else torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    return [*batch, query.shape[-2], value.shape[-1]]


def _upsample(input: Tensor, output_size: Sequence[Size] | None, scale_factors: Sequence[float]) -> Sequence[Size]:
    if output_size is None:
        sides = zip(input.shape[2:], scale_factors)
        output_size = [n * int(f) if f == int(f) else torch.sym_int(n * f) for n, f in sides]
    return [*input.shape[:2], *output_size]


def pair(value: Pair) -> list[int]:
    return [value, value] if isinstance(value, int) else list(value) * (2 // len(value))


def square(rank: int, stride: Pair, padding: Pair | str, dilation: Pair, groups: int) -> tuple[int, int] | None:
    """The one stride and padding of a convolution that our ops can take. None for any other."""
    if rank != 4 or groups != 1 or isinstance(padding, str) or pair(dilation) != [1, 1]:
        return None
    down, across = pair(stride)
    above, beside = pair(padding)
    return (down, above) if (down, above) == (across, beside) else None


def is_pointwise(weight_shape: Sequence[int], stride: Pair, padding: Pair) -> bool:
    """Whether a convolution reads each pixel alone, and so is a linear layer on its channels."""
    return (list(weight_shape[2:]), pair(stride), pair(padding)) == ([1, 1], [1, 1], [0, 0])


RULES: dict[OpOverload, Callable[..., Sequence[Size]]] = {
    aten.linear.default: _linear,
    aten.conv2d.default: _conv2d,
    aten.group_norm.default: _group_norm,
    aten.layer_norm.default: _layer_norm,
    aten.scaled_dot_product_attention.default: _attention,
    aten.upsample_nearest2d.vec: _upsample,
}
