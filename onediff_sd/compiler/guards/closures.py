"""What a function holds in its closure and defaults, and what its code assigns to."""

import dis
import functools
from operator import is_
from types import CellType, CodeType, FunctionType

ABSENT = object()


def needs_its_copy(function: FunctionType, copy: FunctionType) -> bool:
    """Whether the copy holds anything else than the function does, or would take a write in its place."""

    def held(by: FunctionType) -> list[object]:
        return [*map(cell_contents, by.__closure__ or ()), by.__defaults__, *(by.__kwdefaults__ or {}).values()]

    has_attributes = vars(function).keys() != marks_of(function)
    return has_attributes or not all(map(is_, held(function), held(copy))) or assigns_nonlocals(function.__code__)


def marks_of(function: object) -> frozenset[str]:
    """The attributes that decorators leave on it. Some hold addresses, so no guard reads them."""
    return frozenset(name for name in vars(function) if name.startswith("_"))


def assigned(code: CodeType, opname: str) -> set[str]:
    return {instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == opname}


@functools.lru_cache(1024)
def assigns_nonlocals(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return not assigned(code, "STORE_DEREF").isdisjoint(code.co_freevars) or any(map(assigns_nonlocals, inner))


def cell_contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT
