"""A captured graph at one set of sizes, as a function of OneFlow's tensors."""

import operator
from typing import Any

import oneflow as flow
import torch
from torch import Tensor, fx

from onediff_sd.backends.oneflow.table import Indexed, translation_of
from onediff_sd.backends.oneflow.tensors import can_share, check_not_empty, to_flow, to_torch
from onediff_sd.errors import OneDiffError
from onediff_sd.ir.graph import by_name, is_random
from onediff_sd.utils.types import Args, Kwargs


def varying_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Those that OneFlow computes. The others follow from the sizes, as a mask does, and PyTorch folds them."""
    varying = set[fx.Node]()
    for node in graph.nodes:
        given = node.op == "placeholder" and node.meta["source"][0] not in ("constant", "size")
        if node.op != "output" and (given or is_random(node) or not varying.isdisjoint(node.all_input_nodes)):
            varying.add(node)
    targets = {node.target for node in varying if node.op == "call_function"}
    missing = [str(target) for target in targets if translation_of(target) is None]
    if missing:
        raise OneDiffError(f"The oneflow backend cannot translate {', '.join(sorted(missing))}. Use the default one.")
    return varying


class Translation:
    """It reads weights in PyTorch's own memory. Any that OneFlow cannot share are fed at each call, with the inputs."""

    def __init__(
        self, graph: fx.Graph, varying: set[fx.Node], arguments: dict[fx.Node, object], device: torch.device
    ) -> None:
        self.graph = graph
        self.device = device
        self._outputs: Any = graph.output_node().args[0]
        self._folded = _fold(graph, varying, arguments)
        # What is the same at every call: the weights, and the constants that OneFlow's ops read.
        held = shared_weights(arguments, device)
        held |= {node: value for node, value in self._folded.items() if not varying.isdisjoint(node.users)}
        self._held = self._folded | {node: to_flow(x, device) for node, x in held.items() if isinstance(x, Tensor)}
        self._fed = [node for node in arguments if node not in self._held]
        self._computed = [node for node in graph.output_node().all_input_nodes if node in varying]

    def __call__(self, *fed: flow.Tensor) -> list[flow.Tensor]:
        """The computed outputs, then how many indices each lookup found out of range."""
        interpreter = _Interpreter(self.graph)
        values = self._held | dict(zip(self._fed, fed))
        outputs = interpreter.run(initial_env=values, enable_io_processing=False)
        by_node = dict(zip(self._outputs, outputs))
        return [*(by_node[node] for node in self._computed), *interpreter.out_of_range]

    def inputs(self, arguments: dict[fx.Node, Any]) -> list[flow.Tensor]:
        return [to_flow(arguments[node], self.device) for node in self._fed]

    def outputs(self, results: list[flow.Tensor]) -> list[object]:
        tensors = [to_torch(result) for result in results]
        out_of_range = tensors[len(self._computed) :]
        if any(out_of_range):
            raise OneDiffError("An index is out of range, such as a token that the model has no embedding for.")
        values = dict(self._folded)
        for node, tensor in zip(self._computed, tensors):
            values[node] = tensor.to(node.meta.get("device"), node.meta.get("dtype"))
        return list(fx.map_arg(self._outputs, values.__getitem__))


def shared_weights(arguments: dict[fx.Node, Any], device: torch.device) -> dict[fx.Node, Tensor]:
    weights = {node: x for node, x in arguments.items() if node.meta["source"][0] == "weight"}
    return {node: weight for node, weight in weights.items() if can_share(weight, device)}


def _fold(graph: fx.Graph, varying: set[fx.Node], arguments: dict[fx.Node, Any]) -> dict[fx.Node, Any]:
    """Constant folding: the values of all nodes that do not vary, computed by PyTorch."""
    values = {node: value for node, value in arguments.items() if node not in varying}
    for node in graph.nodes:
        if node.op == "call_function" and node not in varying:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
    return values


class _Interpreter(fx.Interpreter):
    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(torch.nn.Module(), graph=graph)
        self.extra_traceback = False
        self.out_of_range: list[flow.Tensor] = []  # a count for each lookup

    def call_function(self, target: Any, args: Args, kwargs: Kwargs) -> object:
        if target is operator.getitem:
            return target(*args)
        try:
            result = translation_of(target)(*by_name(target, args, kwargs).values())
        except (AssertionError, RuntimeError, TypeError, flow._oneflow_internal.exception.Exception) as error:
            first_line = str(error).strip().partition("\n")[0]
            reason = first_line.partition(". ")[0]
            raise OneDiffError(f"OneFlow cannot run this {target}: {reason}. Use the default backend.") from error
        if isinstance(result, Indexed):
            self.out_of_range.append(result.out_of_range)
            result = result.values
        for tensor in result if isinstance(result, list) else [result]:
            check_not_empty(tensor.shape)
        return result
