"""Finds two streams' queries, keys or values, joined along the tokens, and turned before or after that.

Leaves one op, which writes each stream in its place as it normalizes and turns it.
"""

from torch import fx

from onediff_sd.compiler.passes.rotary import has_heads
from onediff_sd.ir.rewrite import aten, insert, only_user, source, sources
from onediff_sd.kernels.join_streams import join_streams
from onediff_sd.kernels.linear import linear
from onediff_sd.kernels.norm_rotary import norm_rotary
from onediff_sd.utils.types import Kwargs


def fuse_streams(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        parts = sources(node)
        if node.args[1:] == (1,) and len(parts) == 2 and all(_is_stream(part, node) for part in parts):
            x, second = (source(part) if part.target is norm_rotary else part for part in parts)
            steps = [part.kwargs if part.target is norm_rotary else {} for part in parts]
            turn = _turn_after(node, steps)
            last = turn or node
            tables: Kwargs = turn.kwargs if turn else {}
            last.replace_all_uses_with(insert(last, join_streams, x, second=second, steps=steps, **tables))


def _turn_after(joined: fx.Node, steps: list[Kwargs]) -> fx.Node | None:
    """The rotary embedding that alone reads the join, as in Flux, if the streams have none of their own."""
    reader = only_user(joined)
    turns = reader and reader.target is norm_rotary and reader.kwargs.keys() == {"cos", "sin"}
    return reader if turns and not any("cos" in step for step in steps) else None


def _is_stream(part: fx.Node, joined: fx.Node) -> bool:
    projected = part.target in (aten.reshape.default, aten.unflatten.int) and source(part).target is linear
    return (projected or part.target is norm_rotary) and has_heads(part) and part.meta["dtype"] == joined.meta["dtype"]
