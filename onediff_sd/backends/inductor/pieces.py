"""Cuts a graph between its repeated blocks, so that one package serves them all and depth adds nothing to a build."""

import itertools
import operator
import re
from collections import Counter
from collections.abc import Sequence

from torch import fx

from onediff_sd.ir.rewrite import names_of, source

MIN_REPEATS = 4  # for fewer, the fixed cost of more packages outweighs what they save
BLOCK = re.compile(r"(.*?\.)?\d+\.")  # a weight's name, as far as its first index


class Piece:
    """Some nodes as a graph of their own, whose code is that of any piece that does the same.

    It takes the whole graph's `fixed` nodes and then its `inputs`, and gives its `outputs`.
    """

    def __init__(self, nodes: Sequence[fx.Node], repeated: bool = False) -> None:
        self.repeated = repeated
        inside = set(nodes)
        read = [x for node in nodes for x in node.all_input_nodes if x not in inside]
        # Each piece computes its sizes itself, so that Inductor sees how they are related.
        sizes = list(dict.fromkeys(filter(is_size, read)))
        outside: dict[fx.Node, None] = {}
        for node in read:
            outside |= dict.fromkeys(node.all_input_nodes if is_size(node) else [node])

        self.fixed = [node for node in outside if is_fixed(node)]
        self.inputs = [node for node in outside if not is_fixed(node)]
        self.outputs = [node for node in nodes if not inside.issuperset(node.users)]
        self.graph = _subgraph(self.fixed + self.inputs, [*sizes, *nodes], self.outputs)
        self.code = self.graph.python_code("self").src


def cut(graph: fx.Graph) -> list[Piece]:
    """A piece for each block of a common kind, and one for all that lies between two such blocks."""
    blocks = [(block, _kind(block)) for block in _blocks(graph) if block]
    counts = Counter(kind for _, kind in blocks)
    pieces: list[Piece] = []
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


def _subgraph(arguments: list[fx.Node], nodes: list[fx.Node], outputs: list[fx.Node]) -> fx.Graph:
    """Its nodes are named by their position, so that equal blocks give equal code."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in arguments:
        copies[node] = graph.placeholder(f"n{len(copies)}")
    for node in nodes:
        args = fx.map_arg(node.args, copies.__getitem__)
        kwargs = fx.map_arg(node.kwargs, copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, name=f"n{len(copies)}")
    for node, copy in copies.items():
        copy.meta = node.meta
    graph.output([copies[node] for node in outputs])
    return graph


def _blocks(graph: fx.Graph) -> list[list[fx.Node]]:
    """The nodes of each block, and last those that follow all blocks.

    A node goes with the first block that needs it, so a block's closing sum can fuse with the next one's norm.
    """
    nodes = [node for node in graph.nodes if node.op == "call_function" and not is_size(node)]
    names = dict.fromkeys(name for node in nodes for name in _blocks_read_by(node))
    indices = {name: index for index, name in enumerate(names)}
    last = len(indices)

    block_of: dict[fx.Node, int] = {}
    for node in reversed(nodes):
        of_weights = [indices[name] for name in _blocks_read_by(node)]
        of_users = [block_of[user] for user in node.users if user in block_of]
        block_of[node] = min(of_weights + of_users, default=last)

    blocks: list[list[fx.Node]] = [[] for _ in range(last + 1)]
    for node in nodes:
        if node.target is operator.getitem:  # only tensors pass between packages
            block_of[node] = block_of[source(node)]
        elif any(x.meta.get("source", [None])[0] == "floats" for x in node.all_input_nodes):
            block_of[node] = 0  # each block picks another of the floats, which would make it another kind
        blocks[block_of[node]].append(node)
    return blocks


def _blocks_read_by(node: fx.Node) -> list[str]:
    matches = [BLOCK.match(name) for x in node.all_input_nodes for name in names_of(x)]
    return [match[0] for match in matches if match]


def _kind(block: list[fx.Node]) -> str:
    """Equal for blocks that one package can serve."""
    piece = Piece(block)
    types = [(x.meta.get("shape"), x.meta.get("dtype")) for x in piece.fixed + piece.inputs]
    return piece.code + str(types)
