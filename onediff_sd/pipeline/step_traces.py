"""Spares a scheduler's step the arithmetic that it has done before.

Most of a step's operations work out coefficients on the host, and these are the same for each image of one
schedule. So a step is traced: its few operations on samples, with their coefficients, and the attributes that
it sets. A later step from an equal state runs only those, which for UniPC are 25 of 150.
"""

import operator
import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onediff_sd.compiler.interception import foreign_modes
from onediff_sd.utils.patches import is_patch
from onediff_sd.utils.types import Args, Kwargs

Operation = tuple[Callable[..., Any], Args, Kwargs]
Run = Callable[[Callable[..., Any], Args, Kwargs], Any]  # runs an operation

KEPT_TRACES = 1024  # for a class
STOCK_MODULES = ("diffusers.", "onediff_sd.", "dataclasses.")
LAYOUT_TYPES = {torch.Size, torch.dtype, torch.device}
LAYOUT_QUERIES = {Tensor.dim, Tensor.size, Tensor.__len__, Tensor.ndim.__get__}  # type: ignore[attr-defined]
PLAIN_TYPES = {type(None), bool, int, float, str, *LAYOUT_TYPES}
IMMUTABLE = (*PLAIN_TYPES, slice, EllipsisType, np.generic, torch.layout, torch.memory_format)


@dataclass(frozen=True)
class Variable:
    """In a trace, it stands for what differs between images: a sample, a generator, or what is computed from one."""

    index: int


class Trace(NamedTuple):
    operations: list[Operation]  # each one's results are the next variables
    result: object
    attributes: dict[str, object]

    def replay(self, scheduler: object, variables: list[object], run: Run) -> object:
        def operand(leaf: object) -> object:
            return variables[leaf.index] if type(leaf) is Variable else leaf

        def given_out(leaf: object) -> object:
            return leaf.clone() if type(leaf) is Tensor else operand(leaf)

        for func, args, kwargs in self.operations:
            result = run(func, _mapped(operand, args), kwargs and _mapped(operand, kwargs))
            variables += [result] if isinstance(result, Tensor) else result
        vars(scheduler).update(_mapped(given_out, self.attributes))
        return _mapped(given_out, self.result)


class TracedSteps:
    """The steps that the schedulers of one class have taken, by the state and the arguments that they began with."""

    def __init__(self, kind: type, run: Run) -> None:
        self._kind = kind
        self._run = run
        self._code: list[object] = []
        self._is_stock = False
        self._traces: dict[Hashable, Trace] = {}

    def can_trace(self, scheduler: object) -> bool:
        """Only diffusers' own code: another author's may depend on anything, and may do more than compute."""
        overriding, kind = type(scheduler).__mro__[:2]
        if kind is not self._kind or not kind.__module__.startswith("diffusers."):
            return False
        module = sys.modules[kind.__module__]
        code = [*vars(overriding).values(), *vars(kind).values(), *vars(module).values(), torch.randn]
        if len(code) != len(self._code) or any(map(operator.is_not, code, self._code)):
            self._is_stock = not any(is_patch(member, STOCK_MODULES) for member in code)
            self._traces = {}
            self._code = code
        is_altered = torch._C._is_any_autocast_enabled() or torch._C._len_torch_function_stack() or foreign_modes()
        return self._is_stock and not is_altered

    def step(self, scheduler: object, *args: object, **kwargs: object) -> object:
        tracer = Tracer(self._run)
        state = {name: tracer.describe(value) for name, value in vars(scheduler).items()}
        call = tracer.describe((args, kwargs))
        key = (*state.items(), call, torch.get_default_dtype(), torch.is_inference_mode_enabled())
        if trace := self._traces.get(key):
            return trace.replay(scheduler, tracer.variables, self._run)
        with tracer:
            result = self._kind.step(scheduler, *args, **kwargs)  # type: ignore[attr-defined]
        if not tracer.is_complete:
            return result
        changed = {name: value for name, value in vars(scheduler).items() if tracer.describe(value) != state.get(name)}
        trace = Trace(tracer.operations, tracer.template(result), tracer.template(changed))
        if tracer.is_complete:
            if len(self._traces) >= KEPT_TRACES:
                self._traces = {}
            self._traces[key] = trace
        return result


class Tracer(TorchFunctionMode):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.variables: list[object] = []
        self.is_complete = True  # whether the operations are all that the variables took part in
        self._run = run
        self._indices: dict[int, int] = {}  # of the variables, by `id`

    def describe(self, value: Any) -> Hashable:
        """Equal for values that a step treats alike. The samples and generators in it become variables."""
        kind: type = type(value)
        if kind in PLAIN_TYPES:
            return kind, value
        if kind is list or kind is tuple:
            return kind, *map(self.describe, value)
        if isinstance(value, dict):
            attributes = getattr(value, "__dict__", None)  # `config.x = y` sets only that, and steps read only that
            return kind, *value, *map(self.describe, value.values()), self.describe(attributes)
        if id(value) not in self._indices and _varies(value):
            self._add(value)
        if (index := self._indices.get(id(value))) is not None:
            return (index, value.device) if kind is torch.Generator else (index, value.device, value.shape, value.dtype)
        if kind is Tensor and value.dtype != torch.bfloat16 and not value.requires_grad:
            value = value.numpy()
        if isinstance(value, np.ndarray | np.generic):
            return kind, value.shape, value.dtype, hash(value.tobytes())
        self.is_complete = False  # such as a noise sampler
        return object()

    def template(self, value: object) -> Any:
        """With a `Variable` for each variable, and copies of the coefficients."""
        return _mapped(self._placeholder, value)

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        result = self._run(func, args, kwargs)
        if not self.is_complete or type(result) in LAYOUT_TYPES or func in LAYOUT_QUERIES:
            return result
        operands = set(map(id, _leaves((*args, *kwargs.values()))))
        results = result if isinstance(result, (tuple, list)) else [result]
        if operands & self._indices.keys() or "rand" in func.__name__ or any(map(_varies, results)):
            constants = operands - self._indices.keys()
            self.operations.append((func, self.template(args), self.template(kwargs)))
            for each in results:
                if not isinstance(each, Tensor) or id(each) in constants:  # it was read, or written into a constant
                    self.is_complete = False
                self._add(each)
        return result

    def _add(self, variable: object) -> None:
        self._indices[id(variable)] = len(self.variables)
        self.variables.append(variable)

    def _placeholder(self, leaf: object) -> object:
        if id(leaf) in self._indices:
            return Variable(self._indices[id(leaf)])
        if type(leaf) is Tensor and not _varies(leaf):
            return leaf.clone()
        if not isinstance(leaf, IMMUTABLE):
            self.is_complete = False
        return leaf


def is_coefficient(tensor: Tensor) -> bool:
    """A number, a table or a small matrix. A sample has a batch, channels and at least one more axis."""
    return tensor.ndim <= 2


def _varies(value: object) -> bool:
    if isinstance(value, Tensor):
        return not (value.is_cpu and is_coefficient(value))
    return type(value) is torch.Generator


def _mapped(function: Callable[[object], object], value: object) -> Any:
    """Many times quicker than `tree_map`."""
    if type(value) is tuple or type(value) is list:
        return type(value)([_mapped(function, item) for item in value])
    if isinstance(value, dict):  # a scheduler's output is one too
        return type(value)(**{name: _mapped(function, item) for name, item in value.items()})
    return function(value)


def _leaves(values: Iterable[object]) -> list[object]:
    leaves: list[object] = []
    for value in values:
        if type(value) is tuple or type(value) is list:
            leaves += _leaves(value)
        else:
            leaves.append(value)
    return leaves
