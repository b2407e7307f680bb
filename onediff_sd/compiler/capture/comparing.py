"""Whether a graph traced with more symbols does, for one call, what one traced with fewer does."""

import struct
from typing import Any

from onediff_sd.ir.expressions import Values, evaluate
from onediff_sd.utils.types import JsonObject

Graph = tuple[list[JsonObject], Any]  # the nodes, and the symbols' values

# With numbers PyTorch skips some of these as doing nothing, and with symbols it cannot.
OPTIONAL = {"slice", "slice_scatter", "alias", "reshape", "expand", "to"}
SAME = {"fill": "copy"}


def does_the_same(general: Graph, special: Graph) -> bool:
    more = _steps(*general)
    fewer = _steps(*special)
    return fewer <= more and all(name in OPTIONAL for name, _ in more - fewer)


def _steps(nodes: list[JsonObject], symbols: Values) -> set[tuple[str, str]]:
    """Each op with the numbers and names that it is given."""
    numbers: dict[int, object] = {}  # the nodes that stand for one

    def known(value: object) -> Any:
        if isinstance(value, list):
            return [known(item) for item in value]
        if isinstance(value, dict):
            return numbers.get(value["node"], "tensor") if "node" in value else {k: known(v) for k, v in value.items()}
        return struct.pack("f", value) if isinstance(value, float) and abs(value) < 1e38 else value

    steps = set()
    for index, node in enumerate(nodes):
        name = node["op"].split(".")[:2][-1]
        args = node["args"]
        if name == "size":
            numbers[index] = known(evaluate(args[0], symbols))
        elif name == "floats":
            numbers[index] = known([evaluate(tree, symbols) for tree in args[0]])
        elif name == "select" and args[0]["node"] in numbers:
            numbers[index] = known(args[0])[args[2]]
        elif name == "full" and not args[0]:
            numbers[index] = known(args[1])
        elif name in ("constant", "scalar_tensor") or (name in OPTIONAL and args[0]["node"] in numbers):
            numbers[index] = known(args[0])
        elif name != "to":
            options = {key: value for key, value in node["kwargs"].items() if (key, value) != ("alpha", 1)}
            steps.add((SAME.get(name, name), str(known([args, options]))))
    return steps
