"""Hopper's FlashAttention for bfloat16: persistent and warp-specialized, in Gluon.

Softmax only subtracts a row's highest score to stay in range, and bfloat16 has float32's range. So the first block
of keys fixes what is subtracted, and the main loop finds no maximum and rescales nothing. If a sum overflows all
the same, its unit is done again at the end, in the usual way.

A unit of work is 64 queries of one head. Each program has an equal run of units, and takes them in rounds: one for
each consumer warpgroup, all of one head, so that they share the keys and values that the producer warp loads.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from onediff_sd.kernels.jit.gpu import gpu_of
from onediff_sd.kernels.jit.hopper import (
    Ring,
    acquire,
    as_operand,
    buffers,
    claim,
    descriptor,
    matrix,
    new_ring,
    release,
    stage_of,
    sums_layout,
    sync_threads,
    tma_load,
    tma_store,
)
from onediff_sd.kernels.jit.language import Value, cdiv
from onediff_sd.kernels.jit.launch import launch

BLOCK = gl.constexpr(64)  # queries in a unit, and keys in a step
STAGES = gl.constexpr(4)
# In powers of two. A sum passes the limit if a score is about 90 over the first block's, in softmax's own units.
HEADROOM = gl.constexpr(40.0)
MAX_SUM = gl.constexpr(2.0**90)
FIRST_TURN = gl.constexpr(10)  # a named barrier that Triton leaves free
ONE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # the layout of one number in a warpgroup


class Operands(NamedTuple):
    """A kernel's argument: descriptors."""

    query: Value
    key: Value
    value: Value


class Sizes(NamedTuple):
    """A kernel's argument."""

    heads: Value
    queries: Value
    keys: Value
    units: Value
    run: Value  # of units, for each program


def launch_flash(query: Tensor, key: Tensor, value: Tensor, out: Tensor, scale: float) -> None:
    """All are [batch, heads, tokens, head size], and aligned for TMA, which pads a head to 64 or 128 with zeros."""
    batch, heads, queries, head_size = query.shape
    width = 64 if head_size <= 64 else 128
    units = batch * heads * cdiv(queries, BLOCK.value)
    run = cdiv(units, gpu_of(query.device).sms)
    launch(
        flash_attention,
        (cdiv(units, run),),
        operands=Operands(*(descriptor(x, [BLOCK.value, width]) for x in (query, key, value))),
        out=descriptor(out.view(query.dtype), [BLOCK.value, width]),  # it leaves through the queries' buffers
        sizes=Sizes(heads, queries, key.shape[2], units, run),
        scale=scale * math.log2(math.e),
        HALF=out.dtype != query.dtype,
        CONSUMERS=4 if width == 64 else 3,
    )


class Shared(NamedTuple):
    """Inside the kernel: what is in shared memory."""

    query: Value  # for two rounds, each consumer's
    query_ring: Ring
    key: Value
    value: Value
    ring: Ring
    overflows: Value  # for each consumer, a mask of the units' `_bit`


class Round(NamedTuple):
    sample: Value
    head: Value
    top: Value  # the first query
    units: Value


@gluon.jit
def _own_units(sizes: Sizes) -> Value:
    first = gl.program_id(0) * sizes.run
    return first, gl.minimum(first + sizes.run, sizes.units)


@gluon.jit
def _round(unit: Value, end: Value, sizes: Sizes, CONSUMERS: gl.constexpr) -> Round:
    """A head's units are spread evenly over its rounds, since a consumer that is alone leaves the SM half idle."""
    per_head = gl.cdiv(sizes.queries, BLOCK)
    left = gl.minimum(end - unit, per_head - unit % per_head)
    head = unit // per_head
    return Round(
        head // sizes.heads, head % sizes.heads, unit % per_head * BLOCK, gl.cdiv(left, gl.cdiv(left, CONSUMERS))
    )


@gluon.jit
def _produce(operands: Operands, shared: Shared, sizes: Sizes) -> None:
    query, key, value = operands
    CONSUMERS: gl.constexpr = shared.overflows.shape[0]
    blocks = gl.cdiv(sizes.keys, BLOCK)
    unit, end = _own_units(sizes)
    rounds = 0
    while unit < end:
        now = _round(unit, end, sizes, CONSUMERS)
        stage, full = claim(shared.query_ring, rounds, CONSUMERS * query.block_type.nbytes)
        for who in gl.static_range(CONSUMERS):
            room = shared.query.index(stage * CONSUMERS + who)
            tma_load(query, [now.sample, now.head, now.top + who * BLOCK, 0], full, room)
        for block in range(blocks):
            stage, full = claim(shared.ring, rounds * blocks + block, 2 * key.block_type.nbytes)
            corner = [now.sample, now.head, (blocks - 1 - block) * BLOCK, 0]  # the ragged block comes first
            tma_load(key, corner, full, shared.key.index(stage))
            tma_load(value, corner, full, shared.value.index(stage))
        unit += now.units
        rounds += 1


@gluon.jit
def _turn(INSTRUCTION: gl.constexpr, who: Value, consumers: Value) -> None:
    """Consumers start their products in turn ("ping-pong"): "sync" waits for one's turn, and "arrive" gives it."""
    CODE: gl.constexpr = "{ .reg .pred p; setp.gt.s32 p, $2, 1; @p bar." + INSTRUCTION + " $1, 256; } // $0"
    operands = [gl.to_tensor(FIRST_TURN + who), gl.to_tensor(consumers)]
    gl.inline_asm_elementwise(CODE, "=r,r,r", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def _start_scores(q: Value, keys: Value) -> Value:
    zeros = gl.zeros([BLOCK, BLOCK], gl.float32, sums_layout(BLOCK, keys.dtype))
    return warpgroup_mma(q, keys.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def _masked_scores(q: Value, keys: Value, count: Value, scale: Value) -> Value:
    exists = gl.arange(0, BLOCK, gl.SliceLayout(0, sums_layout(BLOCK, keys.dtype))) < count
    return gl.where(exists[None, :], warpgroup_mma_wait(0, deps=[_start_scores(q, keys)]) * scale, float("-inf"))


@gluon.jit
def _threads_sums(weights: Value) -> Value:
    """A row lies in four threads. Each sums its own part, which takes no shuffle."""
    return gl.sum(gl.sum(weights.reshape(BLOCK, BLOCK // 8, 4, 2), 1), 2)


@gluon.jit
def _by_row(x: Value, acc: Value) -> Value:
    return gl.convert_layout(x, gl.SliceLayout(1, acc.type.layout))[:, None]


@gluon.jit
def _attend(
    q: Value, shared: Shared, first: Value, consumers: Value, sizes: Sizes, scale: Value, WHO: gl.constexpr
) -> Value:
    """One unit, from the ring's step `first` on. Returns the result, and its rows' sums."""
    WIDTH: gl.constexpr = q.shape[1]
    blocks = gl.cdiv(sizes.keys, BLOCK)
    ragged = matrix(shared.key, acquire(shared.ring, first))
    scores = _masked_scores(q, ragged, sizes.keys - (blocks - 1) * BLOCK, scale)
    shift = (gl.max(scores, 1) + HEADROOM)[:, None]
    weights = gl.exp2(scores - shift)
    sums = _threads_sums(weights)
    acc = gl.zeros([BLOCK, WIDTH], gl.float32, sums_layout(WIDTH, q.dtype))
    following = gl.where(consumers > WHO + 1, WHO + 1, 0)
    for step in range(first + 1, first + blocks):
        p = as_operand(weights.to(q.dtype), WIDTH)
        keys = matrix(shared.key, acquire(shared.ring, step))
        values = matrix(shared.value, stage_of(shared.ring, step - 1))
        _turn("sync", WHO, consumers)
        if WIDTH > 64:  # the second product is long enough to be worth running beside the exponentials
            next_scores = _start_scores(q, keys)
            next_acc = warpgroup_mma(p, values, acc, is_async=True)
            _turn("arrive", following, consumers)
            weights = gl.exp2(warpgroup_mma_wait(1, deps=[next_scores]) * scale - shift)
            acc, p = warpgroup_mma_wait(0, deps=[next_acc, p])
            release(shared.ring, step - 1)
        else:
            next_acc = warpgroup_mma(p, values, acc, is_async=True)
            next_scores = _start_scores(q, keys)
            _turn("arrive", following, consumers)
            unscaled, acc, p = warpgroup_mma_wait(0, deps=[next_scores, next_acc, p])
            release(shared.ring, step - 1)
            weights = gl.exp2(unscaled * scale - shift)
        sums += _threads_sums(weights)
    p = as_operand(weights.to(q.dtype), WIDTH)
    acc = warpgroup_mma(p, matrix(shared.value, stage_of(shared.ring, first + blocks - 1)), acc)
    release(shared.ring, first + blocks - 1)
    total = gl.sum(sums, 1)
    return acc * _by_row(1 / total, acc), total


@gluon.jit
def _bit(unit: Value) -> Value:
    """Units that share one are all done again."""
    return 1 << (unit % 31)


@gluon.jit
def _note_overflow(mask: Value, unit: Value) -> None:
    mask.store(mask.load(ONE) | _bit(unit))
    # What is to be written over must have arrived, and not only have left its buffer.
    gl.inline_asm_elementwise("cp.async.bulk.wait_group 0; // $0", "=r,r", [unit], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _write(y: Value, out: Value, corner: Value, shared: Shared, own: Value, HALF: gl.constexpr) -> None:
    """Through the buffer that held the queries."""
    matrix(shared.query, own).store(y.to(gl.float16 if HALF else out.dtype).to(out.dtype, bitcast=True))
    fence_async_shared()
    tma_store(out, corner, shared.query.index(own))
    tma.store_wait(0)


@gluon.jit
def _consume(out: Value, shared: Shared, sizes: Sizes, scale: Value, HALF: gl.constexpr, WHO: gl.constexpr) -> None:
    CONSUMERS: gl.constexpr = shared.overflows.shape[0]
    blocks = gl.cdiv(sizes.keys, BLOCK)
    unit, end = _own_units(sizes)
    rounds = 0
    shared.overflows.index(WHO).store(gl.zeros([1], gl.int32, ONE))
    if WHO == 1:
        _turn("arrive", 0, CONSUMERS)
    while unit < end:
        now = _round(unit, end, sizes, CONSUMERS)
        own = acquire(shared.query_ring, rounds) * CONSUMERS + WHO
        if now.units > WHO:
            y, sums = _attend(matrix(shared.query, own), shared, rounds * blocks, now.units, sizes, scale, WHO)
            _write(y, out, [now.sample, now.head, now.top + WHO * BLOCK, 0], shared, own, HALF)
            if gl.max(sums, 0) > MAX_SUM:
                _note_overflow(shared.overflows.index(WHO), unit + WHO)
        else:
            for step in range(rounds * blocks, (rounds + 1) * blocks):
                acquire(shared.ring, step)
                release(shared.ring, step)
        release(shared.query_ring, rounds)
        unit += now.units
        rounds += 1


@gluon.jit
def _attend_rescaling(
    operands: Operands, shared: Shared, ring: Ring, first: Value, now: Round, sizes: Sizes, scale: Value
) -> Value:
    """One unit with a running maximum, from step `first` of a ring of one stage. It does its own loading."""
    q = matrix(shared.query, 0)
    WIDTH: gl.constexpr = q.shape[1]
    peak = gl.full([BLOCK], -1e38, gl.float32, gl.SliceLayout(1, sums_layout(BLOCK, q.dtype)))
    total = gl.zeros_like(peak)
    acc = gl.zeros([BLOCK, WIDTH], gl.float32, sums_layout(WIDTH, q.dtype))
    for block in range(gl.cdiv(sizes.keys, BLOCK)):
        _, full = claim(ring, first + block, 3 * operands.key.block_type.nbytes)
        tma_load(operands.query, [now.sample, now.head, now.top, 0], full, shared.query.index(0))
        tma_load(operands.key, [now.sample, now.head, block * BLOCK, 0], full, shared.key.index(0))
        tma_load(operands.value, [now.sample, now.head, block * BLOCK, 0], full, shared.value.index(0))
        acquire(ring, first + block)
        scores = _masked_scores(q, matrix(shared.key, 0), sizes.keys - block * BLOCK, scale)
        higher = gl.maximum(peak, gl.max(scores, 1))
        fade = gl.exp2(peak - higher)
        peak = higher
        weights = gl.exp2(scores - peak[:, None])
        total = total * fade + gl.sum(weights, 1)
        acc = warpgroup_mma(as_operand(weights.to(q.dtype), WIDTH), matrix(shared.value, 0), acc * _by_row(fade, acc))
        sync_threads()
        release(ring, first + block)
    return acc * _by_row(1 / total, acc)


@gluon.jit
def _redo_overflows(
    operands: Operands, out: Value, shared: Shared, sizes: Sizes, scale: Value, HALF: gl.constexpr
) -> None:
    """After the consumers, by one warpgroup. Inside each of them, this code made every call 2 microseconds slower."""
    CONSUMERS: gl.constexpr = shared.overflows.shape[0]
    masks = gl.zeros([1], gl.int32, ONE)
    for who in gl.static_range(CONSUMERS):
        masks |= shared.overflows.index(who).load(ONE)
    mask = gl.max(masks, 0)
    if mask != 0:
        ring = new_ring(1, 1)
        fence_async_shared()
        step = 0
        first, end = _own_units(sizes)
        for unit in range(first, end):
            if mask & _bit(unit) != 0:
                now = _round(unit, end, sizes, 1)
                y = _attend_rescaling(operands, shared, ring, step, now, sizes, scale)
                _write(y, out, [now.sample, now.head, now.top, 0], shared, 0, HALF)
                sync_threads()
                step += gl.cdiv(sizes.keys, BLOCK)


@gluon.jit(do_not_specialize=[f"sizes.{size}" for size in Sizes._fields])
def flash_attention(
    operands: Operands,
    out: Value,
    sizes: Sizes,
    scale: Value,
    HALF: gl.constexpr,
    CONSUMERS: gl.constexpr,
) -> None:
    """`scale` is for powers of two. With HALF, what is written to `out` is float16."""
    shared = Shared(
        buffers(operands.query, 2 * CONSUMERS),
        new_ring(2, CONSUMERS),
        buffers(operands.key, STAGES),
        buffers(operands.value, STAGES),
        new_ring(STAGES, CONSUMERS),
        gl.allocate_shared_memory(gl.int32, [CONSUMERS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    REGISTERS: gl.constexpr = 112 if CONSUMERS == 4 else 160
    gl.warp_specialize(
        [
            (_consume, (out, shared, sizes, scale, HALF, gl.constexpr(0))),
            (_produce, (operands, shared, sizes)),
            (_consume, (out, shared, sizes, scale, HALF, gl.constexpr(1))),
            (_consume, (out, shared, sizes, scale, HALF, gl.constexpr(2))),
            (_consume, (out, shared, sizes, scale, HALF, gl.constexpr(3))),
        ][: CONSUMERS + 1],
        [1, 4, 4, 4][:CONSUMERS],  # the warps of each partition after the first
        [32, REGISTERS, REGISTERS, REGISTERS][:CONSUMERS],  # and their registers
    )
    _redo_overflows(operands, out, shared, sizes, scale, HALF)
