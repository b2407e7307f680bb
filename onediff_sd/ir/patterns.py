"""Matches a formula against the nodes that lead to a result.

In a pattern, a tuple is an op and its arguments, a list is a list, and a string is a name that stands for one value
throughout. `...` stands for anything, and all else for itself. Sums and products match in either order.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from onediff_sd.ir.rewrite import aten, source

CASTS = (aten.to.dtype, aten.type_as.default)
SAME_VALUES = (aten.contiguous.default, aten.detach.default)
COMMUTATIVE = (aten.add.Tensor, aten.mul.Tensor)
Names = dict[str, Any]


def matches(pattern: object, node: fx.Node) -> Iterator[Names]:
    """Our ops compute in float32, so the formula may do so too: it may widen its operands, and round its result."""
    return _bind(pattern, unrounded(node), {})


def unrounded(node: fx.Node) -> fx.Node:
    """The float32 tensor that `node` rounds to 16 bits, or else `node`."""
    return source(node) if node.target in CASTS and _is_wider(source(node), node) else node


def unwidened(value: Any) -> Any:
    """What `value` is a copy of, be that in float32."""
    target = getattr(value, "target", None)
    copies = target in SAME_VALUES or (target in CASTS and _is_wider(value, source(value)))
    return unwidened(source(value)) if copies else value


def _is_wider(wide: fx.Node, narrow: fx.Node) -> bool:
    types = wide.meta.get("dtype") == torch.float32 and narrow.meta.get("dtype") in (torch.float16, torch.bfloat16)
    return types and wide.meta["device"] == narrow.meta["device"]


def _bind(pattern: object, value: Any, names: Names) -> Iterator[Names]:
    value = unwidened(value)
    if isinstance(pattern, str):
        if names.get(pattern, value) == value:
            yield names | {pattern: value}
    elif isinstance(pattern, tuple):
        if isinstance(value, fx.Node) and value.target is pattern[0] and not value.kwargs:
            for args in (value.args, value.args[::-1]) if value.target in COMMUTATIVE else (value.args,):
                yield from _bind([*pattern[1:]], args, names)
    elif isinstance(pattern, list) and pattern:
        if isinstance(value, list | tuple) and len(value) == len(pattern):
            for first in _bind(pattern[0], value[0], names):
                yield from _bind(pattern[1:], [*value[1:]], first)
    elif pattern is ... or pattern == value:
        yield names
