"""Sizes, floats and guards as JSON trees: a number, a symbol's name, or `[operation, *operands]`."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import sympy

Tree: TypeAlias = "float | str | list[Tree]"
Values = Mapping[str, float]  # of the symbols, by name; a size's is an integer

# By the name of the SymPy class that PyTorch uses.
OPERATIONS: dict[Tree, Callable[..., object]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "And": lambda *conditions: all(conditions),
    "Or": lambda *conditions: any(conditions),
    "Not": operator.not_,
    "Max": max,
    "Min": min,
    "Abs": abs,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "ToFloat": float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "RoundToInt": round,
    "BitwiseFn_bitwise_and": operator.and_,
    "OpaqueUnaryFn_sqrt": math.sqrt,
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], operator.pow),
}


def to_tree(expression: "sympy.Basic") -> Tree:
    """Raises `KeyError` for an operation that is not in the table."""
    if expression.is_Symbol:
        return expression.name
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    if not expression.args:
        return bool(expression)
    name = type(expression).__name__
    if name not in OPERATIONS:
        raise KeyError(name)
    return [name, *map(to_tree, expression.args)]


def function_of(trees: list[Tree]) -> Callable[[Values], tuple[Any, ...]]:
    """The trees' values for the symbols' values. It remembers the last ones, as an image's steps repeat them."""

    @functools.lru_cache(16)
    def values(*symbols: tuple[str, float]) -> tuple[object, ...]:
        return tuple(evaluate(tree, dict(symbols)) for tree in trees)

    return lambda symbols: values(*symbols.items())


def evaluate(tree: Tree, symbols: Mapping[str, object]) -> Any:
    if isinstance(tree, list):
        return OPERATIONS[tree[0]](*[evaluate(operand, symbols) for operand in tree[1:]])
    return symbols[tree] if isinstance(tree, str) else tree
