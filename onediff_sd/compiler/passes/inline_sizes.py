"""Finds the sizes that a graph takes as numbers.

Leaves them computed from the capture's symbols, so that a backend which reasons about sizes sees how they are related.
"""

from typing import Any

from torch import fx

from onediff_sd.ir.expressions import Tree, evaluate


def inline_sizes(graph: fx.Graph) -> None:
    symbols: dict[str, fx.Node] = {}
    for node in graph.find_nodes(op="placeholder"):
        kind, tree = node.meta["source"]
        if kind == "size":
            with graph.inserting_before(node):
                for name in _symbols_in(tree):
                    if name not in symbols:
                        symbols[name] = graph.placeholder(name)
                        symbols[name].meta["source"] = ("size", name)
                used: Any = {name: symbols[name] for name in _symbols_in(tree)}
                node.replace_all_uses_with(size := graph.call_function(evaluate, (tree, used)))
                size.meta["is_size"] = True
            graph.erase_node(node)


def _symbols_in(tree: Tree) -> list[str]:
    if isinstance(tree, list):
        return [name for operand in tree[1:] for name in _symbols_in(operand)]
    return [tree] if isinstance(tree, str) else []
