"""The graphs that were captured of a module and its parts, and the choice of one for a call."""

import logging
import time

from onediff_sd.compiler.capture.capturing import Capture, Refusal, as_assumed, capture
from onediff_sd.compiler.guards.call import Call
from onediff_sd.compiler.guards.code import CodeGuards
from onediff_sd.compiler.guards.state import State, difference, forward_digest
from onediff_sd.compiler.options import OneflowCompileOptions
from onediff_sd.errors import log
from onediff_sd.utils.gc import collector_paused

MANY_CAPTURES = 10  # of one class; from here on, each is a warning
MAX_REFUSALS = 64


class Captures:
    """A module's parts share one, so that equal blocks are traced once."""

    def __init__(self) -> None:
        self.graphs: list[Capture] = []
        self.refusals: list[Refusal] = []
        self.reasons: list[str] = []  # for each graph captured in this process
        self.traces = 0  # the failed ones too
        self.stateful: set[str] = set()  # see `State`
        self.unproven: set[Capture] = set()  # from a file, and not yet run

    def load(self, graphs: list[Capture]) -> None:
        known = [graph.to_json() | {"examples": None} for graph in self.graphs]
        new = [graph for graph in graphs if graph.to_json() | {"examples": None} not in known]
        self.graphs += new
        self.unproven |= set(new)

    def drop_unproven(self) -> None:
        self.graphs = [graph for graph in self.graphs if graph not in self.unproven]
        self.unproven = set()

    def of_class(self, state: State) -> list[Capture]:
        return [graph for graph in self.graphs if graph.module.get("") == state.guards[""]]

    @collector_paused()  # a graph is many small objects that all stay
    def trace(self, state: State, call: Call, reason: str, options: OneflowCompileOptions) -> Capture:
        """It may be a `Refusal`."""
        earlier = self.of_class(state)
        floats = {path: guard for path, guard in state.guards.items() if isinstance(guard, float)}
        varying = {
            path for graph in earlier for path in floats if graph.module.get(path) not in (None, "None", floats[path])
        }
        start = time.perf_counter()
        traced = capture(state, call, varying, options.dynamic)
        self.traces += 1
        if isinstance(traced, Refusal):
            self._remember(traced, state)
            return traced
        self.graphs.append(traced)
        self.reasons.append(reason)
        loud = options.debug_level >= 0 or len(earlier) + 1 >= MANY_CAPTURES
        seconds = time.perf_counter() - start
        level = logging.WARNING if loud else logging.INFO
        log.log(level, "Captured %s in %.1f s: %s", type(state.root).__name__, seconds, reason)
        return traced

    def _remember(self, refusal: Refusal, state: State) -> None:
        self.refusals = [*self.refusals[1 - MAX_REFUSALS :], refusal]
        place = refusal.obstacle.place
        if refusal.obstacle.writes and f"{place}.forward." in refusal.obstacle.reason:
            self.stateful.add(forward_digest(state.root.get_submodule(place)) or "")


class Candidates:
    """The captures that fit one state of a module."""

    def __init__(self, captures: Captures, state: State) -> None:
        self._captures = captures
        self._state = state
        self._fits: dict[Capture, bool] = {}
        self._code: dict[Capture, tuple[list[object], CodeGuards, str | None]] = {}  # for the code in the last call

    def fitting(self) -> list[Capture]:
        for graph in (*self._captures.graphs, *self._captures.refusals):
            if graph not in self._fits:
                guards = self._state.guards
                alike = len(graph.module) == len(guards)
                self._fits[graph] = alike and as_assumed(graph.module, guards) == graph.module
        return [graph for graph in (*self._captures.graphs, *self._captures.refusals) if self._fits[graph]]

    def find(self, call: Call, trust_code: bool = False) -> Capture | None:
        """With `trust_code`, the caller asks `code_change` later."""
        for graph in self.fitting():
            if as_assumed(graph.call, call.state.guards) != graph.call:
                continue
            fits = graph.values_for(self._state.guards, call.numbers) is not None
            if fits and not self.code_change(graph, call, trust_code):
                return graph
        return None

    def code_change(self, graph: Capture, call: Call | None = None, trust: bool = False) -> str | None:
        """What has changed in the code that a graph traced, in words."""
        roots = list(call.state.code) if call else []
        if graph in self._code:
            earlier_roots, guards, change = self._code[graph]
            if earlier_roots == roots and (trust or guards.are_current()):
                return change
        guards = CodeGuards([*self._state.code, *roots], graph.ran, self._state.hints)
        change = guards.difference(graph.code)
        self._code[graph] = (roots, guards, change)
        return change

    def code_has_changed(self) -> bool:
        """Whether any code that was looked at is not as it was then."""
        return not all(guards.are_current() for _, guards, _ in self._code.values())

    def reason_to_capture(self, call: Call) -> str:
        graphs = self._captures.of_class(self._state)
        if not graphs:
            return "first call"
        last = ([graph for graph in graphs if graph in self.fitting()] or graphs)[-1]
        for assumed, guards in ((last.module, self._state.guards), (last.call, call.state.guards)):
            now = as_assumed(assumed, guards)
            if now != assumed:
                return difference(assumed, now)
        return self.code_change(last, call) or f"the code takes another path for {call.numbers}"
