"""Hopper's FlashAttention for bfloat16: persistent and warp-specialized, in Gluon.

Softmax only subtracts a row's highest score to stay in range, and bfloat16 has float32's range. So the first block
of keys fixes what is subtracted, and the main loop finds no maximum and rescales nothing. If a sum overflows all
the same, its unit is done again at the end, in the usual way.

A unit of work is 64 queries of one head. Each program has an equal run of units, and takes them in rounds: one for
each consumer warpgroup, all of one head, so that they share the keys and values that the producer warp loads.

Asked to, a consumer first scales its queries. Scores that start near zero then need nothing subtracted either, and go
straight from the tensor cores into the exponential.

Given int8 keys, a consumer first quantizes its queries. A step's scale is then theirs times its block of keys'.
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

from onediff_sd.kernels.int8 import rounded_rows
from onediff_sd.kernels.jit.gpu import gpu_of
from onediff_sd.kernels.jit.hopper import (
    Ring,
    acquire,
    as_operand,
    buffers,
    claim,
    descriptor,
    keep_to_the_end,
    matrix,
    new_ring,
    release,
    stage_of,
    sums_layout,
    sync_threads,
    tma_load,
    tma_store,
)
from onediff_sd.kernels.jit.language import Value, cdiv, next_power_of_2
from onediff_sd.kernels.jit.launch import launch
from onediff_sd.kernels.jit.padded_heads import MARK
from onediff_sd.kernels.quantize_keys import BLOCK_KEYS, Int8Keys

BLOCK = gl.constexpr(BLOCK_KEYS)  # queries in a unit, and keys in a step
NARROWEST = gl.constexpr(8)  # the columns that a product has at least
# In powers of two. A sum passes the limit if a score is about 90 over the first block's, in softmax's own units.
# Where nothing is subtracted, it does so at a score of about 60.
HEADROOM = gl.constexpr(40.0)
MAX_SUM = gl.constexpr(2.0**90)
FIRST_TURN = gl.constexpr(10)  # a named barrier that Triton leaves free
ONE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # the layout of one number in a warpgroup
SCORES = gl.constexpr(sums_layout(BLOCK_KEYS, gl.bfloat16))
# As many as fit: consumers, stages of keys and values, and rounds of queries.
FOR_WIDTH = {
    64: {"CONSUMERS": 4, "STAGES": 4, "ROUNDS": 2},
    128: {"CONSUMERS": 3, "STAGES": 4, "ROUNDS": 2},
    256: {"CONSUMERS": 1, "STAGES": 3, "ROUNDS": 1},
}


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
    run: Value  # of units, for each program
    span: Value  # the units that are cut into runs together: a head's, or all


def launch_flash(
    query: Tensor, key: Tensor | Int8Keys, value: Tensor, out: Tensor, scale: float, prescale: bool = False
) -> None:
    """All are [batch, heads, tokens, head size], and aligned for TMA, which pads a head with zeros."""
    batch, heads, queries, head_size = query.shape
    keys, key_scale, query_gain = key if isinstance(key, Int8Keys) else (key, None, None)
    width = max(64, next_power_of_2(head_size))
    programs, run, span = share_out(batch * heads, cdiv(queries, BLOCK.value), gpu_of(query.device).sms)
    launch(
        flash_attention,
        (programs,),
        operands=Operands(*(descriptor(x, [BLOCK.value, width]) for x in (query, keys, value))),
        out=descriptor(out.view(query.dtype), [BLOCK.value, width]),  # it leaves through the queries' buffers
        sizes=Sizes(heads, queries, value.shape[2], run, span),
        scale=scale * math.log2(math.e),
        key_scale=key_scale,
        query_gain=query_gain,
        PRESCALE=prescale and key_scale is None,
        HALF=out.dtype != query.dtype,
        PADDING=f"{MARK} {head_size} of {width} $0",
        SUM_BY_MMA=head_size == 128,  # with narrower heads, threads are quicker
        **FOR_WIDTH[width],
    )


def share_out(heads: int, head_units: int, sms: int) -> tuple[int, int, int]:
    """The programs, and the `run` and `span` of `Sizes`.

    A run that crosses into another head takes a round more, so runs end with their heads if SMs are left for that.
    """
    units = heads * head_units
    run = cdiv(units, sms)
    span = head_units if heads * cdiv(head_units, run) <= sms else units
    return units // span * cdiv(span, run), run, span


class Shared(NamedTuple):
    """Inside the kernel: what is in shared memory."""

    query: Value  # for each round, each consumer's
    query_ring: Ring
    key: Value
    value: Value
    ring: Ring
    factors: Value  # what the keys are multiplied by: the queries' buffers, or one in int8 for each consumer
    ones: Value  # a tuple, which is empty if the threads add up the weights
    overflows: Value  # for each consumer, a mask of the units' `_bit`


class Scales(NamedTuple):
    """Inside the kernel: those of the scores."""

    rows: Value  # for powers of two; a scalar, or a column
    blocks: Value  # points to those of a head's blocks of int8 keys
    gain: Value  # and to what those keys' queries are multiplied by


class Round(NamedTuple):
    sample: Value
    head: Value
    top: Value  # the first query
    units: Value


@gluon.jit
def _own_units(sizes: Sizes) -> Value:
    runs = gl.cdiv(sizes.span, sizes.run)
    start = gl.program_id(0) // runs * sizes.span
    first = start + gl.program_id(0) % runs * sizes.run
    return first, gl.minimum(first + sizes.run, start + sizes.span)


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
            stage, full = claim(shared.ring, rounds * blocks + block, key.block_type.nbytes + value.block_type.nbytes)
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
def _queries(shared: Shared, own: Value, scales: Scales, now: Round, sizes: Sizes, PRESCALE: gl.constexpr) -> Value:
    """Those in a buffer as the tensor cores take them, and the scales for them and their head."""
    q = matrix(shared.query, own)
    LAYOUT: gl.constexpr = sums_layout(q.shape[1], gl.bfloat16)
    if shared.key.dtype == gl.int8:
        head = now.sample * sizes.heads + now.head
        gain = gl.load(scales.gain + head * q.shape[1] + gl.arange(0, q.shape[1], gl.SliceLayout(0, LAYOUT)))
        rounded, step = rounded_rows(q.load(LAYOUT) * gain[None, :])
        factor = matrix(shared.factors, own % shared.factors.shape[0])
        factor.store(rounded)
        fence_async_shared()
        blocks = scales.blocks + head * gl.cdiv(sizes.keys, BLOCK)
        result = factor, Scales(scales.rows * gl.convert_layout(step, SCORES), blocks, scales.gain)
    elif PRESCALE:
        q.store((q.load(LAYOUT).to(gl.float32) * scales.rows).to(q.dtype))
        fence_async_shared()
        result = q, Scales(gl.to_tensor(1.0), scales.blocks, scales.gain)
    else:
        result = q, scales
    return result


@gluon.jit
def _scale_of(block: Value, scales: Scales, shared: Shared) -> Value:
    return scales.rows * gl.load(scales.blocks + block) if shared.key.dtype == gl.int8 else scales.rows


@gluon.jit
def _floats(sums: Value) -> Value:
    return gl.convert_layout(sums.to(gl.float32), SCORES, assert_trivial=True)


@gluon.jit
def _start_scores(q: Value, keys: Value) -> Value:
    zeros = gl.zeros([BLOCK, BLOCK], gl.int32 if q.dtype == gl.int8 else gl.float32, sums_layout(BLOCK, q.dtype))
    return warpgroup_mma(q, keys.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def _masked_scores(q: Value, keys: Value, count: Value, scale: Value) -> Value:
    exists = gl.arange(0, BLOCK, gl.SliceLayout(0, SCORES)) < count
    sums = warpgroup_mma_wait(0, deps=[_start_scores(q, keys)])
    return gl.where(exists[None, :], _floats(sums) * scale, float("-inf"))


@gluon.jit
def _ones() -> Value:
    """The weights times these are their rows' sums, which the tensor cores add up with less power than threads do."""
    room = gl.allocate_shared_memory(gl.bfloat16, [NARROWEST, BLOCK], gl.NVMMASharedLayout(128, 16, rank=2))
    room.store(gl.full([NARROWEST, BLOCK], 1.0, gl.bfloat16, gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])))
    fence_async_shared()
    return room


@gluon.jit
def _start_weighing(p: Value, values: Value, acc: Value, sums: Value, shared: Shared) -> Value:
    """The products for `_weighed`."""
    products: Value = (warpgroup_mma(p, values, acc, is_async=True),)
    if len(shared.ones):
        products += (warpgroup_mma(as_operand(p, NARROWEST), shared.ones[0].permute((1, 0)), sums, is_async=True),)
    return products


@gluon.jit
def _weighed(products: Value, p: Value, sums: Value) -> Value:
    """Waits for all products. Returns the weighted values and the sums."""
    done = warpgroup_mma_wait(0, deps=products + (p,))  # noqa: RUF005
    return done[0], done[1] if len(products) > 1 else sums


@gluon.jit
def _threads_sums(weights: Value) -> Value:
    """A row lies in four threads. Each sums its own part, which takes no shuffle."""
    return gl.sum(gl.sum(weights.reshape(BLOCK, BLOCK // 8, 4, 2), 1), 2)


@gluon.jit
def _by_row(x: Value, acc: Value) -> Value:
    return gl.convert_layout(x, gl.SliceLayout(1, acc.type.layout))[:, None]


@gluon.jit
def _weights(sums: Value, scale: Value, shift: Value) -> Value:
    return gl.exp2(_floats(sums) if shift is None else _floats(sums) * scale - shift)


@gluon.jit
def _attend(
    q: Value,
    shared: Shared,
    first: Value,
    consumers: Value,
    sizes: Sizes,
    scales: Scales,
    PRESCALE: gl.constexpr,
    WHO: gl.constexpr,
) -> Value:
    """One unit, from the ring's step `first` on. Returns the result, and its rows' sums."""
    blocks = gl.cdiv(sizes.keys, BLOCK)
    scale = _scale_of(blocks - 1, scales, shared)
    ragged = matrix(shared.key, acquire(shared.ring, first))
    scores = _masked_scores(q, ragged, sizes.keys - (blocks - 1) * BLOCK, scale)
    peak = gl.max(scores, 1)
    # Each case has a loop of its own: a branch inside one would cost what it saves.
    if PRESCALE and gl.max(gl.abs(peak), 0) < HEADROOM:
        acc, sums = _other_blocks(q, gl.exp2(scores), None, shared, first, blocks, consumers, scales, WHO)
    else:
        shift = (peak + HEADROOM)[:, None]
        acc, sums = _other_blocks(q, gl.exp2(scores - shift), shift, shared, first, blocks, consumers, scales, WHO)
    total = gl.max(sums, 1) if len(shared.ones) else gl.sum(sums, 1)  # the former has equal columns
    return acc * _by_row(1 / total, acc), total


@gluon.jit
def _other_blocks(
    q: Value,
    weights: Value,
    shift: Value,
    shared: Shared,
    first: Value,
    blocks: Value,
    consumers: Value,
    scales: Scales,
    WHO: gl.constexpr,
) -> Value:
    """The main loop, from the first block's `weights` on. Returns the weighted values, and the weights' sums."""
    WIDTH: gl.constexpr = q.shape[1]
    BY_MMA: gl.constexpr = len(shared.ones) > 0
    SUMS: gl.constexpr = sums_layout(NARROWEST, gl.bfloat16)
    sums = gl.zeros([BLOCK, NARROWEST], gl.float32, SUMS) if BY_MMA else _threads_sums(weights)
    acc = gl.zeros([BLOCK, WIDTH], gl.float32, sums_layout(WIDTH, gl.bfloat16))
    following = gl.where(consumers > WHO + 1, WHO + 1, 0)
    for step in range(first + 1, first + blocks):
        scale = _scale_of(first + blocks - 1 - step, scales, shared)
        p = as_operand(weights.to(gl.bfloat16), WIDTH)
        keys = matrix(shared.key, acquire(shared.ring, step))
        values = matrix(shared.value, stage_of(shared.ring, step - 1))
        _turn("sync", WHO, consumers)
        if WIDTH > 64:  # the second product is long enough to be worth running beside the exponentials
            next_scores = _start_scores(q, keys)
            products = _start_weighing(p, values, acc, sums, shared)
            _turn("arrive", following, consumers)
            weights = _weights(warpgroup_mma_wait(len(products), deps=[next_scores]), scale, shift)
            acc, sums = _weighed(products, p, sums)
            release(shared.ring, step - 1)
        else:
            products = _start_weighing(p, values, acc, sums, shared)
            next_scores = _start_scores(q, keys)
            _turn("arrive", following, consumers)
            unscaled = warpgroup_mma_wait(0, deps=[next_scores])
            acc, sums = _weighed(products, p, sums)
            release(shared.ring, step - 1)
            weights = _weights(unscaled, scale, shift)
        if not BY_MMA:
            sums += _threads_sums(weights)
    p = as_operand(weights.to(gl.bfloat16), WIDTH)
    last_values = matrix(shared.value, stage_of(shared.ring, first + blocks - 1))
    acc, sums = _weighed(_start_weighing(p, last_values, acc, sums, shared), p, sums)
    release(shared.ring, first + blocks - 1)
    return acc, sums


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
def _consume(
    out: Value,
    shared: Shared,
    sizes: Sizes,
    scales: Scales,
    PRESCALE: gl.constexpr,
    HALF: gl.constexpr,
    WHO: gl.constexpr,
) -> None:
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
            q, own_scales = _queries(shared, own, scales, now, sizes, PRESCALE)
            y, sums = _attend(q, shared, rounds * blocks, now.units, sizes, own_scales, PRESCALE, WHO)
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
    operands: Operands, shared: Shared, ring: Ring, first: Value, now: Round, sizes: Sizes, scales: Scales
) -> Value:
    """One unit with a running maximum, from step `first` of a ring of one stage. It does its own loading."""
    WIDTH: gl.constexpr = operands.value.block_shape[3]
    BYTES: gl.constexpr = 2 * operands.query.block_type.nbytes + operands.key.block_type.nbytes
    peak = gl.full([BLOCK], -1e38, gl.float32, gl.SliceLayout(1, SCORES))
    total = gl.zeros_like(peak)
    acc = gl.zeros([BLOCK, WIDTH], gl.float32, sums_layout(WIDTH, gl.bfloat16))
    for block in range(gl.cdiv(sizes.keys, BLOCK)):
        _, full = claim(ring, first + block, BYTES)
        tma_load(operands.query, [now.sample, now.head, now.top, 0], full, shared.query.index(0))
        tma_load(operands.key, [now.sample, now.head, block * BLOCK, 0], full, shared.key.index(0))
        tma_load(operands.value, [now.sample, now.head, block * BLOCK, 0], full, shared.value.index(0))
        acquire(ring, first + block)
        q, own_scales = _queries(shared, 0, scales, now, sizes, False)
        scale = _scale_of(block, own_scales, shared)
        scores = _masked_scores(q, matrix(shared.key, 0), sizes.keys - block * BLOCK, scale)
        higher = gl.maximum(peak, gl.max(scores, 1))
        fade = gl.exp2(peak - higher)
        peak = higher
        weights = gl.exp2(scores - peak[:, None])
        total = total * fade + gl.sum(weights, 1)
        p = as_operand(weights.to(gl.bfloat16), WIDTH)
        acc = warpgroup_mma(p, matrix(shared.value, 0), acc * _by_row(fade, acc))
        sync_threads()
        release(ring, first + block)
    return acc * _by_row(1 / total, acc)


@gluon.jit
def _redo_overflows(
    operands: Operands, out: Value, shared: Shared, sizes: Sizes, scales: Scales, HALF: gl.constexpr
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
                y = _attend_rescaling(operands, shared, ring, step, now, sizes, scales)
                _write(y, out, [now.sample, now.head, now.top, 0], shared, 0, HALF)
                sync_threads()
                step += gl.cdiv(sizes.keys, BLOCK)


@gluon.jit(do_not_specialize=[f"sizes.{size}" for size in Sizes._fields])
def flash_attention(
    operands: Operands,
    out: Value,
    sizes: Sizes,
    scale: Value,
    key_scale: Value,
    query_gain: Value,
    PRESCALE: gl.constexpr,
    HALF: gl.constexpr,
    PADDING: gl.constexpr,
    SUM_BY_MMA: gl.constexpr,
    CONSUMERS: gl.constexpr,
    STAGES: gl.constexpr,
    ROUNDS: gl.constexpr,
) -> None:
    """`scale` is for powers of two. With HALF, what is written to `out` is float16."""
    gl.inline_asm_elementwise(PADDING, "=r,r", [gl.to_tensor(0)], gl.int32, is_pure=False, pack=1)
    queries = buffers(operands.query, ROUNDS * CONSUMERS)
    scales = Scales(scale, 0, 0) if key_scale is None else Scales(scale, key_scale, query_gain)
    shared = Shared(
        queries,
        new_ring(ROUNDS, CONSUMERS),
        buffers(operands.key, STAGES),
        buffers(operands.value, STAGES),
        new_ring(STAGES, CONSUMERS),
        queries if key_scale is None else buffers(operands.key, CONSUMERS),
        (_ones(),) if SUM_BY_MMA else (),
        gl.allocate_shared_memory(gl.int32, [CONSUMERS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    REGISTERS: gl.constexpr = 112 if CONSUMERS == 4 else 160
    gl.warp_specialize(
        [
            (_consume, (out, shared, sizes, scales, PRESCALE, HALF, gl.constexpr(0))),
            (_produce, (operands, shared, sizes)),
            (_consume, (out, shared, sizes, scales, PRESCALE, HALF, gl.constexpr(1))),
            (_consume, (out, shared, sizes, scales, PRESCALE, HALF, gl.constexpr(2))),
            (_consume, (out, shared, sizes, scales, PRESCALE, HALF, gl.constexpr(3))),
        ][: CONSUMERS + 1],
        [1, 4, 4, 4][:CONSUMERS],  # the warps of each partition after the first
        [32, REGISTERS, REGISTERS, REGISTERS][:CONSUMERS],  # and their registers
    )
    _redo_overflows(operands, out, shared, sizes, scales, HALF)
    keep_to_the_end((shared.query_ring.full, shared.query_ring.empty, shared.ring.full, shared.ring.empty))
