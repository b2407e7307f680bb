"""The path of a call through one graph: check the guards, capture, fuse, bind, run."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from onediff_sd.backends.cuda_graphs import CudaGraphs, SharedMemory
from onediff_sd.backends.interface import Backend
from onediff_sd.compiler.bindings import Bindings
from onediff_sd.compiler.capture.capturing import Capture, Refusal
from onediff_sd.compiler.capture.structure import unflatten
from onediff_sd.compiler.captures import Candidates, Captures
from onediff_sd.compiler.guards.call import Call, Numbers
from onediff_sd.compiler.guards.snapshot import ObjectSnapshot
from onediff_sd.compiler.guards.state import State
from onediff_sd.compiler.hints import Hints, Obstacle
from onediff_sd.compiler.hooks import has_global_hooks
from onediff_sd.compiler.interception import interception, is_inside_a_capture
from onediff_sd.compiler.options import OneflowCompileOptions
from onediff_sd.compiler.passes.step_cache import FEATURE
from onediff_sd.compiler.program import WHOLE, Cut, Program, Programs
from onediff_sd.compiler.steady import in_one_image, prelude_token
from onediff_sd.compiler.step_caching import Feature, Step, step_for
from onediff_sd.compiler.weights import acts_on_its_own, changing_parts, int8_of
from onediff_sd.errors import log
from onediff_sd.utils.types import Args, Kwargs

CUT = "(cut)"  # among an example's shapes
# What a graph from a file with a right checksum may still raise.
MALFORMED = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    StopIteration,
    TypeError,
    ValueError,
)


class Uncompiled(Exception):
    """Nothing of this call can run compiled, for the reason given. There is none if that is no news."""


@dataclass
class Compiler:
    """What a compiled module and its parts share. Whoever uses any of it holds the lock."""

    options: OneflowCompileOptions
    hints: Hints
    backend: Backend
    captures: Captures = field(default_factory=Captures)
    lock: Any = field(default_factory=threading.RLock)
    rebinds: int = 0


class View:
    """A module as it was at one moment, with the captures that fit it."""

    def __init__(self, module: nn.Module, compiler: Compiler) -> None:
        self.state = State(module, compiler.hints, stateful=compiler.captures.stateful)
        devices = {tensor.device for tensor in self.state.tensors.values() if tensor.ndim}
        self.device = max(devices, key=lambda device: device.type != "cpu", default=None)
        self.obstacle = self.state.obstacle or _obstacle_in_weights(self.state, devices, compiler.backend)
        self.objects = ObjectSnapshot(self.state)
        self.candidates = Candidates(compiler.captures, self.state)
        self._token = object()  # stands for this view, and holds none of its memory

    def revision(self) -> tuple[object, int]:
        """A view outlasts a write to weights that the kernels read in place. This does not."""
        return self._token, sum(map(attrgetter("_version"), self._versioned))

    @functools.cached_property
    def _versioned(self) -> list[Tensor]:
        weights = chain.from_iterable(map(changing_parts, self.state.tensors.values()))
        return [weight for weight in weights if not weight.is_inference()]


class Runtime:
    """Runs one module as one graph."""

    def __init__(self, module: nn.Module, compiler: Compiler, shared: SharedMemory | None = None) -> None:
        self.module = module
        self.compiler = compiler
        self.narrow = compiler.hints.widened_for_range(module)
        self._is_part = shared is not None  # the Python around it may write through what it returns
        self.cuda_graphs = CudaGraphs(shared)
        self.programs = Programs({}, self.narrow, compiler.backend)
        self.bindings = Bindings()
        self.last_view: View | None = None

    def release(self) -> None:
        """Let go of all that holds the module's memory or the GPU's. Captures and programs stay."""
        self.last_view = None
        self.bindings = Bindings()
        self.cuda_graphs.clear()
        self.programs.int8 = {}

    def is_current(self) -> bool:
        view = self.last_view
        return view is not None and view.objects.holds() and self.bindings.memory_holds()

    def view(self) -> View:
        """The module as it is now."""
        if self.last_view and self.is_current():
            return self.last_view
        self.last_view = None
        view = View(self.module, self.compiler)
        # What has an obstacle may be offloaded, and its memory must not be held.
        self.bindings.start(None if view.obstacle else view.state)
        int8 = {name: weight for name, tensor in view.state.tensors.items() if (weight := int8_of(tensor))}
        if self.programs.serve(int8):
            self.programs.int8 = int8
        elif not view.obstacle:
            self.programs = Programs(int8, self.narrow, self.compiler.backend)
            self.cuda_graphs.clear()
        self.last_view = view
        return view

    def __call__(self, args: Args, kwargs: Kwargs) -> object:
        """Raises `Obstacle` if the module cannot be one graph now, or `Uncompiled`."""
        if _eager_is_forced():
            raise Uncompiled
        if has_global_hooks():
            raise Uncompiled("a global forward hook is registered")
        if reason := interception():
            raise Uncompiled() if is_inside_a_capture() else Uncompiled(reason)
        if guess := self._guess(args, kwargs):
            return guess[0]
        view = self.view()
        if view.obstacle:
            raise Obstacle(view.obstacle.reason, view.obstacle.place)
        call = self._call(view, args, kwargs)
        captures = self.compiler.captures
        graph = None
        try:
            graph = view.candidates.find(call)
            graph = graph or captures.trace(
                view.state, call, view.candidates.reason_to_capture(call), self.compiler.options
            )
            if isinstance(graph, Refusal):
                view.candidates.code_change(graph, call)  # so that a change in it is seen
                raise Obstacle(graph.obstacle.reason, graph.obstacle.place)
            if self._is_part and any(path is None for _, path in graph.aliases):
                raise Obstacle("returns a view of an argument")
            return self._step(view, graph, call, _cut(view, graph, call, step_for(self.module)))
        except MALFORMED as error:
            suspect = graph in captures.unproven if graph else captures.unproven
            if isinstance(error, torch.OutOfMemoryError) or not suspect:
                raise
            log.warning("A loaded graph failed on its first call (%r), so it is captured again.", error)
        captures.drop_unproven()
        self.release()
        return self(args, kwargs)

    def has_graph_for(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether the last view has one. It neither looks at the module anew nor traces."""
        view = self.last_view
        if view is None or view.obstacle or not self.is_current():
            return False
        graph = view.candidates.find(Call(self.module, args, kwargs, self.compiler.hints, view.device))
        return graph is not None and not isinstance(graph, Refusal)

    def _guess(self, args: Args, kwargs: Kwargs) -> tuple[object] | None:
        """Starts the GPU on the last view's graph, and checks the module meanwhile. A stale result is dropped."""
        view = self.last_view
        # An index that only the changed module has room for would end the process on a GPU.
        if any(isinstance(x, Tensor) and not x.is_floating_point() for x in args[:1]):  # the quick test, for token ids
            return None
        if not (view and self.cuda_graphs.recordings and not view.obstacle and self.bindings.memory_holds()):
            return None
        call = self._call(view, args, kwargs)
        if not all(tensor.is_floating_point() for tensor in call.state.tensors.values()):
            return None
        graph = view.candidates.find(call, trust_code=True)
        if graph is None:
            return None
        cut = _cut(view, graph, call, step_for(self.module))
        program = self.programs.made.get((graph, cut, call.device))
        if not (program and self.bindings.has(program, call.adapter_scale)) or program.executable.random:
            return None
        result = self._step(view, graph, call, cut)
        return (result,) if view.objects.holds() and not view.candidates.code_change(graph, call) else None

    def _call(self, view: View, args: Args, kwargs: Kwargs) -> Call:
        call = Call(self.module, args, kwargs, self.compiler.hints, view.device)
        tensors = chain(call.state.tensors.values(), self.module.parameters())
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise Uncompiled("gradients are on; call it under torch.no_grad()")
        return call

    def _step(self, view: View, graph: Capture, call: Call, cut: Cut) -> object:
        step = step_for(self.module)
        tensors = call.state.tensors
        numbers = call.numbers
        if step and step.forecast and cut.takes_feature:
            tensors = tensors | {FEATURE: step.forecast.values}
            numbers = numbers | {FEATURE: list(step.forecast.values.shape)}
        outputs = self.run(view, graph, cut, numbers, tensors, call.adapter_scale, call.device)
        for index, path in graph.aliases if self._is_part else ():
            outputs[index] = tensors[path]
        if step:
            step.skipped = cut.takes_feature or bool(cut.dropped_outputs)
            step.feature = None
            if cut.returns_feature and self.program(graph, cut, call.device).has_feature:
                step.feature = Feature(outputs.pop(), _origin(view, graph, call))
                cached = self.program(graph, Cut(takes_feature=True), call.device)
                step.unread = frozenset(tensors.keys() - cached.input_types.keys())
        return self._result(graph, outputs)

    def _result(self, graph: Capture, outputs: list[object]) -> object:
        result = unflatten(graph.outputs, iter(outputs), graph.classes)
        self.compiler.captures.unproven.discard(graph)
        return result

    def program(self, graph: Capture, cut: Cut, device: torch.device) -> Program:
        made = self.programs.made.get((graph, cut, device))
        if made:
            return made
        steady = () if self._is_part else self.compiler.hints.steady_arguments(self.module)  # parts share memory
        with _plain_mode(device):
            return self.programs.get(graph, cut, device, steady)

    def run(
        self,
        view: View,
        graph: Capture,
        cut: Cut,
        numbers: Numbers,
        tensors: Mapping[str, Tensor],
        adapter_scale: float,
        device: torch.device,
    ) -> list[Any]:
        """The flat outputs of a capture that fits the view."""
        program = self.program(graph, cut, device)
        options = self.compiler.options
        with _plain_mode(device), self.cuda_graphs.in_order(device):
            self.bindings.look_for_unseen_writes(tensors.values(), device)
            if not self.bindings.has(program, adapter_scale):
                self.compiler.rebinds += 1
                if self.bindings.bind(program, view.state, adapter_scale):
                    self.cuda_graphs.forget(program.executable)
            sizes, inputs = program.inputs(tensors, graph.values_for(view.state.guards, numbers) or {})
            limit = options.max_cached_graph_size if options.use_graph else 0
            read = [tensors[path] for path in program.prelude_inputs]
            as_they_lie = in_one_image() and self.compiler.hints.returns_any_layout(self.module)
            layout = torch.preserve_format if as_they_lie else torch.contiguous_format
            weights = self.bindings.weights(program)
            with prelude_token(self, self.module, read, lambda: (view.revision(), self.compiler.rebinds)) as token:
                outputs = self.cuda_graphs.run(program.executable, weights, sizes, inputs, limit, token, layout)
        if cut != WHOLE:
            numbers = numbers | {CUT: [cut.returns_feature, cut.takes_feature, *cut.dropped_outputs]}
        others = [example for example in graph.examples if _shapes(example) != _shapes(numbers)]
        graph.examples = [*others, numbers][-max(1, options.max_cached_graph_size) :]
        return outputs

    def warm_up(self, view: View, device: torch.device) -> None:
        """Run each fitting graph's recent shapes on noise, so that the first real call only replays."""
        generator = torch.Generator().manual_seed(0)
        for graph in [] if view.obstacle else view.candidates.fitting():
            for numbers in list(graph.examples):
                if graph.values_for(view.state.guards, numbers) is None or view.candidates.code_change(graph):
                    continue
                returns, takes, *dropped = numbers.get(CUT, (False, False))
                cut = Cut(returns, takes, tuple(dropped))
                program = self.program(graph, cut, device)
                tensors = {path: _noise(numbers[path], *kind, generator) for path, kind in program.input_types.items()}
                with program.executable.keeping_generators():
                    self._result(graph, self.run(view, graph, cut, numbers, tensors, 1.0, device))


def _eager_is_forced() -> bool:
    """By `torch.compiler.set_stance("force_eager")`, which imports that module."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    return dynamo is not None and dynamo._stance.stance == "force_eager"


def _obstacle_in_weights(state: State, devices: set[torch.device], backend: Backend) -> Obstacle | None:
    if len(devices - {torch.device("cpu")}) > 1:
        return Obstacle("has weights on several GPUs")
    for name, weight in state.tensors.items():
        if not acts_on_its_own(weight):
            continue
        place = name.rpartition(".")[0]
        kind = type(weight).__name__
        wrapped = is_traceable_wrapper_subclass(weight)
        if not (wrapped and backend.takes_wrapped_weights):
            cure = 'backend="inductor"' if wrapped else "compile_blocks"
            return Obstacle(f"has a {kind}, which the {backend.name} backend cannot read and {cure} can", place)
        if name in state.adapters:
            return Obstacle(f"has a {kind}, into which an adapter cannot be merged", place)
    return None


def _cut(view: View, graph: Capture, call: Call, step: Step | None) -> Cut:
    if step is None:
        return WHOLE
    if step.dropped_outputs is not None:
        return Cut(dropped_outputs=step.dropped_outputs)
    fits = step.forecast is not None and step.forecast.origin == _origin(view, graph, call)
    return Cut(returns_feature=not fits, takes_feature=fits)


def _origin(view: View, graph: Capture, call: Call) -> tuple[object, ...]:
    return view.revision(), call.adapter_scale, graph, call.device, *map(tuple, _shapes(call.numbers))


def _shapes(numbers: Numbers) -> list[list[int]]:
    return [value for value in numbers.values() if isinstance(value, list)]


def _noise(shape: list[int], dtype: torch.dtype, device: torch.device, generator: torch.Generator) -> Tensor:
    """Zeros would prove nothing of a kernel that is checked on its first run. An index is zero all the same."""
    if not dtype.is_floating_point:
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.rand(shape, generator=generator, device="cpu").to(device, dtype)


@contextlib.contextmanager
def _plain_mode(device: torch.device) -> Iterator[None]:
    """The graph already has autocast's casts, and the buffers made here must serve callers in any mode."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield
