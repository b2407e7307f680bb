"""The symbols of one capture: where each comes from, and what the traced code assumed of them."""

from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from onediff_sd.ir.expressions import Tree, to_tree


class _Float(torch.SymFloat):
    def __bool__(self) -> bool:  # PyTorch's own would guard on the very value
        return bool(self != 0)


class Symbols:
    def __init__(self, ones_are_ordinary: bool) -> None:
        self.shape_env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)
        self.ones_are_ordinary = ones_are_ordinary
        self.sources: dict[str, list[Any]] = {}  # ["size", path, axis], ["argument", path] or ["attribute", path]
        self._examples: dict[sympy.Symbol, float] = {}
        self._guards: list[Tree] = []

    def size(self, path: str, axis: int, example: int, dynamic: bool) -> int | torch.SymInt:
        """PyTorch reasons with sizes from 2 up, so a smaller one stays a number."""
        if example < 2 or not dynamic:
            name = f"n{len(self.sources)}"
            self.sources[name] = ["size", path, axis]
            self._guards.append(["Equality", name, example])
            return example
        source = ConstantSource(f"n{len(self.sources)}")
        symbol = self.shape_env.create_symbol(example, source, DimDynamic.DYNAMIC)
        self.sources[symbol.name] = ["size", path, axis]
        self._examples[symbol] = example
        self._guards.append(["GreaterThan", symbol.name, 1 if self.ones_are_ordinary else 2])
        return self.shape_env.create_symintnode(symbol, hint=example)

    def float(self, kind: str, path: str, example: float) -> torch.SymFloat:
        source = ConstantSource(f"n{len(self.sources)}")
        symbol = self.shape_env.create_unspecified_symbol(example, source, DimDynamic.DYNAMIC)
        self.sources[symbol.name] = [kind, path]
        self._examples[symbol] = example
        return _Float(self.shape_env.create_symfloatnode(symbol, hint=example).node)  # type: ignore[union-attr]

    def varies_at_one_size(self, value: object) -> bool:
        symbols = value.node.expr.free_symbols if isinstance(value, torch.SymFloat) else ()
        return any(self.sources[symbol.name][0] != "size" for symbol in symbols)

    def tree(self, expression: sympy.Expr) -> Tree:
        """Once tracing has ended, `expression` in its simplest known form."""
        return self._tree(self.shape_env.replace(expression))

    def _tree(self, expression: sympy.Expr) -> Tree:
        try:
            return to_tree(expression)
        except KeyError:  # we cannot evaluate it, so the graph holds for these very values
            self._guards += [["Equality", symbol.name, self._examples[symbol]] for symbol in expression.free_symbols]
            return to_tree(expression.xreplace({s: sympy.sympify(value) for s, value in self._examples.items()}))

    def guards(self) -> list[Tree]:
        env = self.shape_env
        assumed = [guard.expr for guard in env.guards]
        assumed += [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
        assumed += [sympy.Eq(symbol, value, evaluate=False) for symbol, value in env.replacements.items()]
        trees = [self._tree(guard) for guard in dict.fromkeys(assumed) if not self._waived(guard)]
        return self._guards + trees

    def _waived(self, guard: sympy.Basic) -> bool:
        """Whether it only says that some size is more than one."""
        if not self.ones_are_ordinary or not all(self.sources[s.name][0] == "size" for s in guard.free_symbols):
            return False
        return isinstance(guard, sympy.Ne) and guard.rhs == 1
