"""Cuts a graph between its repeated blocks, so that one package serves them all and depth adds nothing to a build."""

import itertools
import operator
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import fx

from onediff_sd.ir.rewrite import names_of, source

MIN_REPEATS = 4  # for fewer, the fixed cost of more packages outweighs what they save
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
    """A piece for each block of a common kind, and one for all that lies between two such blocks."""
    blocks = [(block, _kind(block)) for block in _blocks(graph) if block]
    counts, pieces = Counter(kind for _, kind in blocks), list[Piece]()
    for common, run in itertools.groupby(blocks, lambda entry: counts[entry[1]] >= MIN_REPEATS):
        if common:
            pieces += [Piece(block, repeated=True) for block, _ in run]
        else:
            pieces.append(Piece([node for block, _ in run for node in block]))
    return [piece for piece in pieces if piece.outputs]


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
        elif any(x.meta.get("source", [None])[0] == "floats" for x in node.all_input_nodes):
            place[node] = 0  # each block picks another of the floats, which would make it another kind
        blocks[place[node]].append(node)
    return blocks


def _blocks_read_by(node: fx.Node) -> list[str]:
    return [found[0] for x in node.all_input_nodes for name in names_of(x) if (found := BLOCK.match(name))]


def _kind(block: list[fx.Node]) -> str:
    piece = Piece(block)
    return piece.code + str([(x.meta.get("shape"), x.meta.get("dtype")) for x in (*piece.fixed, *piece.inputs)])
