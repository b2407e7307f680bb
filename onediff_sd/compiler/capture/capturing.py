"""Turns one call of a module into a graph, with the conditions under which that graph stands for the module."""

import contextlib
import functools
import traceback
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from onediff_sd.compiler.capture.comparing import does_the_same
from onediff_sd.compiler.capture.structure import flatten
from onediff_sd.compiler.guards.call import Call
from onediff_sd.compiler.guards.state import BOOKKEEPING, MEMBERS, Facts, Survey
from onediff_sd.compiler.hints import Size
from onediff_sd.errors import CaptureError
from onediff_sd.ir.expressions import Tree, function_of

ANY_FLOAT = "any float"
NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


@dataclass(eq=False)
class Capture:
    """All JSON, and free of weights. It does not depend on which layers are 8-bit, nor on adapters."""

    nodes: list[dict[str, Any]]
    outputs: Any  # their structure
    module: Facts
    call: Facts
    symbols: dict[str, list[Any]]
    guards: list[Tree]
    examples: list[dict[str, Any]] = field(default_factory=list)  # the shapes and floats of recent calls

    def values_for(self, module: Facts, call: dict[str, Any]) -> dict[str, Any] | None:
        """The symbols' values for a call's shapes and floats, if they pass the guards."""
        values = {}
        for name, (kind, path, *axis) in self.symbols.items():
            values[name] = call[path][axis[0]] if kind == "size" else (call if kind == "argument" else module)[path]
        try:
            return values if all(self._guards(values)) else None
        except ArithmeticError:  # an earlier guard fails, such as one against zero
            return None

    def to_json(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    @functools.cached_property
    def _guards(self) -> Any:
        return function_of(self.guards)


def as_assumed(assumed: Facts, facts: Facts) -> Facts:
    """`facts`, less the values of the floats that a capture takes as inputs."""
    free = [path for path, fact in assumed.items() if fact == ANY_FLOAT and isinstance(facts.get(path), float)]
    return facts | dict.fromkeys(free, ANY_FLOAT)


def capture(survey: Survey, call: Call, varying: Collection[str], dynamic: bool) -> Capture:
    """The most general capture that is right for this call. `varying` are the float attributes to take as inputs."""

    def attempt(sizes: bool, ones: bool, floats: Collection[str] | None, like: Capture | None) -> Capture | None:
        """A more general capture, if it does for this call what `like` does: code may tell a symbol from a number."""
        with contextlib.suppress(CaptureError):
            general = _trace(survey, call, sizes, ones, floats)
            graphs = [(c.nodes, c.values_for(survey.facts, call.numbers)) for c in (general, like) if c]
            if graphs[0][1] is not None and (like is None or does_the_same(*graphs)):
                return general
        return None

    known = dynamic and survey.hints.ones_are_ordinary(survey.root, survey.objects + call.survey.objects)
    best = attempt(True, True, None, None) if known else None
    sizes = ones = best is not None
    if best is None:
        literal = _trace(survey, call, False, False, None)
        best = (attempt(True, False, None, literal) if dynamic else None) or literal
        sizes = best is not literal
    if varying or any(isinstance(fact, float) for fact in call.survey.facts.values()):
        return attempt(sizes, ones, varying, best) or best
    return best


def _trace(survey: Survey, call: Call, dynamic: bool, ones: bool, varying: Collection[str] | None) -> Capture:
    # These import much of PyTorch's compiler stack, which a process that only loads graphs is spared.
    from onediff_sd.compiler.capture.symbols import Symbols
    from onediff_sd.compiler.capture.tracer import SizesAsTensors, Tracer

    symbols = Symbols(ones)
    tracer = Tracer(symbols, call.device)
    single = ones and all(tensor.shape[0] == 1 for tensor in call.survey.tensors.values() if tensor.ndim)

    def attribute(path: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return tracer.source("weight", path, value.shape, value)
        return symbols.float("attribute", path, float(value)) if path in (varying or ()) else value

    def argument(path: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            sizes = [2, *value.shape[1:]] if single and value.ndim else value.shape
            return tracer.source("input", path, [symbols.size(path, *s, dynamic) for s in enumerate(sizes)], value)
        if isinstance(value, Size):
            return symbols.size(path, 0, int(value), dynamic)
        return symbols.float("argument", path, float(value)) if varying is not None and value == value else value

    with torch.inference_mode():
        twin, arguments = Survey(survey.root, survey.hints, attribute), Survey(call.arguments, survey.hints, argument)
        for part in twin.copies.values():
            if isinstance(part, nn.Module) and survey.hints.generalize(part):
                part.forward = symbols.shape_env.suppress_guards()(part.forward)
        for name in survey.hints.uses_up(survey.root):
            arguments.copies.pop(name, None)
        before = [_state(twin), _state(arguments)]
        try:
            # That mode makes tracing half as slow again, and the models known to serve any size do not need it.
            with tracer, SizesAsTensors() if dynamic and not ones else contextlib.nullcontext():
                result = call.apply(type(twin.copy).forward, twin.copy, arguments.copy)
            outputs = flatten(result, leaves := list[Any]())
            nodes = tracer.finish(leaves)
        except Exception as error:
            raise CaptureError(_explain(error, survey.root, tracer.last_op)) from error
    for was, now in zip(before, [_state(twin), _state(arguments)]):
        if changed := next((path for path in now | was if was.get(path, was) is not now.get(path, now)), None):
            raise CaptureError(
                f"Cannot compile {type(survey.root).__name__}: a call changes {changed.lstrip('.')}, and a graph "
                "has no side effects. Leave this module uncompiled."
            )

    def facts(of: Survey, kind: str) -> Facts:
        return of.facts | {source[1]: ANY_FLOAT for source in symbols.sources.values() if source[0] == kind}

    guards = symbols.guards()
    return Capture(nodes, outputs, facts(survey, "attribute"), facts(call.survey, "argument"), symbols.sources, guards)


def _state(twin: Survey) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for path, part in twin.copies.items():
        if isinstance(part, Tensor):
            continue
        members = (
            dict(enumerate(part)) if isinstance(part, list | set) else part if isinstance(part, dict) else vars(part)
        )
        if isinstance(part, nn.Module):
            members = members | {key: value for name in MEMBERS for key, value in members[name].items()}
        ignored = twin.hints.ignored(part)
        state |= {f"{path}.{k}": v for k, v in members.items() if k not in BOOKKEEPING and k not in ignored}
    return state


def _explain(error: Exception, module: nn.Module, op: Any) -> str:
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(NOT_THE_USERS)
    ]
    where = f"\n  {frames[-1].filename}, line {frames[-1].lineno}: {frames[-1].line}" if frames else ""
    reads_values = type(error).__name__ in ("DataDependentOutputException", "DynamicOutputShapeException")
    reason = "the code that follows depends on a tensor's values" if reads_values else str(error)
    return f"Cannot compile {type(module).__name__}{f' at {op}' if op else ''}: {reason}{where}"
