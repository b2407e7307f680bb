"""Triton's language, for the files that hold kernels.

Triton does not exist for every platform. Without it those files still import, and ops run their
references: kernels are then plain functions that nothing calls.
"""

import importlib.util
from typing import TYPE_CHECKING

__all__ = ["HAS_TRITON", "INTERPRETED", "TensorDescriptor", "Value", "constexpr", "jit", "tl"]

HAS_TRITON = importlib.util.find_spec("triton") is not None

if HAS_TRITON or TYPE_CHECKING:
    import triton.language as tl
    from triton import jit, knobs
    from triton.language import constexpr
    from triton.language import tensor as Value  # in a kernel: a pointer, a descriptor, a scalar or a block
    from triton.tools.tensor_descriptor import TensorDescriptor

    INTERPRETED = knobs.runtime.interpret
else:
    INTERPRETED = False
    tl = TensorDescriptor = None
    Value = object

    def jit(function: object = None, **options: object) -> object:
        return function or jit

    def constexpr(value: object) -> object:
        return value


def cdiv(size: int, block: int) -> int:
    """The blocks that cover a size. On the host, Triton's own takes twenty times as long."""
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()
