"""Records the ATen ops that run on fake tensors, as a graph with no side effects.

Under `inference_mode` a dispatch mode sees whole ops such as `linear` and `group_norm`. An op's output shape is worked
out once for each set of input shapes, so a repeated block costs little more than its Python.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_impls import fast_detach
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from onediff_sd.compiler.capture.call_events import unobserved
from onediff_sd.compiler.capture.symbols import Symbols
from onediff_sd.ir import graph, shapes
from onediff_sd.utils.types import Args, JsonObject, Kwargs

aten = torch.ops.aten

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
SAME_VALUES = {aten.clone.default, aten.contiguous.default, aten.detach.default, aten.alias.default}
REINTERPRETING = {aten.view.dtype, aten.view_as_complex.default}  # these need strides that a graph does not keep
ARITHMETIC = {aten.add, aten.sub, aten.rsub, aten.mul, aten.div}
NORMS_WITH_STATE = {aten.batch_norm.default: "training", aten.instance_norm.default: "use_input_stats"}
MAX_CONSTANT = 1 << 16  # elements


class View(NamedTuple):
    """How a tensor is taken from another."""

    base: "Traced"
    op: OpOverload
    rest: list[object]  # of the op's arguments
    kwargs: JsonObject
    output: int | None  # which, if it has several


@dataclass(eq=False)
class Traced:
    """What a fake tensor stands for. A view is made again from its base once their memory has been written."""

    node: int
    fake: FakeTensor
    layout: int  # equal for tensors of one shape, strides, dtype and device
    view: View | None = None
    writes: int = 0  # to its memory, that `node` reflects
    owner: str | None = None  # the argument or weight that it is

    @property
    def root(self) -> "Traced":
        return self.view.base.root if self.view else self


class SizesAsTensors(TorchFunctionMode):
    """`torch.tensor(size)` would read the size's value, and so tie the graph to it."""

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if function in (torch.tensor, torch.as_tensor) and len(args) == 1 and isinstance(args[0], torch.SymInt):
            function = torch.full
            args = ((), args[0])
            kwargs = {"dtype": torch.int64} | (kwargs or {})
        return function(*args, **kwargs or {})


class Tracer(TorchDispatchMode):
    def __init__(self, symbols: Symbols, device: torch.device) -> None:
        super().__init__()
        self.symbols = symbols
        self.device = device
        self.fake_mode = FakeTensorMode(shape_env=symbols.shape_env, allow_fallback_kernels=False)
        self.nodes: list[JsonObject] = []
        self.last_op: OpOverload | None = None  # the one under way, for an error's message
        self._failure: Exception | None = None
        self._traced: dict[int, Traced] = {}
        self._layouts: dict[Hashable, int] = {}
        self._results: dict[Hashable, Any] = {}
        self._emitted: dict[str, int] = {}
        self._floats: list[sympy.Expr] = []

    def source(self, kind: str, name: Any, shape: Sequence[shapes.Size], like: Tensor) -> Tensor:
        """A fake tensor for an argument, a weight or a constant."""
        key = (kind, tuple(map(_expression, shape)), like.dtype, like.device)
        if key not in self._results:
            with self.fake_mode, enable_python_dispatcher():
                fake = torch.empty(shape, dtype=like.dtype, device=like.device)
            self._results[key] = (fake, self._layout(fake))
        fake, layout = self._results[key]
        self.nodes.append({"op": kind, "args": [name], "kwargs": {}, "like": fake})
        return self._track(Traced(len(self.nodes) - 1, fake, layout, owner=None if kind == "constant" else name))

    def aliases(self, outputs: list[object]) -> list[list[Any]]:
        """As in `Capture`."""
        inputs = {node["args"][0] for node in self.nodes if node["op"] == "input"}
        traced = {index: self._traced[id(x)] for index, x in enumerate(outputs) if id(x) in self._traced}
        return [[index, output.owner] for index, output in traced.items() if output.root.owner in inputs]

    def finish(self, outputs: list[object]) -> list[JsonObject]:
        """The graph as JSON."""
        if self._failure:  # the module's code caught it, and went a way that it would not go on real tensors
            raise self._failure
        self.nodes.append({"op": "output", "args": self._encode(outputs), "kwargs": {}})
        described: dict[int, JsonObject] = {}
        for node in self.nodes:
            if node["op"] == "size":
                node["args"] = [self.symbols.tree(node["args"][0])]
            elif node["op"] == "floats":
                node["args"] = [[self.symbols.tree(value) for value in self._floats]]
            if (like := node.pop("like", None)) is not None:
                if id(like) not in described:
                    described[id(like)] = self._describe(like)
                node |= described[id(like)]
        return self.nodes

    @unobserved()
    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if op is aten.lift_fresh.default:
            return self._constant(args[0])
        if op is aten.detach_.default:
            return args[0]
        if op.namespace == "prim" or op.__name__.startswith(("sym_", "is_contiguous", "is_strides_like")):
            with self.fake_mode:
                return op(*args, **kwargs)
        self.last_op = op
        try:
            result = self._write(op, args, kwargs) if op._schema.is_mutable else self._call(op, args, kwargs)
        except Exception as error:
            self._failure = error
            raise
        self.last_op = None
        return result

    def _call(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if op is aten.view.default:  # our ops choose their own strides
            op = aten.reshape.default
        if op is aten.dropout.default and not (args[1] and args[2]):
            return args[0]
        if op in NORMS_WITH_STATE:
            named = graph.by_name(op, args, kwargs)
            if named[NORMS_WITH_STATE[op]] and named["running_mean"] is not None:
                raise RuntimeError("it updates its running statistics; call .eval() on the module")
        graph.target(str(op))
        results = self._infer(op, args, kwargs)
        if results is None:
            return args[0]
        if not isinstance(results, list | tuple):
            return results
        if isinstance(results, tuple):
            return self._result(op, args, kwargs, results, None)
        outputs = [result and self._result(op, args, kwargs, result, index) for index, result in enumerate(results)]
        return outputs if len(op._schema.returns) == 1 else tuple(outputs)

    def _infer(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """For each output, its fake, its layout, and whether it is a view. None if the op returns its input."""
        key = (op, self._key(args), self._key(list(kwargs.items())))
        if key not in self._results:
            with self.fake_mode, enable_python_dispatcher():
                if op in shapes.RULES:
                    out = args[0].new_empty(shapes.RULES[op](**graph.by_name(op, args, kwargs)))
                else:
                    out = op(*args, **kwargs)
            first = args[0] if args and isinstance(args[0], Tensor) else None

            def summary(fake: Tensor) -> tuple[Tensor, int, bool]:
                shared = first is not None and fake.untyped_storage()._cdata == first.untyped_storage()._cdata
                return fake, self._layout(fake), shared

            if first is not None and out is first:
                self._results[key] = None
            elif isinstance(out, Tensor):
                self._results[key] = summary(out)
            elif isinstance(out, list | tuple):
                self._results[key] = [None if fake is None else summary(fake) for fake in out]
            else:
                self._results[key] = out
        return self._results[key]

    def _result(
        self, op: OpOverload, args: Args, kwargs: Kwargs, result: tuple[FakeTensor, int, bool], index: int | None
    ) -> Tensor:
        fake, layout, is_view = result
        if op in SAME_VALUES:
            node = self._node(args[0])
        elif op in REINTERPRETING:
            dense = {"node": self._emit(aten.contiguous.default, self._encode(args[:1]), {}, None)}
            node = self._emit(op, [dense, *self._encode(args[1:])], {}, fake)
        elif op.overloadpacket in ARITHMETIC and self.symbols.varies_at_one_size(args[1]):
            node = self._arithmetic(op, args, kwargs, fake)
        elif op is aten.scalar_tensor.default and self.symbols.varies_at_one_size(args[0]):
            node = self._emit(aten.to.dtype, [self._float(args[0]), graph.encode(fake.dtype)], {}, None)
        else:
            node = self._emit(op, self._encode(args), self._encode(kwargs), fake, index, repeat=bool(index))
        traced = Traced(node, fake, layout)
        if is_view:
            base = self._traced[id(args[0])]
            traced.view = View(base, op, self._encode(args[1:]), self._encode(kwargs), index)
            traced.writes = base.writes
        return self._track(traced)

    def _arithmetic(self, op: OpOverload, args: Args, kwargs: Kwargs, out: Tensor) -> int:
        """With the float in a tensor, so that a CUDA graph can be given another, but at a number's precision."""
        wide = graph.encode(torch.promote_types(out.dtype, torch.float32))
        x = {"node": self._emit(aten.to.dtype, [self._encode(args[0]), wide], {}, None)}
        extra = {key: value for key, value in graph.by_name(op, args, kwargs).items() if key not in ("self", "other")}
        overload = "Tensor_mode" if "rounding_mode" in extra else "Tensor"
        y = self._emit(getattr(op.overloadpacket, overload), [x, self._float(args[1])], self._encode(extra), None)
        return self._emit(aten.to.dtype, [{"node": y}, graph.encode(out.dtype)], {}, out)

    def _float(self, value: torch.SymFloat) -> dict[str, int]:
        if value.node.expr not in self._floats:
            self._floats.append(value.node.expr)
        floats = {"node": self._emit("floats", [], {}, None)}
        return {"node": self._emit(aten.select.int, [floats, 0, self._floats.index(value.node.expr)], {}, None)}

    def _write(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Tensor:
        """An in-place op becomes its plain form, and the tensor then stands for that result."""
        if op is aten.fill_.Scalar and self.symbols.varies_at_one_size(args[1]):  # or its value would be a guard
            like = {"dtype": args[0].dtype, "device": args[0].device}
            value = self._call(aten.scalar_tensor.default, (args[1],), like)
            return self._write(aten.fill_.Tensor, (args[0], value), kwargs)
        name, _, overload = op.__name__.partition(".")
        plain = getattr(getattr(aten, name.removesuffix("_"), None), overload, None) if name.endswith("_") else None
        if plain is None or torch.Tag.inplace_view in op.tags:
            raise RuntimeError("it changes a tensor in place in a way that a graph cannot follow")
        target = self._traced[id(args[0])]
        root = target.root
        if root.owner is not None:
            raise RuntimeError(f"it writes into {root.owner}, and a graph has no side effects")
        value = self._node(self._call(aten.to.dtype, (self._call(plain, args, kwargs), target.fake.dtype), {}))
        root.node = self._root_with(target, value)
        root.writes += 1
        return args[0]

    def _root_with(self, target: Traced, value: int) -> int:
        """The root's node, once `target` has taken this value."""
        if target.view is None:
            return value
        root = target.root
        base, op, rest, kwargs, _ = target.view
        if op in SAME_VALUES:
            return self._root_with(base, value)
        if op is aten.slice.Tensor:
            parts = [{"node": self._replay(base, root.node, like=True)}, {"node": value}, *rest]
            return self._root_with(base, self._emit(aten.slice_scatter.default, parts, kwargs, base.fake))
        # Number the root's elements, and view those numbers as the target views the root.
        shape = self._encode(list(root.fake.shape))
        device = graph.encode(root.fake.device)
        numbers = self._emit(aten.arange.default, [self._encode(root.fake.numel())], {"device": device}, None)
        numbers = self._replay(target, self._emit(aten.reshape.default, [{"node": numbers}, shape], {}, None))
        flat = [self._emit(aten.reshape.default, [{"node": n}, [-1]], {}, None) for n in (root.node, numbers, value)]
        value = self._emit(aten.scatter.src, [{"node": flat[0]}, 0, {"node": flat[1]}, {"node": flat[2]}], {}, None)
        return self._emit(aten.reshape.default, [{"node": value}, shape], {}, root.fake)

    def _replay(self, traced: Traced, root: int, like: bool = False) -> int:
        """The views that lead to `traced`, taken of another root."""
        if traced.view is None:
            return root
        base, op, rest, kwargs, index = traced.view
        args = [{"node": self._replay(base, root, like)}, *rest]
        return self._emit(op, args, kwargs, traced.fake if like else None, index)

    def _node(self, tensor: Tensor) -> int:
        if (traced := self._traced.get(id(tensor))) is None:
            raise RuntimeError("it reads a tensor that is no argument, parameter, buffer or attribute of the module")
        if traced.view and traced.writes != (root := traced.root).writes:
            traced.node = self._replay(traced, root.node, like=True)
            traced.writes = root.writes
        return traced.node

    def _emit(
        self,
        op: OpOverload | str,
        args: Sequence[object],
        kwargs: JsonObject,
        like: Tensor | None,
        index: int | None = None,
        repeat: bool = False,
    ) -> int:
        """Add a node, unless an equal one stands. Random ops are never equal, but for a later output of the last."""
        if index is not None:
            whole = self._emit(op, args, kwargs, None, repeat=repeat)
            return self._emit("getitem", [{"node": whole}, index], {}, like)
        key = f"{op}{args}{kwargs}"
        if key not in self._emitted or (torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) and not repeat):
            self._emitted[key] = len(self.nodes)
            self.nodes.append({"op": str(op), "args": args, "kwargs": kwargs, "like": like})
        return self._emitted[key]

    def _encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return {"node": self._node(value)}
        if isinstance(value, list | tuple):
            return [self._encode(item) for item in value]
        if isinstance(value, dict):
            return {key: self._encode(item) for key, item in value.items()}
        if self.symbols.varies_at_one_size(value):
            return float(value)  # guards on the value
        if isinstance(value, SYMBOLIC):
            if (expression := value.node.expr) not in self._emitted:
                self._emitted[expression] = len(self.nodes)
                self.nodes.append({"op": "size", "args": [expression], "kwargs": {}})
            return {"node": self._emitted[expression]}
        return graph.encode(value)

    def _key(self, value: object) -> object:
        if isinstance(value, Tensor):
            self._node(value)
            return Tensor, self._traced[id(value)].layout
        if isinstance(value, list | tuple):
            return tuple(map(self._key, value))
        return type(value), _expression(value)

    def _layout(self, fake: Tensor) -> int:
        key = (tuple(map(_expression, (*fake.shape, *fake.stride()))), fake.dtype, fake.device)
        return self._layouts.setdefault(key, len(self._layouts))

    def _track(self, traced: Traced) -> Tensor:
        """A tensor object of its own for `traced`, kept alive by it."""
        tensor = fast_detach(self.fake_mode, traced.fake)
        self._traced[id(tensor)] = traced
        self._results[Tensor, id(tensor)] = tensor
        return tensor

    def _constant(self, value: Tensor) -> Tensor:
        if id(value) in self._traced:
            return value
        if value.numel() > MAX_CONSTANT or value.is_complex():
            raise RuntimeError("it builds a large or complex constant; make that a buffer")
        return self.source("constant", value.tolist(), value.shape, value)

    def _describe(self, fake: Tensor) -> JsonObject:
        sizes = [
            size if isinstance(size, int) else self.symbols.shape_env.replace(size.node.expr) for size in fake.shape
        ]
        shape = [int(size) if isinstance(size, int) or size.is_Integer else str(size) for size in sizes]
        return {"shape": shape, **graph.encode(fake.dtype), **graph.encode(fake.device)}


def _expression(value: object) -> Hashable:
    return value.node._expr if isinstance(value, SYMBOLIC) else value
