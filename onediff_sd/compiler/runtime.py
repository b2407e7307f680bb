"""The state behind one compiled module, and the path of a call: check, capture, fuse, bind, run."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from onediff_sd.backends.cuda_graphs import Replays
from onediff_sd.backends.interface import Backend
from onediff_sd.compiler.binding import Binder, addresses
from onediff_sd.compiler.capture.capturing import Capture, as_assumed, capture
from onediff_sd.compiler.capture.structure import unflatten
from onediff_sd.compiler.guards.call import Call
from onediff_sd.compiler.guards.snapshot import MemorySnapshot, ObjectSnapshot
from onediff_sd.compiler.guards.state import Survey, difference
from onediff_sd.compiler.hints import Hints, SlowPath
from onediff_sd.compiler.options import OneflowCompileOptions
from onediff_sd.compiler.program import Program
from onediff_sd.compiler.weights import acts_on_its_own, int8_of
from onediff_sd.errors import CaptureError, log

MANY_CAPTURES = 10  # from here on, each is a warning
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


class Runtime:
    def __init__(self, module: nn.Module, options: OneflowCompileOptions, hints: Hints, backend: Backend) -> None:
        self.module, self.options, self.hints, self.backend = module, options, hints, backend
        self.lock = threading.RLock()
        self.captures: list[Capture] = []
        self.reasons: list[str] = []  # for each capture made in this process
        self.sources: set[str] = set()  # the Python modules whose code was captured
        self._unproven: set[Capture] = set()
        self.file: Path | None = None  # for `options.graph_file`, from the first call on
        self.binds = 0
        self.replays = Replays()
        self.narrow = hints.widened_for_range(module)
        self._programs: dict[Capture, Program] = {}
        self._int8: dict[str, Any] = {}
        self.fitting: list[Capture] = []  # the captures that fit the last survey
        self.device: torch.device | None = None
        self.release()

    def release(self) -> None:
        """Let go of all that holds the module's memory or the GPU's. Captures stay."""
        self._survey: Survey | None = None
        self._objects: ObjectSnapshot | None = None
        self._memory: MemorySnapshot | None = None
        self._binder, self._scale = Binder(), 1.0
        self._bound: dict[Program, list[Any]] = {}
        self._copied: list[Tensor] = []
        if self._int8:
            self._programs, self._int8 = {}, {}
        self._addresses: dict[Program, list[int]] = {}
        self.replays.clear()

    def release_if_changed(self) -> None:
        with self.lock:
            if self._survey and not self._unchanged():
                self.release()

    def _unchanged(self) -> bool:
        return bool(self._objects and self._memory and self._objects.holds() and self._memory.holds())

    def survey(self) -> Survey:
        """The module as it is now."""
        if self._survey is None or not self._unchanged():
            self._survey, survey = None, Survey(self.module, self.hints)
            self._check_weights(survey)
            self._survey = survey
            self._objects, self._memory = ObjectSnapshot(survey), MemorySnapshot(survey)
            self._bound, self._copied = {}, []
            self.fitting = [c for c in self.captures if as_assumed(c.module, survey.facts) == c.module]
            devices = {tensor.device for tensor in survey.tensors.values() if tensor.ndim}
            self.device = max(devices, key=lambda device: device.type != "cpu", default=None)
            if len(devices - {torch.device("cpu")}) > 1:
                survey.slow = "its weights are on several GPUs"
            int8 = {name: weight for name, tensor in survey.tensors.items() if (weight := int8_of(tensor))}
            layers = {name: (id(weight.gain), weight.static, weight.values.dtype) for name, weight in int8.items()}
            if layers != {name: key for name, (key, _) in self._int8.items()}:
                self._programs, self._addresses = {}, {}
                self.replays.clear()
            self._int8 = {name: (layers[name], weight) for name, weight in int8.items()}
        return self._survey

    def _check_weights(self, survey: Survey) -> None:
        for name, weight in survey.tensors.items():
            if not acts_on_its_own(weight):
                continue
            wrapped = is_traceable_wrapper_subclass(weight)
            if not (wrapped and self.backend.takes_wrapped_weights):
                cure = 'Use backend="inductor"' if wrapped else "Use compile_blocks, or float weights"
                raise CaptureError(
                    f"Cannot compile {type(self.module).__name__}: {name} is a {type(weight).__name__}, which the "
                    f"{self.backend.name} backend cannot read. {cure}."
                )
            if name in survey.adapters:
                survey.slow = f"{name} is a {type(weight).__name__}, into which an adapter cannot be merged"

    def add(self, captures: list[Capture]) -> None:
        """Take captures from a file."""
        self.captures += captures
        self._unproven |= set(captures)
        self._objects = None

    def drop_unproven(self) -> None:
        """Forget the captures from files that have yet to run."""
        self.captures = [found for found in self.captures if found not in self._unproven]
        self._programs, self._unproven = {}, set()
        self.release()

    def __call__(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Raises `SlowPath` if the module has to run uncompiled."""
        with self.lock:
            if (guess := self._guess(args, kwargs)) is not None:
                return guess[0]
            survey, found = self.survey(), None
            call = self._call(survey, args, kwargs)
            try:
                found = self._find(call, survey) or self._capture(call, survey)
                return self.run(found, call.numbers, call.survey.tensors, call.adapter_scale, call.device)
            except MALFORMED as error:
                suspect = found in self._unproven if found else self._unproven
                if isinstance(error, torch.OutOfMemoryError) or not suspect:
                    raise
                log.warning("A loaded graph failed on its first call (%r), so it is captured again.", error)
            self.drop_unproven()
            return self(args, kwargs)

    def _guess(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any] | None:
        """Starts the GPU on the last survey's graph, and checks the module meanwhile. A stale result is dropped."""
        survey, objects, memory = self._survey, self._objects, self._memory
        if not (survey and objects and memory and self.replays.recordings and not survey.slow and memory.holds()):
            return None
        call = self._call(survey, args, kwargs)
        # An index that only the changed module has room for would end the process on a GPU.
        indexes = not all(tensor.is_floating_point() for tensor in call.survey.tensors.values())
        found = None if indexes else self._find(call, survey)
        program = self._programs.get(found) if found else None
        if not (found and program in self._bound and call.adapter_scale == self._scale) or program.executable.random:
            return None
        result = self.run(found, call.numbers, call.survey.tensors, call.adapter_scale, call.device)
        return (result,) if objects.holds() else None

    def _call(self, survey: Survey, args: Any, kwargs: dict[str, Any]) -> Call:
        if survey.slow or torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
            raise SlowPath(survey.slow or "a global forward hook is registered")
        call = Call(self.module, args, kwargs, self.hints, self.device)
        tensors = chain(call.survey.tensors.values(), self.module.parameters())
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise SlowPath("gradients are on; call it under torch.no_grad()")
        return call

    def _find(self, call: Call, survey: Survey) -> Capture | None:
        for found in self.fitting:
            fits = as_assumed(found.call, call.survey.facts) == found.call
            if fits and found.values_for(survey.facts, call.numbers) is not None:
                return found
        return None

    def _capture(self, call: Call, survey: Survey) -> Capture:
        floats = [path for path, fact in survey.facts.items() if isinstance(fact, float)]
        earlier = ((path, old.module.get(path)) for old in self.captures for path in floats)
        varying = {path for path, fact in earlier if fact not in (None, "None", survey.facts[path])}
        reason, start = self._reason(call, survey), time.perf_counter()
        found = capture(survey, call, varying, self.options.dynamic)
        self.captures.append(found)
        self.fitting.append(found)
        self.reasons.append(reason)
        homes = {base.__module__ for kind in set(map(type, survey.objects)) for base in kind.__mro__}
        packages = {home.partition(".")[0] for home in homes}  # a package's top has its version
        self.sources |= homes | (packages - {"torch"})
        level = logging.WARNING if self.options.debug_level >= 0 or len(self.reasons) >= MANY_CAPTURES else logging.INFO
        log.log(level, "Captured %s in %.1f s: %s", type(self.module).__name__, time.perf_counter() - start, reason)
        return found

    def _reason(self, call: Call, survey: Survey) -> str:
        if not self.captures:
            return "first call"
        last = (self.fitting or self.captures)[-1]
        for assumed, facts in ((last.module, survey.facts), (last.call, call.survey.facts)):
            if (now := as_assumed(assumed, facts)) != assumed:
                return difference(assumed, now)
        return f"the code takes another path for {call.numbers}"

    def program(self, found: Capture, device: torch.device) -> Program:
        if found not in self._programs or self._programs[found].device != device:
            with _plain_mode(device):
                int8 = {name: weight for name, (_, weight) in self._int8.items()}
                self._programs[found] = Program(found, int8, device, self.narrow, self.backend)
        return self._programs[found]

    def run(
        self, found: Capture, numbers: dict[str, Any], tensors: Mapping[str, Tensor], scale: float, device: torch.device
    ) -> Any:
        """Run a capture that fits the last survey."""
        assert self._survey is not None
        program, options = self.program(found, device), self.options
        with _plain_mode(device), self.replays.in_order(device):
            weights = self._bind(program, self._survey, scale)
            sizes, inputs = program.inputs(tensors, found.values_for(self._survey.facts, numbers) or {})
            limit = options.max_cached_graph_size if options.use_graph else 0
            outputs = self.replays.run(program.executable, weights, sizes, inputs, limit)
        result = unflatten(found.outputs, iter(outputs))
        self._unproven.discard(found)
        others = [example for example in found.examples if _shapes(example) != _shapes(numbers)]
        found.examples = [*others, numbers][-max(1, options.max_cached_graph_size) :]
        return result

    def _bind(self, program: Program, survey: Survey, scale: float) -> list[Any]:
        if scale != self._scale and survey.adapters:
            self._bound, self._copied = {}, []
        self._scale = scale
        if program not in self._bound:
            self._memory = None  # it holds the memory that weights move out of
            before = _places(survey) if self._bound else None
            weights, copied = self._binder.bind(program.slots, survey, self._scale)
            if before and _places(survey) != before:
                self._bound = {}
            self._bound[program], self._copied = weights + program.constants, self._copied + copied
            self._memory, self.binds = MemorySnapshot(survey, self._copied), self.binds + 1
            if self._addresses.get(program) != (now := addresses(weights)):
                self._addresses[program] = now
                self.replays.forget(program.executable)
        return self._bound[program]


def _places(survey: Survey) -> list[int]:
    return addresses([int8_of(tensor) or tensor for tensor in survey.tensors.values()])


def _shapes(numbers: dict[str, Any]) -> list[Any]:
    return [value for value in numbers.values() if isinstance(value, list)]


@contextlib.contextmanager
def _plain_mode(device: torch.device) -> Iterator[None]:
    """The graph already has autocast's casts, and the buffers made here must serve callers in any mode."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield
