"""Finds ATen's layers: linear, conv2d, group_norm, layer_norm, rms_norm, unmasked attention and nearest upsampling.

Leaves our ops, between permutations that put the channels last and back.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import fx

from onediff_sd.ir.graph import by_name
from onediff_sd.ir.rewrite import aten, insert, names_of, permuted, shape_of, slot
from onediff_sd.ir.shapes import is_pointwise, square
from onediff_sd.kernels.attention import attention
from onediff_sd.kernels.conv2d import conv2d
from onediff_sd.kernels.group_norm import MAX_GROUP_WIDTH, group_norm
from onediff_sd.kernels.jit.gpu import KERNEL_DTYPES
from onediff_sd.kernels.layer_norm import MAX_CHANNELS, layer_norm
from onediff_sd.kernels.linear import linear
from onediff_sd.kernels.upsample import upsample


def lower_layers(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        rule = RULES.get(node.target)
        if rule and all("shape" in x.meta for x in node.all_input_nodes if x.op != "placeholder"):
            arguments = by_name(node.target, node.args, node.kwargs)
            suits = node.meta["dtype"].is_floating_point and node.meta["dtype"].itemsize <= 4
            if suits and (lowered := rule(node, **arguments)):
                node.replace_all_uses_with(lowered)


def _stored(weight: fx.Node) -> fx.Node:
    return slot(weight, names_of(weight), shape_of(weight)) if names_of(weight) else weight


def _channels_last(node: fx.Node, op: Callable[..., object], x: fx.Node, **kwargs: object) -> fx.Node:
    batch, channels, *sides = shape_of(node)
    last = len(sides) + 1
    x = permuted(node, x, [0, *range(2, last + 1), 1])
    return permuted(node, insert(node, op, x, shape=(batch, *sides, channels), **kwargs), [0, last, *range(1, last)])


def _linear(node: fx.Node, input: fx.Node, weight: fx.Node, bias: fx.Node | None) -> fx.Node | None:
    if len(shape_of(weight)) != 2 or (bias and shape_of(bias) != shape_of(weight)[:1]):
        return None
    return insert(node, linear, input, weight=_stored(weight), bias=bias)


def _conv2d(node: fx.Node, input: fx.Node, weight: fx.Node, bias: fx.Node | None, **geometry: Any) -> fx.Node | None:
    if (steps := square(len(shape_of(input)), **geometry)) is None:
        return None
    if is_pointwise(shape_of(weight), *steps):
        return _channels_last(node, linear, input, weight=_stored(weight), bias=bias)
    return _channels_last(node, conv2d, input, weight=_stored(weight), bias=bias, stride=steps[0], padding=steps[1])


def _group_norm(
    node: fx.Node,
    input: fx.Node,
    num_groups: int,
    weight: fx.Node | None,
    bias: fx.Node | None,
    eps: float,
    **_: object,
) -> fx.Node | None:
    if weight and bias and len(shape_of(node)) > 2 and shape_of(weight)[0] in range(num_groups * MAX_GROUP_WIDTH + 1):
        return _channels_last(node, group_norm, input, groups=num_groups, weight=weight, bias=bias, eps=eps)
    return None


def _layer_norm(
    node: fx.Node,
    input: fx.Node,
    normalized_shape: list[int],
    weight: fx.Node | None,
    bias: fx.Node | None,
    eps: float,
    **_: object,
) -> fx.Node | None:
    plain = isinstance(eps, float) and all(row.meta["dtype"] in KERNEL_DTYPES for row in (weight, bias) if row)
    if plain and len(normalized_shape) == 1 and shape_of(node)[-1] in range(MAX_CHANNELS + 1):
        centered = node.target is aten.layer_norm.default
        return insert(node, layer_norm, input, weight=weight, bias=bias, eps=eps, centered=centered)
    return None


def _attention(
    node: fx.Node, query: fx.Node, key: fx.Node, value: fx.Node, scale: float | None, **options: object
) -> fx.Node | None:
    plain = not any(options.values()) and all(len(shape_of(x)) == 4 for x in (query, key, value))
    return insert(node, attention, query, key=key, value=value, scale=scale) if plain else None


def _upsample(
    node: fx.Node, input: fx.Node, output_size: list[int] | None, scale_factors: list[float] | None
) -> fx.Node | None:
    return _channels_last(node, upsample, input, size=output_size) if output_size or scale_factors == [2, 2] else None


RULES: dict[object, Callable[..., fx.Node | None]] = {
    aten.linear.default: _linear,
    aten.conv2d.default: _conv2d,
    aten.group_norm.default: _group_norm,
    aten.layer_norm.default: _layer_norm,
    aten.rms_norm.default: functools.partial(_layer_norm, bias=None),
    aten.scaled_dot_product_attention.default: _attention,
    aten.upsample_nearest2d.vec: _upsample,
}
