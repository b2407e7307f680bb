"""Finds what a trace had twice, such as an attribute that is a global too, where the code could tell.

The trace runs on copies of the module's and the arguments' objects. A copy is not its original, and a write to
either does not reach the other.
"""

import dis
from collections.abc import Collection, Iterator
from itertools import pairwise
from types import CellType, CodeType

from torch import Tensor

from onediff_sd.compiler.capture.execution import MUTATORS
from onediff_sd.compiler.guards.call import Call
from onediff_sd.compiler.guards.closures import assigned, assigns_nonlocals
from onediff_sd.compiler.guards.code import CodeGuards
from onediff_sd.compiler.guards.state import State


def split_by_copying(twin: State, arguments: State, call: Call, code: CodeGuards, ran: list[CodeType]) -> str | None:
    """The path of the first such thing. `ran` is the user's code."""
    for path, original in _doubled(twin, arguments, call, code.outside | twin.uncopied | arguments.uncopied):
        if any(_may_compare(each, original) or _may_write(each, original) for each in ran):
            return path
    return None


def _doubled(twin: State, arguments: State, call: Call, reached: Collection[int]) -> Iterator[tuple[str, object]]:
    for key, (path, original) in twin.originals.items():
        if key in reached:
            yield path, original
    for key, (path, original) in arguments.originals.items():
        if call.is_given(path.partition(".")[0]) and (key in reached or key in twin.originals):
            yield f"(argument) {path}", original


def _may_compare(code: CodeType, value: object) -> bool:
    """By identity. Without an equality of its own, `==`, `in` and every lookup do."""
    if isinstance(value, CellType):
        return False
    if type(value).__eq__ is object.__eq__:
        return True
    steps = pairwise(dis.get_instructions(code))
    return any(step.opname == "IS_OP" and before.opname != "LOAD_CONST" for before, step in steps)


def _may_write(code: CodeType, value: object) -> bool:
    if isinstance(value, Tensor):  # a graph that reads or writes the original is refused
        return False
    if isinstance(value, CellType):
        return assigns_nonlocals(code)
    if isinstance(value, dict | list | set) and (assigned(code, "STORE_SUBSCR") or MUTATORS & {*code.co_names}):
        return True
    return hasattr(value, "__dict__") and bool(assigned(code, "STORE_ATTR") or "setattr" in code.co_names)
