"""Finds an attention whose queries and keys come from 8-bit linears, through norms and rotary embeddings.

Leaves it multiplying those in int8 too. So it returns to 16 bits when the quality gate returns one of the layers.
"""

import operator
from collections.abc import Mapping
from typing import Any

from torch import fx

from onediff_sd.ir.rewrite import aten, insert, is_8_bit, shape_of, source
from onediff_sd.kernels.attention import attention
from onediff_sd.kernels.int8 import Int8Weight
from onediff_sd.kernels.int8_attention import int8_attention, suits
from onediff_sd.kernels.join_streams import join_streams
from onediff_sd.kernels.linear import linear
from onediff_sd.kernels.norm_rotary import norm_rotary

ON_THE_WAY = (
    norm_rotary,
    join_streams,
    aten.permute.default,
    aten.reshape.default,
    aten.unflatten.int,
    aten.detach.default,
    aten.slice.Tensor,
    aten.split.Tensor,
    aten.chunk.default,
    operator.getitem,
)


def quantize_attention(graph: fx.Graph, int8: Mapping[str, Int8Weight]) -> None:
    for node in graph.find_nodes(op="call_function", target=attention):
        query = source(node)
        suited = suits(node.meta["device"], node.meta["dtype"], shape_of(query)[3])
        if suited and _is_projected_at_8_bits(query, int8) and _is_projected_at_8_bits(node.kwargs["key"], int8):
            node.replace_all_uses_with(insert(node, int8_attention, query, **node.kwargs))


def _is_projected_at_8_bits(x: Any, int8: Mapping[str, Int8Weight]) -> bool:
    if x.target is linear:
        return is_8_bit(x.kwargs["weight"], int8)
    if x.target not in ON_THE_WAY:
        return False
    streams = [source(x), x.kwargs["second"]] if x.target is join_streams else [source(x)]
    return all(_is_projected_at_8_bits(stream, int8) for stream in streams)
