"""Triton's language, for the files that hold kernels.

Triton does not exist for every platform. Without it those files still import, and ops run their
references: kernels are then plain functions that nothing calls.
"""

from __future__ import annotations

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


ON_GPU = constexpr(not INTERPRETED)


@jit
def fast_tanh(x: Value) -> Value:
    """One instruction, with a relative error of 2**-11."""
    if ON_GPU:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        y = 1 - 2 / (1 + tl.exp(2 * x))
    return y


@jit
def loads_started() -> None:
    """Goes before the load that is needed first, so that the others wait for memory along with it.

    To save registers, the assembler would start each only when it is needed. It moves none past a barrier.
    """
    tl.debug_barrier()


@jit
def from_here(x: Value) -> Value:
    """`x`, whose load is not waited for until here.

    Triton moves a block between threads as soon as it is loaded, so loads would run one after another.
    """
    if ON_GPU and x.numel >= 128:  # a smaller one is loaded by the threads that need it
        PACK: tl.constexpr = 32 // x.dtype.primitive_bitwidth
        x = tl.inline_asm_elementwise("", "=r,0", [x], x.dtype, is_pure=False, pack=PACK)
    return x


def cdiv(size: int, block: int) -> int:
    """The blocks that cover a size. On the host, Triton's own takes twenty times as long."""
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()
