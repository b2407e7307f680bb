"""Finds what a trace had twice, such as an attribute that is a global too, where the code could tell.

The trace runs on copies of the module's and the arguments' objects. A copy is not its original, and a write to
either does not reach the other.
"""

import dis
from collections.abc import Collection, Iterator
from itertools import chain, pairwise
from types import CellType, CodeType

from torch import Tensor

from onediff_sd.compiler.capture.execution import MUTATORS
from onediff_sd.compiler.guards.call import Call
from onediff_sd.compiler.guards.closures import assigned, assigns_nonlocals
from onediff_sd.compiler.guards.code import CodeGuards
from onediff_sd.compiler.guards.state import State

CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


def split_by_copying(twin: State, arguments: State, call: Call, code: CodeGuards, ran: list[CodeType]) -> str | None:
    """The path of the first such thing. `ran` is the user's code."""
    if not ran:
        return None
    guards = chain(code.guards.values(), twin.guards.values(), arguments.guards.values())
    numbers = {int(guard) for guard in guards if isinstance(guard, str) and guard.isdecimal()}  # any may be an id
    keys = code.keys | twin.keys | arguments.keys | numbers
    uncopied = code.outside | keys | twin.uncopied_cells | arguments.uncopied_cells
    for path, original in _doubled(twin, arguments, call, uncopied):
        if id(original) in keys or any(_may_compare(each, original) or _may_write(each, original) for each in ran):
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
    """By identity, and with something other than a constant. Without an equality of its own, `==` and `in` do too."""
    if isinstance(value, CellType):
        return False
    has_equality = type(value).__eq__ is not object.__eq__
    for before, step in pairwise(dis.get_instructions(code)):
        equates = step.opname == "CONTAINS_OP" or (step.opname == "COMPARE_OP" and step.argval in ("==", "!="))
        if before.opname not in CONSTANTS and (step.opname == "IS_OP" or (equates and not has_equality)):
            return True
    return False


def _may_write(code: CodeType, value: object) -> bool:
    if isinstance(value, Tensor):  # a graph that reads or writes the original is refused
        return False
    if isinstance(value, CellType):
        return assigns_nonlocals(code)
    mutators = MUTATORS.intersection(code.co_names, dir(type(value)))
    if isinstance(value, dict | list | set) and (mutators or assigned(code, "STORE_SUBSCR")):
        return True
    return hasattr(value, "__dict__") and bool(assigned(code, "STORE_ATTR") or "setattr" in code.co_names)
