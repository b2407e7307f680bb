"""Turns one call of a module into a graph, with the conditions under which that graph stands for the module."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from onediff_sd.compiler.capture.comparing import does_the_same
from onediff_sd.compiler.capture.execution import Execution
from onediff_sd.compiler.capture.sharing import split_by_copying
from onediff_sd.compiler.capture.structure import Structure, flatten
from onediff_sd.compiler.guards.call import Call, Numbers
from onediff_sd.compiler.guards.closures import cell_contents
from onediff_sd.compiler.guards.code import CodeGuards, Ran
from onediff_sd.compiler.guards.state import BOOKKEEPING, MEMBERS, Guards, State
from onediff_sd.compiler.hints import Obstacle, Size
from onediff_sd.compiler.interception import patched_wrappers
from onediff_sd.ir.expressions import Tree, Values, function_of
from onediff_sd.utils.types import JsonObject, Kwargs

ANY_FLOAT = "any float"
NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), contextlib.__file__)
READS_VALUES = ("DataDependentOutputException", "DynamicOutputShapeException")


@dataclass(eq=False)
class Capture:
    """All JSON, and free of weights. It does not depend on which layers are 8-bit, nor on adapters."""

    module: Guards
    call: Guards
    code: dict[str, str]
    ran: Ran
    nodes: list[JsonObject] = field(default_factory=list)
    outputs: Structure = None
    symbols: dict[str, list[Any]] = field(default_factory=dict)
    size_guards: list[Tree] = field(default_factory=list)  # on the sizes and floats that are inputs
    # The outputs that share an argument's memory: an index, and that argument's path or None for a view of it.
    aliases: list[list[Any]] = field(default_factory=list)
    examples: list[Numbers] = field(default_factory=list)  # the shapes and floats of recent calls

    def __post_init__(self) -> None:
        self.classes: dict[str, type] = {}  # of its outputs, if it was traced in this process

    def values_for(self, module: Guards, call: Numbers) -> Values | None:
        """The symbols' values for a call's shapes and floats, if they pass the guards."""
        values: dict[str, Any] = {}
        for name, (kind, path, *axis) in self.symbols.items():
            values[name] = call[path][axis[0]] if kind == "size" else (call if kind == "argument" else module)[path]
        try:
            return values if all(self._size_guards(values)) else None
        except ArithmeticError:  # an earlier guard fails, such as one against zero
            return None

    def to_json(self) -> JsonObject:
        return {entry.name: getattr(self, entry.name) for entry in fields(Capture)} | {"ran": list(self.ran)}

    @classmethod
    def from_json(cls, saved: JsonObject) -> "Capture":
        entries: Kwargs = saved | {"ran": Ran(*saved["ran"])}
        return cls(**entries)

    @functools.cached_property
    def _size_guards(self) -> Callable[[Values], tuple[bool, ...]]:
        return function_of(self.size_guards)


@dataclass(eq=False)
class Refusal(Capture):
    """A trace that failed. While its guards hold, another would fail too."""

    obstacle: Obstacle = field(kw_only=True)


def as_assumed(assumed: Guards, guards: Guards) -> Guards:
    """`guards`, less the values of the floats that a capture takes as inputs."""
    free = [path for path, guard in assumed.items() if guard == ANY_FLOAT and isinstance(guards.get(path), float)]
    return guards | dict.fromkeys(free, ANY_FLOAT)


def capture(state: State, call: Call, varying: Collection[str], dynamic: bool) -> Capture:
    """The most general capture that is right for this call, or a `Refusal`.

    `varying` are the float attributes to take as inputs.
    """

    def holds(general: Capture, like: Capture | None) -> bool:
        """Whether it does for this call what `like` does: code may tell a symbol from a number."""
        values = general.values_for(state.guards, call.numbers)
        if isinstance(general, Refusal) or values is None:
            return False
        if like is None:
            return True
        return does_the_same((general.nodes, values), (like.nodes, like.values_for(state.guards, call.numbers)))

    ones = dynamic and state.hints.ones_are_ordinary(state.root, state.objects + call.state.objects)
    best = _trace(state, call, dynamic=ones, ones=ones, varying=None)
    if ones and not holds(best, None) and not _keeps_state(best):
        ones = False
        best = _trace(state, call, dynamic=False, ones=False, varying=None)
    if isinstance(best, Refusal):
        return best

    any_size = ones
    if dynamic and not ones:
        general = _trace(state, call, dynamic=True, ones=False, varying=None)
        any_size = holds(general, best)
        best = general if any_size else best
    if varying or any(isinstance(guard, float) for guard in call.state.guards.values()):
        general = _trace(state, call, any_size, ones, varying)
        best = general if holds(general, best) else best
    return best


def _keeps_state(traced: Capture) -> bool:
    return isinstance(traced, Refusal) and traced.obstacle.writes


def _trace(
    state: State, call: Call, dynamic: bool, ones: bool, varying: Collection[str] | None, all_guards: bool = False
) -> Capture:
    """`ones` says that a size of one is like any other. With `varying`, float arguments are inputs too.

    `all_guards` keeps even the tests that the hints say choose between equal results.
    """
    # These import much of PyTorch's compiler stack, which a process that only loads graphs is spared.
    from onediff_sd.compiler.capture.symbols import Symbols
    from onediff_sd.compiler.capture.tracer import SizesAsTensors, Tracer

    hints = state.hints
    symbols = Symbols(ones)
    tracer = Tracer(symbols, call.device)
    execution = Execution(hints)
    single = _batch_of_one(call, hints.unbatched_arguments(state.root)) if ones else set()

    def attribute(path: str, value: Tensor | float) -> object:
        if isinstance(value, Tensor):
            return tracer.source("weight", path, value.shape, value)
        return symbols.float("attribute", path, float(value)) if path in (varying or ()) else value

    def argument(path: str, value: Tensor | float) -> object:
        if isinstance(value, Tensor):
            sizes = [2, *value.shape[1:]] if path in single else value.shape
            shape = [symbols.size(path, axis, size, dynamic) for axis, size in enumerate(sizes)]
            return tracer.source("input", path, shape, value)
        if isinstance(value, Size):
            return symbols.size(path, 0, int(value), dynamic)
        return symbols.float("argument", path, float(value)) if varying is not None and value == value else value

    obstacle = None
    classes: dict[str, type] = {}
    with torch.inference_mode():
        twin = State(state.root, hints, attribute)
        arguments = State(call.arguments, hints, argument)
        for part in twin.copies.values():
            if isinstance(part, nn.Module) and hints.generalize(part) and not all_guards:
                part.forward = execution.trusting()(symbols.shape_env.suppress_guards()(part.forward))
        for name in hints.uses_up(state.root):
            arguments.copies.pop(name, None)
        before = _contents(twin) | _contents(arguments, "(argument) ")
        # That mode makes tracing half as slow again, and the models known to serve any size do not need it.
        uses_mode = dynamic and not ones and not patched_wrappers()
        sizes_as_tensors = SizesAsTensors() if uses_mode else contextlib.nullcontext()
        try:
            with tracer, sizes_as_tensors, execution.watching():
                result = call.apply(type(twin.copy).forward, twin.copy, arguments.copy)
            leaves: list[object] = []
            outputs = flatten(result, leaves, classes)
            aliases = tracer.aliases(leaves)
            nodes = tracer.finish(leaves)
        except Exception as error:  # the module's own code may raise anything
            if hints.is_cancellation(error):
                raise
            obstacle = _explain(error, twin, tracer.last_op)

    ran = execution.ran()
    code = CodeGuards([*state.code, *call.state.code], ran, hints)
    after = _contents(twin) | _contents(arguments, "(argument) ")
    changed = next((path for path in after | before if before.get(path, after) is not after.get(path, before)), None)
    if written := execution.undo(code):
        code = CodeGuards([*state.code, *call.state.code], ran, hints)
    if changed or written:
        obstacle = obstacle or Obstacle(f"changes {changed or written} in a call", _owner(changed or "", twin))
        obstacle.writes = True
    users_code = list(execution.users_code.values())
    if not obstacle and (split := split_by_copying(twin, arguments, call, code, users_code)) is not None:
        obstacle = Obstacle(f"also reaches {split or 'the module'} by another name", _owner(split, twin))
    if not obstacle and ones and execution.patch_calls:
        obstacle = Obstacle("runs patched code, which may treat a size of one apart")
    if obstacle:
        return Refusal(state.guards, call.state.guards, code.guards, ran, obstacle=obstacle)
    if execution.trust_is_broken and (dynamic or varying is not None):
        return _trace(state, call, dynamic, ones, varying, all_guards=True)

    def assumed(of: State, kind: str) -> Guards:
        return of.guards | {source[1]: ANY_FLOAT for source in symbols.sources.values() if source[0] == kind}

    size_guards = symbols.guards()
    module_guards = assumed(state, "attribute")
    call_guards = assumed(call.state, "argument")
    traced = Capture(
        module_guards, call_guards, code.guards, ran, nodes, outputs, symbols.sources, size_guards, aliases
    )
    traced.classes = classes
    return traced


def _batch_of_one(call: Call, unbatched: Collection[str]) -> set[str]:
    """The paths of the batch's tensors, if it has one sample. Traced with two, they serve any batch."""
    batches = {
        path: tensor.shape[0]
        for path, tensor in call.state.tensors.items()
        if tensor.ndim and path.partition(".")[0] not in unbatched
    }
    return set(batches) if set(batches.values()) == {1} else set()


def _contents(twin: State, prefix: str = "") -> dict[str, object]:
    """What each of the twin's objects and containers holds, by path."""
    contents: dict[str, object] = {}
    for path, part in twin.copies.items():
        if isinstance(part, Tensor):
            continue
        members: dict[Any, Any]
        if isinstance(part, list | set):
            members = dict(enumerate(part))
        elif isinstance(part, FunctionType):
            members = dict(zip(part.__code__.co_freevars, map(cell_contents, part.__closure__ or ())), **vars(part))
        else:
            members = part if isinstance(part, dict) else vars(part)
        if isinstance(part, nn.Module):
            members = members | {key: value for name in MEMBERS for key, value in members[name].items()}
        ignored = twin.hints.ignored(part)
        for key, value in members.items():
            if key not in BOOKKEEPING and key not in ignored:
                contents[prefix + f"{path}.{key}".lstrip(".")] = value
    return contents


def _owner(path: str, twin: State) -> str:
    """The path of the submodule whose attribute leads to `path`."""
    words = path.split(".")
    count = 0
    while count < len(words) - 1 and isinstance(twin.copies.get(".".join(words[: count + 1])), nn.Module):
        count += 1
    return ".".join(words[:count])


def _explain(error: Exception, twin: State, op: object) -> Obstacle:
    paths = {id(part): path for path, part in twin.copies.items() if isinstance(part, nn.Module)}
    selves = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    place = next((paths[owner] for owner in reversed(selves) if owner in paths), "")
    frames = traceback.extract_tb(error.__traceback__)
    last = next((frame for frame in reversed(frames) if not frame.filename.startswith(NOT_THE_USERS)), None)
    where = f" ({Path(last.filename).name}, line {last.lineno}: {last.line})" if last else ""
    cause = "what follows depends on a tensor's values" if type(error).__name__ in READS_VALUES else str(error)
    return Obstacle(f"cannot be captured{f' at {op}' if op else ''}: {cause}{where}", place)
