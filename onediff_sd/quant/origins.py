"""What kind of op a tensor last came from, worked out one torch function at a time."""

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from onediff_sd.utils.types import Args, Kwargs

DEVIATIONS = 4  # how far a normalized channel is taken to reach from its mean
ACTIVATION_FLOOR = -0.28  # SiLU's least value; the others stay above it

ATTENTIONS = re.compile(r"attention|attn|fmha|flash|^(matmul|bmm|baddbmm|einsum)$")
NORMS = ("group_norm", "layer_norm", "rms_norm", "normalize")
ACTIVATIONS = ("gelu", "silu", "sigmoid", "relu", "leaky_relu", "mish")
PRODUCTS = ("mul", "imul", "rmul", "div", "truediv", "itruediv")
# These take only a type or a shape from their other tensors, or from all of them.
CASTS = ("to", "type_as", "expand_as", "view_as", "reshape_as")
FACTORIES = re.compile(r"^new_|_like$")


class Kind(enum.IntEnum):
    """A sum or a concatenation has the least of its operands' kinds, and a product the greatest."""

    RAW = enum.auto()  # a model's input, a layer's output, or the residual stream
    ACTIVATION = enum.auto()
    NORM = enum.auto()
    ATTENTION = enum.auto()
    DEVIATION = enum.auto()  # a square root, by which a norm that is written out divides


@dataclass(frozen=True)
class Origin:
    kind: Kind = Kind.RAW
    from_image: bool = False  # it depends on the image, unlike the text and the timestep
    layer: str | None = None  # the last that it passed through
    bounds: Tensor | None = None  # [2, channels]: the least and greatest values that a norm's parameters suggest


def origin_of_result(op: str, operands: Sequence[Origin], args: Args, kwargs: Kwargs) -> Origin:
    """`operands` are those of the tensors among `args` and `kwargs`, in order. There is at least one."""
    if FACTORIES.search(op):
        return Origin()
    if op in CASTS:
        return operands[0]
    if op in NORMS:
        from_image = operands[0].from_image or (op == "group_norm" and args[0].ndim > 3)
        return Origin(Kind.NORM, from_image, operands[0].layer, _norm_bounds(args, kwargs))

    # What does not come from the image only modulates what does.
    operands = [operand for operand in operands if operand.from_image] or _not_raw(operands)
    first = operands[0]
    if ATTENTIONS.search(op):
        return Origin(Kind.ATTENTION, first.from_image)
    if op in ("linear", "conv1d", "conv2d", "conv3d"):
        return Origin(Kind.RAW, first.from_image)
    if op in ("sqrt", "rsqrt"):
        return replace(first, kind=Kind.DEVIATION)
    if op in ACTIVATIONS:
        bounds = None if first.bounds is None else first.bounds.clamp_min(ACTIVATION_FLOOR)
        return replace(first, kind=max(first.kind, Kind.ACTIVATION), bounds=bounds)
    if op in PRODUCTS:
        greatest = max(operands, key=lambda operand: operand.kind)
        return replace(greatest, kind=Kind.NORM) if greatest.kind is Kind.DEVIATION else greatest
    return min(operands, key=lambda operand: operand.kind)


def _not_raw(operands: Sequence[Origin]) -> Sequence[Origin]:
    """Off the image's stream nothing tells a modulation from a residual, so a norm is taken to last."""
    return [operand for operand in operands if operand.kind > Kind.ACTIVATION] or operands


def _norm_bounds(args: Args, kwargs: Kwargs) -> Tensor | None:
    """Each norm takes its input, a shape or a number of groups, and then its weight and its bias, if any."""
    given = dict(zip(("weight", "bias"), args[2:])) | kwargs
    weight = given.get("weight")
    bias = given.get("bias")
    if not isinstance(weight, Tensor):
        return None
    reach = DEVIATIONS * weight.detach().flatten().float().abs()
    center = bias.detach().flatten().float() if isinstance(bias, Tensor) else torch.zeros_like(reach)
    return torch.stack([center - reach, center + reach])
