"""Finds an 8-bit linear whose only use is as an attention's queries.

Leaves the one op that does both.
"""

from collections.abc import Mapping

from torch import fx

from onediff_sd.ir.patterns import matches
from onediff_sd.ir.rewrite import aten, insert, names_of, only_user, shape_of, source
from onediff_sd.kernels.attention import attention
from onediff_sd.kernels.cross_attention import cross_attention
from onediff_sd.kernels.int8 import Int8Weight
from onediff_sd.kernels.linear import linear

HEADS = (aten.permute.default, (aten.reshape.default, "projection", ...), [0, 2, 1, 3])


def fuse_cross_attention(graph: fx.Graph, int8: Mapping[str, Int8Weight]) -> None:
    for node in graph.find_nodes(op="call_function", target=attention):
        query = source(node)
        for found in matches(HEADS, query):
            layer = found["projection"]
            direct = source(source(query)) is layer and all(map(only_user, (query, source(query), layer)))
            if not (direct and layer.target is linear and layer.kwargs.keys() == {"weight", "bias"}):
                continue
            batch, heads, tokens, _ = shape_of(query)
            same_tokens = len(shape_of(layer)) == 3 and shape_of(layer)[:2] == (batch, tokens)
            is_8_bit = any(name in int8 for name in names_of(layer.kwargs["weight"]))
            if same_tokens and is_8_bit and shape_of(node.kwargs["key"])[1] == heads:
                node.replace_all_uses_with(insert(node, cross_attention, source(layer), **layer.kwargs, **node.kwargs))
