"""Finds an 8-bit linear whose only use is as an attention's queries, or as its queries, keys and values.

Leaves the one op that does both.
"""

import operator
from collections.abc import Mapping
from typing import Any

from torch import fx

from onediff_sd.ir.graph import by_name
from onediff_sd.ir.patterns import matches
from onediff_sd.ir.rewrite import aten, insert, is_8_bit, only_user, shape_of, source
from onediff_sd.kernels.attention import attention
from onediff_sd.kernels.cross_attention import cross_attention
from onediff_sd.kernels.int8 import Int8Weight
from onediff_sd.kernels.linear import linear
from onediff_sd.kernels.self_attention import self_attention

HEADS = (aten.permute.default, (aten.reshape.default, "tokens", ...), [0, 2, 1, 3])


def fuse_attention(graph: fx.Graph, int8: Mapping[str, Int8Weight]) -> None:
    for node in graph.find_nodes(op="call_function", target=attention):
        if fused := _cross(node, int8) or _self(node, int8):
            node.replace_all_uses_with(fused)


def _cross(node: Any, int8: Mapping[str, Int8Weight]) -> fx.Node | None:
    layer = _before_heads(source(node))
    if layer and _is_bare_at_8_bits(layer, int8) and shape_of(node.kwargs["key"])[1] == shape_of(source(node))[1]:
        return insert(node, cross_attention, source(layer), **layer.kwargs, **node.kwargs)
    return None


def _self(node: fx.Node, int8: Mapping[str, Int8Weight]) -> fx.Node | None:
    operands: list[Any] = [source(node), node.kwargs["key"], node.kwargs["value"]]
    layers = {_cut_from(_before_heads(x), third) for third, x in enumerate(operands)}
    layer: Any = layers.pop()
    if layers or not (layer and _is_bare_at_8_bits(layer, int8)) or len(set(map(shape_of, operands))) > 1:
        return None
    if len((only_user(layer) or layer).users) > 3:  # the layer's, or its split's
        return None
    heads = shape_of(source(node))[1]
    return insert(node, self_attention, source(layer), **layer.kwargs, heads=heads, scale=node.kwargs["scale"])


def _before_heads(x: fx.Node) -> Any:
    """The [batch, tokens, channels] that `x` cuts into heads, if nothing else reads it."""
    for found in matches(HEADS, x):
        tokens = found["tokens"]
        direct = source(source(x)) is tokens and all(map(only_user, (x, source(x), tokens)))
        if direct and shape_of(tokens)[:-1] == (shape_of(x)[0], shape_of(x)[2]):
            return tokens
    return None


def _cut_from(part: fx.Node | None, third: int) -> fx.Node | None:
    """The tensor of whose channels `part` is that third: we slice merged layers, and diffusers splits fused ones."""
    if part is None:
        return None
    width = shape_of(part)[-1]
    if part.target is aten.slice.Tensor and part.args[1:] == (-1, third * width, (third + 1) * width):
        whole = source(part)
    elif part.target is operator.getitem and part.args[1] == third and source(part).target is aten.split.Tensor:
        split = source(part)
        whole, size, _ = by_name(split.target, split.args, split.kwargs).values()
        if size != width:
            return None
    else:
        return None
    return whole if shape_of(whole) == (*shape_of(part)[:-1], 3 * width) else None


def _is_bare_at_8_bits(layer: fx.Node, int8: Mapping[str, Int8Weight]) -> bool:
    bare = layer.target is linear and layer.kwargs.keys() == {"weight", "bias"}
    return bare and is_8_bit(layer.kwargs["weight"], int8)
