"""Cuts a graph between its repeated blocks, so that one package serves them all.

Inductor's time grows faster than the graph: uncut, a transformer of 60 blocks keeps it busy for over eight minutes.
"""

import itertools
import operator
import re
from collections.abc import Sequence
from typing import Any

from torch import fx

from onediff_sd.compiler.passes.rewrite import names_of, source

MIN_REPEATS = 4  # fewer blocks are compiled sooner than a package of their own is linked
BLOCK = re.compile(r"(.*?\.)?\d+\.")  # a weight's name, as far as its first index


class Piece:
    """Some nodes as a graph of their own, whose code is that of any piece that does the same.

    It takes the whole graph's `fixed` nodes and then its `inputs`, and gives its `outputs`.
    """

    def __init__(self, nodes: Sequence[fx.Node], repeated: bool = False) -> None:
        self.repeated, inside = repeated, set(nodes)
        read = [x for node in nodes for x in node.all_input_nodes if x not in inside]
        sizes = [*dict.fromkeys(filter(is_size, read))]  # each piece works these out, to see how they are related
        outside = dict.fromkeys(y for x in read for y in (x.all_input_nodes if is_size(x) else [x]))
        self.fixed, self.inputs = [*filter(is_fixed, outside)], [x for x in outside if not is_fixed(x)]
        self.outputs = [node for node in nodes if not node.users.keys() <= inside]
        self.graph, copies = fx.Graph(), dict[fx.Node, Any]()
        for index, node in enumerate((*self.fixed, *self.inputs, *sizes, *nodes)):
            if node in outside:
                copies[node] = self.graph.placeholder(f"n{index}")
            else:
                args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)  # type: ignore[misc]
                copies[node] = self.graph.create_node(node.op, node.target, args, kwargs, name=f"n{index}")
            copies[node].meta = node.meta
        self.graph.output([copies[node] for node in self.outputs])
        self.code = self.graph.python_code("self").src


def cut(graph: fx.Graph) -> list[Piece]:
    """A piece for each block in a run of equal ones, and one for all that lies between two runs."""
    pieces, between = list[Piece](), list[fx.Node]()
    for _, equal in itertools.groupby(_blocks(graph), key=_likeness):
        if len(run := list(equal)) >= MIN_REPEATS:
            pieces, between = [*pieces, Piece(between), *(Piece(block, repeated=True) for block in run)], []
        else:
            between += itertools.chain(*run)
    return [piece for piece in (*pieces, Piece(between)) if piece.outputs]


def is_size(node: fx.Node) -> bool:
    return "is_size" in node.meta


def is_fixed(node: fx.Node) -> bool:
    return node.op == "placeholder" and node.meta["source"][0] not in ("input", "floats")


def _blocks(graph: fx.Graph) -> list[list[fx.Node]]:
    """Each node goes with the first block that needs it, so a block's closing sum can fuse with the next one's norm."""
    nodes = [node for node in graph.nodes if node.op == "call_function" and not is_size(node)]
    order: dict[str, int] = {}
    own = {node: [order.setdefault(name, len(order)) for name in _blocks_read_by(node)] for node in nodes}
    place: dict[fx.Node, int] = {}
    for node in reversed(nodes):
        place[node] = min([len(order), *own[node], *(place[user] for user in node.users if user in place)])
    blocks: list[list[fx.Node]] = [[] for _ in range(len(order) + 1)]
    for node in nodes:
        if node.target is operator.getitem:  # only tensors pass between packages
            place[node] = place[source(node)]
        blocks[place[node]].append(node)
    return blocks


def _blocks_read_by(node: fx.Node) -> list[str]:
    return [found[0] for x in node.all_input_nodes for name in names_of(x) if (found := BLOCK.match(name))]


def _likeness(block: list[fx.Node]) -> Any:
    piece = Piece(block)
    return piece.code, [(node.meta.get("shape"), node.meta.get("dtype")) for node in (*piece.fixed, *piece.inputs)]
