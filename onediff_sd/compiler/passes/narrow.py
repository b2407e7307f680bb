"""Finds the float32 inputs, weights and outputs of a module that is in float32 only for that type's range.

Leaves the work between them in bfloat16, which has the same range and runs on the fused kernels.
"""

from collections.abc import Mapping

import torch
from torch import fx

from onediff_sd.ir.rewrite import aten, insert, is_8_bit
from onediff_sd.kernels.int8 import Int8Weight


def narrow_to_bfloat16(graph: fx.Graph, int8: Mapping[str, Int8Weight]) -> None:
    if any(_names_a_dtype(node) for node in graph.nodes):
        return  # the module chooses types of its own
    for node in list(graph.nodes):
        for x in node.all_input_nodes:
            if is_8_bit(x, int8):
                continue
            if x.meta.get("dtype") == torch.float32 and (x.op == "placeholder" or node.op == "output"):
                dtype = torch.float32 if node.op == "output" else torch.bfloat16
                node.replace_input_with(x, insert(node, aten.to.dtype, x, dtype))


def _names_a_dtype(node: fx.Node) -> bool:
    creates = node.op == "call_function" and not any("dtype" in x.meta for x in node.all_input_nodes)
    return creates or any(isinstance(value, torch.dtype) for value in (*node.args, *node.kwargs.values()))
