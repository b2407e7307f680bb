"""What the Gluon kernels share: TMA descriptors, and the barriers of a ring of shared-memory stages."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from onediff_sd.kernels.jit.language import Value
from onediff_sd.kernels.jit.launch import tma_strides
from onediff_sd.kernels.jit.wide_products import MARK

SHARED_BYTES = 224 << 10
SIDE_BY_SIDE = gl.constexpr(f"{MARK} $0")

# Triton renamed these between the releases that we support.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
sync_threads = getattr(gl, "barrier", None) or gl.thread_barrier


def descriptor(x: Tensor, block: Sequence[int]) -> TensorDescriptor:
    """`block` is of its last axes."""
    layout = _swizzled(block[-1], x.element_size(), x.ndim)
    return TensorDescriptor(x, list(x.shape), tma_strides(x), [*[1] * (x.ndim - len(block)), *block], layout)


@functools.cache
def _swizzled(columns: int, size: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=min(128, columns * size), element_bitwidth=8 * size, rank=rank)


@gluon.jit
def buffers(source: Value, COUNT: gl.constexpr) -> Value:
    """Room in shared memory for so many of a descriptor's blocks."""
    return gl.allocate_shared_memory(source.dtype, [COUNT] + source.block_shape, source.layout)  # noqa: RUF005


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Value:
    room = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(room.index(index), count=ARRIVALS)
    return room


@gluon.jit
def keep_to_the_end(rooms: Value) -> None:
    """A kernel's last line, for all its `barriers`, or Triton gives the memory of an unused one to other data.

    When another process takes a turn on the GPU, a barrier's state is written back there.
    """
    for index in gl.static_range(len(rooms)):
        rooms[index]._keep_alive()


class Ring(NamedTuple):
    """Two barriers for each stage. Steps take the stages in turn, and a barrier's phase flips each time round."""

    full: Value  # which TMA completes
    empty: Value  # and which the stage's readers do


@gluon.jit
def new_ring(STAGES: gl.constexpr, READERS: gl.constexpr) -> Value:
    return Ring(barriers(STAGES, 1), barriers(STAGES, READERS))


@gluon.jit
def stage_of(ring: Ring, step: Value) -> Value:
    return (gl.cast(step, gl.uint32) % ring.full.shape[0]).to(gl.int32)  # unsigned, it takes fewer instructions


@gluon.jit
def _phase(ring: Ring, step: Value) -> Value:
    return (gl.cast(step, gl.uint32) // ring.full.shape[0] % 2).to(gl.int32)


@gluon.jit
def claim(ring: Ring, step: Value, BYTES: gl.constexpr) -> Value:
    """The producer waits for a step's stage. Returns it, and the barrier for the copies into it."""
    stage = stage_of(ring, step)
    mbarrier.wait(ring.empty.index(stage), _phase(ring, step) ^ 1)
    mbarrier.expect(ring.full.index(stage), BYTES)
    return stage, ring.full.index(stage)


@gluon.jit
def acquire(ring: Ring, step: Value) -> Value:
    """A consumer waits for a step's copies. Returns their stage."""
    stage = stage_of(ring, step)
    mbarrier.wait(ring.full.index(stage), _phase(ring, step))
    return stage


@gluon.jit
def release(ring: Ring, step: Value, pred: Value = True) -> None:
    mbarrier.arrive(ring.empty.index(stage_of(ring, step)), pred=pred)


@gluon.jit
def wait_for_inputs() -> None:
    """For the kernel before this one to end. Where a kernel has no such wait, `build` puts one first."""
    gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r,r", [gl.to_tensor(0)], gl.int32, is_pure=False, pack=1)


@gluon.jit
def matrix(room: Value, index: Value) -> Value:
    """One of the `buffers`, without its block's leading axes of size one."""
    block = room.index(index)
    return block.reshape([block.shape[-2], block.shape[-1]])


@gluon.constexpr_function
def sums_layout(columns: int, dtype: gl.dtype) -> gl.NVMMADistributedLayout:
    """That of a warpgroup's accumulator, for operands of this type."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // dtype.primitive_bitwidth])


@gluon.jit
def zero_sums(ROWS: gl.constexpr, weight: Value, PIECES: gl.constexpr) -> Value:
    """An accumulator for each piece of a tile. `weight` are the pieces' buffers."""
    SUM: gl.constexpr = gl.int32 if weight.dtype == gl.int8 else gl.float32
    WIDTH: gl.constexpr = weight.shape[1]
    sums: Value = ()
    for _ in gl.static_range(PIECES):
        sums += (gl.zeros([ROWS, WIDTH], SUM, sums_layout(WIDTH, weight.dtype)),)
    return sums


@gluon.jit
def add_products(sums: Value, x: Value, weight: Value, stage: Value, ADD: gl.constexpr = True) -> Value:
    """Starts multiplying `x` by a stage's pieces, which follow one another, and waits for the step before.

    Without ADD, the MMAs overwrite the sums.
    """
    gl.inline_asm_elementwise(SIDE_BY_SIDE, "=r,r", [gl.to_tensor(0)], gl.int32, is_pure=False, pack=1)
    products: Value = ()
    for piece in gl.static_range(len(sums)):
        columns = weight.index(stage * len(sums) + piece).permute((1, 0))
        products += (warpgroup_mma(x, columns, sums[piece], use_acc=ADD, is_async=True),)
    return waited(products, len(sums))


@gluon.jit
def waited(products: Value, PENDING: gl.constexpr) -> Value:
    sums = warpgroup_mma_wait(PENDING, deps=products)
    return (sums,) if len(products) == 1 else sums


@gluon.jit
def store_piece(y: Value, corner: Value, room: Value, output: Value) -> None:
    """Starts the copy of a GEMM's piece to its `Output`, through one of the `buffers`, where any addend lies."""
    block = room.reshape(y.shape)
    if output.addend_tma is not None:
        y += block.load(y.type.layout)
    block.store(y.to(block.dtype))
    fence_async_shared()
    tma_store(output.tma, corner, room)


@gluon.jit
def as_operand(x: Value, COLUMNS: gl.constexpr) -> Value:
    """16-bit `x`, which lies as an accumulator does, as the left operand of a product with so many columns."""
    return gl.convert_layout(x, gl.DotOperandLayout(0, sums_layout(COLUMNS, x.dtype), 2))
