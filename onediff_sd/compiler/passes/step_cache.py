"""Finds a denoiser's deep part by the graph's structure, for step caching.

In a UNet that is all under its outermost skip connection, and the cached feature is what it gives the
last block. In a transformer it is the repeated blocks after the first, and the feature is what they
add to the image's tokens. A full step returns the feature as one more output. A cached step takes it
as an input, so that nothing reads the deep part.

The cut is marked before fusing and made after it, so that both steps stack their weights alike.
"""

import re
from collections import defaultdict

from torch import Tensor, fx

from onediff_sd.ir.graph import by_name
from onediff_sd.ir.rewrite import aten, insert, is_like, names_of, permuted, placeholder, shape_of, source, sources

FEATURE = "(cached feature)"  # its name among a cached step's inputs
BLOCK = re.compile(r"((?:.*?\.)?)(\d+)\.")  # a weight's name, as far as its first index
MIN_BLOCK_WEIGHTS = 4  # an index with fewer is a layer of some small network
NORMS = (aten.layer_norm.default, aten.rms_norm.default)
CASTS = (aten.to.dtype, aten.type_as.default, aten._to_copy.default)


def cut_point(x: Tensor, base: Tensor | None) -> Tensor:
    """Only a mark: the feature is `x - base`."""
    return x


def mark_cut(graph: fx.Graph) -> fx.Node | None:
    """None for a graph that is of neither kind."""
    reads = _weights_read(graph)
    if deep := _under_the_last_skip(graph, reads):
        return _mark(deep, None)
    if cut := _after_the_blocks(graph, reads):
        return _mark(*cut)
    return None


def return_feature(graph: fx.Graph) -> None:
    (mark,) = graph.find_nodes(op="call_function", target=cut_point)
    x, base = mark.args
    feature = x if base is None else insert(mark, aten.sub.Tensor, x, base)
    output = graph.output_node()
    output.args = ([*sources(output), feature],)
    mark.replace_all_uses_with(x)


def take_feature(graph: fx.Graph) -> None:
    (mark,) = graph.find_nodes(op="call_function", target=cut_point)
    base = mark.args[1]
    feature = placeholder(mark, "input", FEATURE)
    mark.replace_all_uses_with(feature if base is None else insert(mark, aten.add.Tensor, base, feature))


def drop_outputs(graph: fx.Graph, indices: tuple[int, ...]) -> None:
    """They become None."""
    output = graph.output_node()
    output.args = ([None if index in indices else x for index, x in enumerate(sources(output))],)


def _weights_read(graph: fx.Graph) -> dict[fx.Node, int]:
    """For each node, the weights that it depends on: a bit for each, in the order of the placeholders."""
    reads = {node: 1 << bit for bit, node in enumerate(filter(names_of, graph.nodes))}
    for node in graph.nodes:
        reads.setdefault(node, 0)
        for x in node.all_input_nodes:
            reads[node] |= reads[x]
    return reads


def _under_the_last_skip(graph: fx.Graph, reads: dict[fx.Node, int]) -> fx.Node | None:
    total = reads[graph.output_node()].bit_count()
    for cat in reversed(graph.find_nodes(op="call_function", target=aten.cat.default)):
        parts, axis = by_name(cat.target, cat.args, cat.kwargs).values()
        if len(parts) == 2 and axis == 1 and len(shape_of(cat)) >= 4:
            skip, deep = sorted(parts, key=lambda part: reads[part].bit_count())
            if 4 * reads[skip].bit_count() < total < 2 * reads[deep].bit_count():
                return deep
    return None


def _after_the_blocks(graph: fx.Graph, reads: dict[fx.Node, int]) -> tuple[fx.Node, fx.Node | None] | None:
    """The tokens after the last block, and after the first."""
    blocks = _repeated_blocks(graph, reads)
    if len(blocks) < 2:
        return None
    first = blocks[0]
    deep = sum(blocks[1:])
    shallow = [node for node in graph.nodes if reads[node] & first and not reads[node] & deep]
    handed_on = [node for node in shallow if not names_of(node) and any(reads[user] & deep for user in node.users)]
    # The second block's norm reads none of its weights, and so seems shallow too.
    bases = [base for base in map(_before_widening, handed_on) if not _is_normalized(base)]
    exits = _sole_carriers(graph, reads, deep)
    for node in exits:
        if reads[node] != reads[exits[0]] or node.target in NORMS:
            break  # the model's head has begun
        for base in bases:
            if is_like(base, node) and node.target in (aten.add.Tensor, aten.slice.Tensor, *CASTS):
                return node, base
    return (exits[0], None) if exits else None


def _before_widening(node: fx.Node) -> fx.Node:
    """Wan's blocks widen their input, and a feature in float32 would take twice the memory."""
    while node.target in CASTS and source(node).meta["dtype"].itemsize <= node.meta["dtype"].itemsize:
        node = source(node)
    return node


def _is_normalized(node: fx.Node) -> bool:
    return _is_normalized(source(node)) if node.target in CASTS else node.target in NORMS


def _repeated_blocks(graph: fx.Graph, reads: dict[fx.Node, int]) -> list[int]:
    """The weights of each block, in the order in which they first run."""
    lists: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    order = []
    for node in graph.nodes:
        for weight in filter(names_of, node.all_input_nodes):
            if found := BLOCK.match(names_of(weight)[0]):
                lists[found[1]][found[2]] |= reads[weight]
                order.append(found.groups())
    largest = max((block.bit_count() for blocks in lists.values() for block in blocks.values()), default=0)
    least = max(MIN_BLOCK_WEIGHTS, largest // 4)
    return [lists[name][index] for name, index in dict.fromkeys(order) if lists[name][index].bit_count() >= least]


def _sole_carriers(graph: fx.Graph, reads: dict[fx.Node, int], weights: int) -> list[fx.Node]:
    """The tensors through which alone these weights reach the outputs, in order."""
    weights &= reads[graph.output_node()]
    unread: dict[fx.Node, int] = {}  # of those that depend on the weights, how many readers are yet to run
    carriers = []
    for node in graph.nodes:
        if not reads[node] & weights or node.op == "output":
            continue
        for x in node.all_input_nodes:
            if x in unread:
                unread[x] -= 1
                if not unread[x]:
                    del unread[x]
        unread[node] = len(node.users)
        if len(unread) == 1 and reads[node] & weights == weights and "shape" in node.meta:
            carriers.append(node)
    return carriers


def _mark(x: fx.Node, base: fx.Node | None) -> fx.Node:
    """An image goes through the mark channels-last, so that the permutations around it cancel."""
    readers = list(x.users)
    reader = next(node for node in x.graph.nodes if node in x.users)
    is_image = len(shape_of(x)) == 4 and base is None
    marked = permuted(reader, x, [0, 2, 3, 1]) if is_image else x
    mark = insert(reader, cut_point, marked, base)
    mark.meta = {key: marked.meta[key] for key in ("shape", "dtype", "device")}
    result = permuted(reader, mark, [0, 3, 1, 2]) if is_image else mark
    for node in readers:
        node.replace_input_with(x, result)
    return mark
