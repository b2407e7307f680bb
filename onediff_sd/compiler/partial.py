"""Runs a module that cannot be one graph: its own `forward` in Python, and each child compiled by the same rule.

So what cannot be captured runs in Python with its ancestors, and all their other children stay
compiled. The children are reached through PyTorch's slot for a module's compiled call, which copies
and pickles leave out. It leads here only during a call of the compiled module, so the plain one stays
plain. A layer of `torch.nn`, or a subclass that takes no more, is about one op and quicker without a graph.
"""

import contextlib
import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch
from torch import nn

from onediff_sd.backends.cuda_graphs import SharedMemory
from onediff_sd.compiler.guards.snapshot import Edit, Edits, ObjectSnapshot
from onediff_sd.compiler.guards.state import has_hooks
from onediff_sd.compiler.hints import Obstacle
from onediff_sd.compiler.runtime import Compiler, Runtime, Uncompiled, View
from onediff_sd.utils.types import Args, Kwargs

SLOT = "_compiled_call_impl"
MAX_FAILURES = 2  # in a row. The second try is for a module that sets something up on its first call.
MAX_CAPTURES = 12  # in the last `RECENT_CALLS`
RECENT_CALLS = 4 * MAX_CAPTURES  # guidance may take several calls a step

_active: ContextVar["Parts | None"] = ContextVar("parts", default=None)


class Pause:
    """Stops looking at a module whose state changes with every call, until someone else edits it."""

    def __init__(self, obstacle: Obstacle, view: View, keeps_graphs: bool) -> None:
        self.obstacle = obstacle
        self.keeps_graphs = keeps_graphs  # whether a call that has a graph already may still use it
        self._view = view
        self._edits = Edits(view.state)

    def edits(self) -> set[Edit]:
        """Since it was last asked."""
        code = {(0, "code")} if self._view.candidates.code_has_changed() else set()
        return self._edits.since_last() | code


class Attempts:
    """Calls a module's runtime, unless that would look at the whole module or trace it for every call."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._failures = 0  # calls in a row that took that effort and found an obstacle
        self._captured: deque[bool] = deque(maxlen=RECENT_CALLS)  # whether each call needed a new graph
        self._pause: Pause | None = None
        self._useless: set[Edit] = set()  # the edits that have not ended the obstacle
        self._last_edits: set[Edit] = set()

    def __call__(self, args: Args, kwargs: Kwargs) -> object:
        """Raises as the runtime does."""
        if self._pause and self._pause.keeps_graphs and self.runtime.has_graph_for(args, kwargs):
            return self.runtime(args, kwargs)
        edits = self._end_pause()
        captures = self.runtime.compiler.captures
        view = self.runtime.last_view
        traces = captures.traces
        try:
            result = self.runtime(args, kwargs)
        except Obstacle as obstacle:
            traced = captures.traces != traces
            self._failures = self._failures + 1 if traced or self.runtime.last_view is not view else 0
            self._useless |= edits if traced else set()
            if self._failures >= MAX_FAILURES:
                self._begin_pause(Obstacle(obstacle.reason, obstacle.place))
            raise
        self._failures = 0
        captured = captures.traces != traces and self.runtime.compiler.options.dynamic
        self._captured.append(captured)
        if captured and sum(self._captured) >= MAX_CAPTURES:
            self._useless |= edits
            self._begin_pause(Obstacle(f"needs a new graph for every call ({captures.reasons[-1]})"), keeps_graphs=True)
        else:
            self._useless = set()
        return result

    def ran_in_python(self) -> None:
        """What the call itself changed is no reason to try again."""
        if self._pause:
            self._pause.edits()

    def release(self) -> None:
        self._pause = None
        self.runtime.release()

    def _begin_pause(self, obstacle: Obstacle, keeps_graphs: bool = False) -> None:
        assert self.runtime.last_view
        self._pause = Pause(obstacle, self.runtime.last_view, keeps_graphs)

    def _end_pause(self) -> set[Edit]:
        """The edits that end it. Raises its obstacle if there are none."""
        if self._pause is None:
            return set()
        edits = self._pause.edits()
        new = edits - self._useless - self._last_edits  # an edit at every step is part of the model's work
        self._last_edits = edits
        if not new:
            raise Obstacle(self._pause.obstacle.reason, self._pause.obstacle.place)
        self._pause = None
        return new


class Parts:
    """The runtimes of a module's descendants. They share their captures and the GPU's working memory."""

    def __init__(self, root: nn.Module, compiler: Compiler) -> None:
        self._root = root
        self._compiler = compiler
        self._memory = SharedMemory()
        self.attempts: dict[nn.Module, Attempts] = {}
        self._resting: dict[int, tuple[torch.device, torch.dtype]] | None = None  # each weight, between calls
        self._view: View | None = None

    @contextlib.contextmanager
    def compiled(self, view: View | None) -> Iterator[None]:
        """Inside, the root's descendants run compiled. `view` is the root's latest."""
        with self._compiler.lock:
            if self._resting is None or view is not self._view:
                self._take_stock(view)
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def release(self) -> None:
        self.attempts = {}
        self._resting = None
        self._view = None

    def _take_stock(self, view: View | None) -> None:
        modules = set(self._root.modules()) - {self._root}
        unrouted = [module for module in modules if SLOT not in vars(module) and _is_worth_a_graph(module)]
        is_current = bool(unrouted and view and view.objects.holds())
        for module in unrouted:
            vars(module)[SLOT] = functools.partial(_route, module)
        if view and is_current:  # our own change is none
            view.objects = ObjectSnapshot(view.state)
        self.attempts = {module: attempts for module, attempts in self.attempts.items() if module in modules}
        self._resting = {id(weight): (weight.device, weight.dtype) for weight in self._root.parameters()}
        self._view = view

    def call(self, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        in_python: Callable[..., object] = module._call_impl
        # Hooks, and a forward that was put in place of the class's, must get the module itself.
        if module._forward_pre_hooks or has_hooks(module, self._compiler.hints) or has_foreign_forward(module):
            return in_python(*args, **kwargs)
        with self._compiler.lock:
            attempts = self._attempts_for(module)
            with contextlib.suppress(Obstacle, Uncompiled):
                if attempts:
                    return attempts(args, kwargs)
        try:
            return in_python(*args, **kwargs)
        finally:
            with self._compiler.lock:
                if attempts:
                    attempts.ran_in_python()

    def _attempts_for(self, module: nn.Module) -> Attempts | None:
        """None for a module that was moved for this call, as by offloading: a graph would hold on to its memory."""
        attempts = self.attempts.get(module)
        if attempts and attempts.runtime.last_view and attempts.runtime.bindings.memory_holds():
            return attempts
        resting = self._resting or {}
        if any(resting.get(id(weight)) != (weight.device, weight.dtype) for weight in module.parameters()):
            self.attempts.pop(module, None)
            self._view = None  # or else the whole model has moved, so the next call takes stock again
            return None
        return attempts or self.attempts.setdefault(module, Attempts(Runtime(module, self._compiler, self._memory)))


def has_foreign_forward(module: nn.Module) -> bool:
    """Libraries that wrap a module's `forward` leave its own there when they are done."""
    forward = vars(module).get("forward")
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def _is_worth_a_graph(module: nn.Module) -> bool:
    if hasattr(module, "uncompiled_class"):  # compiled in its own right
        return False
    kinds = [base for base in type(module).__mro__ if "forward" in vars(base) and base is not nn.Module]
    layer = next((kind for kind in kinds if kind.__module__.startswith("torch.nn.")), None)
    if layer is None or module._modules:
        return bool(kinds)
    return _argument_count(kinds[0]) > _argument_count(layer)  # then it does more, as a causal convolution does


def _argument_count(kind: type[nn.Module]) -> int:
    return len(inspect.getfullargspec(kind.forward).args)


def _route(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    parts = None if torch.compiler.is_compiling() else _active.get()
    return parts.call(module, args, kwargs) if parts else module._call_impl(*args, **kwargs)
