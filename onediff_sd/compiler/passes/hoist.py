"""Finds the layers that read only what an image's steps share: cross-attention's K and V, a control image's embedding.

Leaves them first, as the graph's prelude, which need not run again while those inputs stay the same.
"""

from collections.abc import Collection

from torch import fx

from onediff_sd.backends.cuda_graphs import end_prelude
from onediff_sd.ir.graph import is_random
from onediff_sd.ir.rewrite import names_of


def hoist(graph: fx.Graph, arguments: Collection[str]) -> list[str]:
    """`arguments` name what the steps share. Returns the paths of the inputs that the prelude reads."""
    varying: set[fx.Node] = set()
    steady: set[fx.Node] = set()  # what depends on a steady input, and on no other
    for node in graph.nodes:
        kind, path = node.meta["source"] if node.op == "placeholder" else ("", "")
        if kind == "input":
            (steady if path.partition(".")[0] in arguments else varying).add(node)
        elif kind == "floats" or node.op == "output" or is_random(node) or not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
        elif not steady.isdisjoint(node.all_input_nodes):
            steady.add(node)
    if not any(names_of(x) for node in steady for x in node.all_input_nodes):
        return []

    for node in reversed(graph.nodes):
        if node in steady:
            steady.update(node.all_input_nodes)
    prelude = [node for node in graph.nodes if node in steady and node.op != "placeholder"]
    first = next(node for node in graph.nodes if node not in steady and node.op != "placeholder")
    for node in prelude:
        first.prepend(node)
    with graph.inserting_before(first):
        graph.call_function(end_prelude, ([node for node in prelude if not steady.issuperset(node.users)],))
    inputs = (node.meta["source"] for node in graph.find_nodes(op="placeholder") if node in steady)
    return [path for kind, path in inputs if kind == "input"]
