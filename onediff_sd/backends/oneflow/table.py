"""ATen's ops in OneFlow's. Each function takes its op's arguments in the schema's order, defaults included."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import oneflow as flow
import oneflow.nn.functional as F
import torch

from onediff_sd.backends.oneflow.tensors import DTYPES, TORCH_DTYPES, flow_dtype
from onediff_sd.ir.shapes import pair
from onediff_sd.kernels.int8 import FP8

Tensor: TypeAlias = flow.Tensor
Op: TypeAlias = Callable[..., flow.Tensor]


class Indexed(NamedTuple):
    """OneFlow ends the process at an index out of range, so indices are clamped, and counted for the caller."""

    values: Tensor
    out_of_range: Tensor


def _promoted(x: Tensor, y: Any, at_least: float = False) -> tuple[Tensor, Tensor | float]:
    """A tensor, and a tensor or number, in the type that PyTorch would compute in. OneFlow's rules differ.

    `at_least` is a number of the lowest kind allowed: False for any, 0 for integers, 1.0 for floats.
    """
    common = torch.result_type(_meta(x), _meta(y))
    common = torch.result_type(torch.empty(1, dtype=common, device="meta"), at_least)
    dtype = DTYPES[common]
    if flow.is_tensor(y):
        y = y.to(dtype)
    return x.to(dtype), y


def _meta(value: Any) -> Any:
    """A stand-in for PyTorch's rules of promotion, which look at the dtype and the rank."""
    if not flow.is_tensor(value):
        return value
    return torch.empty([1] * value.ndim, dtype=TORCH_DTYPES[value.dtype], device="meta")


def _unary(function: Op) -> Op:
    return lambda x: function(_promoted(x, 1.0)[0])


def _binary(function: Op, at_least: float = False) -> Op:
    def translated(x: Tensor, y: Tensor | float, alpha: float = 1) -> Tensor:
        x, y = _promoted(x, y, at_least)
        if x.dtype != flow.bool:
            return function(x, y if alpha == 1 else y * alpha)
        return function(*_promoted(x, y, at_least=0)).to(flow.bool)

    return translated


def _compared(function: Op) -> Op:
    def translated(x: Tensor, y: Tensor | float) -> Tensor:
        x, y = _promoted(x, y, at_least=0)
        if not flow.is_tensor(y):
            y = flow.tensor(y, dtype=x.dtype, device=x.device)
        return function(x, y)

    return translated


def _clamp(x: Tensor, low: float | None, high: float | None) -> Tensor:
    x, _ = _promoted(x, low or 0)
    x, _ = _promoted(x, high or 0)
    return x.clamp(low, high)


def _to(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype == FP8:  # OneFlow has no such type, so these stay floats with three bits of mantissa
        spacing = flow.pow(2.0, x.abs().clamp(min=2.0**-6).log2().floor() - 3)
        return (x / spacing).round() * spacing
    return x if dtype is None else x.to(flow_dtype(dtype, x.is_cuda))


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype == flow.float16 else x


def _along_axes(function: Op) -> Op:
    """PyTorch lets these name a scalar's axis, at which OneFlow ends the process."""

    def translated(x: Tensor, *args: object) -> Tensor:
        if x.ndim == 0:
            return function(x.reshape(1), *args).reshape(())
        return function(x, *args)

    return translated


def _reduced(function: Op) -> Op:
    def translated(x: Tensor, dim: list[int] | None, keepdim: bool, dtype: torch.dtype | None = None) -> Tensor:
        return function(_to(x, dtype), dim=dim or list(range(x.ndim)), keepdim=keepdim)

    return _along_axes(translated)


def _cat(tensors: list[Tensor], dim: int) -> Tensor:
    dtypes = [TORCH_DTYPES[x.dtype] for x in tensors]
    dtype = DTYPES[functools.reduce(torch.promote_types, dtypes)]
    return flow.cat([x.to(dtype) for x in tensors], dim)


def _slice(x: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    bounds = [(0, size, 1) for size in x.shape]
    bounds[dim] = slice(start, end, step).indices(x.shape[dim])
    return x[tuple(slice(*bound) for bound in bounds)]


def _select(x: Tensor, dim: int, index: int) -> Tensor:
    index = range(x.shape[dim])[index]
    return _slice(x, dim, index, index + 1, 1).squeeze(dim)


def _split(x: Tensor, size: int, dim: int) -> list[Tensor]:
    return [_slice(x, dim, start, start + size, 1) for start in range(0, x.shape[dim], size)]


def _gathered(rows: Tensor, index: Tensor, first: int = 0) -> Indexed:
    safe = index.clamp(first, len(rows) - 1)
    out_of_range = (safe != index).float().sum()
    safe = safe + (safe < 0).to(safe.dtype) * len(rows)  # negative ones count from the end
    values = flow._C.gather(rows, safe.reshape(-1), 0)
    return Indexed(values.reshape(*index.shape, *rows.shape[1:]), out_of_range)


def _index(x: Tensor, indices: list[Tensor]) -> Indexed:
    if any(index is None or index.dtype not in (flow.int32, flow.int64) for index in indices):
        raise NotImplementedError("only integers that index the first axes are translated")
    # The indexed axes are flattened into one, and the indices into offsets along it.
    offsets = 0
    out_of_range = 0
    for index, size in zip(indices, x.shape):
        found = _gathered(flow.arange(size, device=x.device), index, -size)
        offsets = offsets * size + found.values
        out_of_range = out_of_range + found.out_of_range
    rows = x.reshape(-1, *x.shape[len(indices) :])
    return Indexed(_gathered(rows, offsets).values, out_of_range)


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    width = x.shape[-1]
    y = flow.matmul(x.reshape(-1, width), weight.reshape(-1, width), transpose_b=True)
    if bias is not None:
        y = y + bias
    return y.reshape(*x.shape[:-1], *weight.shape[:-1])


def _conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    batched = x.reshape(-1, *x.shape[-3:])
    y = F.conv2d(batched, weight, bias, pair(stride), pair(padding), pair(dilation), groups)
    return y.reshape(*x.shape[:-3], *y.shape[1:])


def _normalized(x: Tensor, width: int, weight: Tensor, bias: Tensor, eps: float, trailing: int = 0) -> Tensor:
    """Spelled out, since OneFlow's own norms have no code for a CPU."""
    y = _wide(x).reshape(-1, width)
    y = y - y.mean(1, keepdim=True)
    y = (y * flow.rsqrt(y.square().mean(1, keepdim=True) + eps)).reshape(x.shape)
    for function, term in ((operator.mul, weight), (operator.add, bias)):
        if term is not None:
            y = function(y, term.to(y.dtype).reshape(*term.shape, *[1] * trailing))
    return y.to(x.dtype)


def _group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, _: bool) -> Tensor:
    return _normalized(x, math.prod(x.shape[1:]) // groups, weight, bias, eps, trailing=x.ndim - 2)


def _layer_norm(x: Tensor, shape: list[int], weight: Tensor, bias: Tensor, eps: float, _: bool) -> Tensor:
    return _normalized(x, math.prod(shape), weight, bias, eps)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    if dropout or grouped:
        raise NotImplementedError("dropout and grouped queries are not translated")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = flow.matmul(_wide(query) * scale, _wide(key), transpose_b=True)
    if causal:
        rows = flow.arange(scores.shape[-2], device=query.device)
        columns = flow.arange(scores.shape[-1], device=query.device)
        mask = columns.unsqueeze(0) <= rows.unsqueeze(1)
    if mask is None:
        return flow.matmul(flow.softmax(scores, -1).to(value.dtype), value)
    mask = mask.to(scores.dtype).log() if mask.dtype == flow.bool else mask.to(scores.dtype)
    attends = (mask > -math.inf).any(-1, keepdim=True)  # a row that is all masked gives zeros
    weights = flow.softmax(scores + flow.where(attends, mask, 0.0), -1) * attends.to(scores.dtype)
    return flow.matmul(weights.to(value.dtype), value)


def _upsample(x: Tensor, size: list[int] | None, factors: list[float] | None) -> Tensor:
    """PyTorch says which rows and columns to take, since OneFlow rounds their positions otherwise."""
    for axis in (0, 1):
        positions = torch.arange(x.shape[2 + axis], dtype=torch.float32, device="cpu").view(1, 1, -1, 1)
        taken = torch.ops.aten.upsample_nearest2d.vec(
            positions, size and [size[axis], 1], factors and [factors[axis], 1]
        )
        x = flow._C.gather(x, flow.tensor(taken.long().view(-1).tolist(), device=x.device), 2 + axis)
    return x


def _pad(x: Tensor, sides: list[int], mode: str, value: float | None) -> Tensor:
    if mode != "constant" or min(sides) < 0:
        raise NotImplementedError("only padding with a constant is translated")
    return F.pad(x, sides, value=value or 0)


# By an op's name, or by its packet's where all overloads take the same arguments.
TABLE: dict[str, Op] = {
    **{name: _unary(getattr(flow, name)) for name in ("cos", "exp", "rsqrt", "sigmoid", "silu", "sin", "sqrt", "tanh")},
    **{name: _compared(getattr(operator, name)) for name in ("eq", "ge", "gt", "le", "lt", "ne")},
    "abs": flow.abs,
    "add": _binary(operator.add),
    "amax": _reduced(flow.amax),
    "argmax": _along_axes(lambda x, dim, keepdim: flow.argmax(x, dim, keepdim).to(flow.int64)),
    "cat": _cat,
    "chunk": lambda x, chunks, dim: _split(x, math.ceil(x.shape[dim] / chunks), dim),
    "clamp.default": _clamp,
    "clamp_min.default": lambda x, low: _promoted(x, low)[0].clamp(min=low),
    "concat": _cat,
    "conv2d.default": _conv2d,
    "div.Tensor": _binary(operator.truediv, 1.0),
    "embedding": lambda rows, index, *_: _gathered(rows, index),
    "expand": lambda x, size, _: x.expand(*size) if size else x,
    "flatten.using_ints": lambda x, first, last: flow.flatten(x, first, last) if x.ndim else x.reshape(1),
    "gelu": lambda x, approximate: flow.gelu(x, approximate=approximate),
    "group_norm": _group_norm,
    "index.Tensor": _index,
    "layer_norm": _layer_norm,
    "linear": _linear,
    "matmul": flow.matmul,
    "mean.dim": _reduced(flow.mean),
    "mul": _binary(operator.mul),
    "neg": flow.neg,
    "pad": _pad,
    "permute": lambda x, order: x.permute(order) if order else x,
    "relu": flow.relu,
    "repeat": lambda x, times: flow.repeat(x if x.ndim else x.reshape(1), times) if times else x,
    "reshape": flow.reshape,
    "round.default": flow.round,
    "rsub": lambda x, y, alpha: _binary(operator.add)(_binary(operator.mul)(x, -alpha), y),
    "scaled_dot_product_attention": _attention,
    "select.int": _select,
    "slice.Tensor": _slice,
    "softmax.int": _along_axes(lambda x, dim, dtype: flow.softmax(_to(x, dtype), dim)),
    "split.Tensor": _split,
    "squeeze.dim": _along_axes(flow.squeeze),
    "sub": _binary(operator.sub),
    "to.device": lambda x, _, dtype, *rest: _to(x, dtype),
    "to.dtype": lambda x, dtype, *_: _to(x, dtype),
    "to.dtype_layout": lambda x, dtype, *_: _to(x, dtype),
    "transpose.int": _along_axes(flow.transpose),
    "type_as": lambda x, other: x.to(other.dtype),
    "unsqueeze": flow.unsqueeze,
    "upsample_nearest2d.vec": _upsample,
}


def translation_of(op: Any) -> Any:
    """None for an op outside the table."""
    if op is operator.getitem:
        return op
    if op.namespace != "aten":
        return None
    return TABLE.get(op.__name__) or TABLE.get(op.overloadpacket.__name__)
