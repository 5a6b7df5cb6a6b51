"""The forward kernel's consumers: two warpgroups that take turns on the tensor cores."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ringflash.kernels.common.score_mod import ScoreMod
from ringflash.kernels.hopper import pipeline
from ringflash.kernels.hopper.forward_softmax import (
    FREEZE_MAX,
    TRACK_MAX,
    LoopArgs,
    Pipelines,
    add_shares,
    key_tile,
    loop_args,
    share_norms,
    softmax,
)
from ringflash.kernels.hopper.forward_state import Outputs, load_output, load_sums, query_tile, store
from ringflash.kernels.hopper.forward_tasks import Attempt, Launch, read_task
from ringflash.kernels.hopper.fragments import (
    by_row,
    by_thread,
    left_operand,
    packed,
    row_sums,
    start_matmul,
    thread_sums,
    unpacked,
    zeros,
)

PINGPONG = gl.constexpr(8)  # named barriers 8 and 9: whose turn it is to issue matmuls
LARGEST_SUM = gl.constexpr(2.0**64)


class Accumulators(NamedTuple):
    m: gl.tensor
    l: gl.tensor  # (64, 4): the share of each of a row's threads
    added: gl.tensor  # (64, 4): what the last tile added to `l`
    top: gl.tensor  # (64, 4): the bits of each thread's largest weight under a frozen maximum
    o: gl.tensor
    p: gl.tensor  # the weights that are not yet in `o`; see `_carried`


@gluon.jit
def consume(
    shared: gl.tuple, MAY_FREEZE: gl.constexpr, VALUE_DIM: gl.constexpr, WG: gl.constexpr
) -> gl.tuple:
    """A task's first Q @ K.T and softmax overlap the last P @ V of the task before, which is then stored.

    Before the first task and after the last, the other matmul runs on stale tiles, and is not used.
    Returns how many tasks and tiles have passed through the pipelines.
    """
    call, pipes, outputs, mod, scales, overflowed, attempt = shared
    BLOCK_N: gl.constexpr = pipes.k.slots.shape[3]
    WIDTH: gl.constexpr = pipes.v.slots.shape[4]
    none, no_weights = thread_sums(zeros(BLOCK_N)), _carried(zeros(BLOCK_N), pipes, mod)
    acc = Accumulators(row_sums(none, BLOCK_N), none, none, none.to(gl.int32), zeros(WIDTH), no_weights)
    nth, n, more = 0, attempt.first_tile, True
    if WG == 1:
        _pass_turn(pipes, WG)
    while more:
        q_item = 2 * (attempt.first_task + nth) + WG
        pipeline.wait_full(pipes.q, q_item)
        task = read_task(pipes.tasks, nth)
        more = task.kv_range.count > 0
        pipeline.wait_full(pipes.k, n, more)
        s, pv = _start_matmuls(pipeline.tile(pipes.q, q_item), acc.p, acc.o, pipes, n, nth > 0, WG)

        q_tile = query_tile(call, task, WG)  # The matmuls hide these loads.
        loop = loop_args(call, pipes, mod, scales, q_tile, task, q_item, n)
        m, l = load_sums(outputs, q_tile, more & (call.has_state > 0), BLOCK_N)
        l = none + by_row(l / 4, none)
        keys = key_tile(loop, pipes, mod, gl.minimum(n, loop.end - 1))
        s = warpgroup_mma_wait(1, deps=[s])
        pipeline.release(pipes.k, n, more)
        p, m, l, added, decay = softmax(s, m, l, loop, keys, pipes, mod, n, TRACK_MAX)
        pipeline.wait_full(pipes.k, n + 1, n + 1 < loop.end)
        o = warpgroup_mma_wait(0, deps=[pv])
        pipeline.release(pipes.v, n - 1, nth > 0)
        p = _carried(p, pipes, mod)
        if nth > 0:
            flags = overflowed.slice(64 * WG, 64)
            _finish(call, pipes, outputs, acc, o, flags, attempt, nth - 1, MAY_FREEZE, VALUE_DIM, WG)

        o = load_output(outputs, q_tile, more & (call.has_state > 0), decay, WIDTH, VALUE_DIM)
        acc, frozen_from = Accumulators(m, l, added, none.to(gl.int32), o, p), loop.end
        if MAY_FREEZE:
            frozen_from -= gl.where(attempt.number == 0, task.freezable, 0)
        acc = _mainloop(acc, loop, shared, n + 1, frozen_from, TRACK_MAX, WG)
        if MAY_FREEZE:
            acc = _mainloop(acc, loop, shared, frozen_from, loop.end, FREEZE_MAX, WG)
        shares = share_norms(call, pipes, acc.added, acc.l)
        add_shares(call, loop, pipes, loop.end - 1, shares, more & (attempt.number == 0))
        pipeline.release(pipes.q, q_item)
        nth, n = nth + 1, loop.end
    if WG == 0:
        _wait_turn(pipes, WG)
    return attempt.first_task + nth, n


@gluon.jit
def _mainloop(
    acc: Accumulators,
    loop: LoopArgs,
    shared: gl.tuple,
    begin: gl.tensor,
    end: gl.tensor,
    MODE: gl.constexpr,
    WG: gl.constexpr,
) -> Accumulators:
    """Tile n's Q @ K.T and softmax overlap tile n - 1's P @ V.

    A tile's shares are computed one tile late, so that their chain of shuffles hides among the exponentials.
    They are added another tile later, while the warps would only wait for Q @ K.T.
    """
    call, pipes, _, mod, _, _, attempt = shared
    m, l, added, top, o, p = acc
    shares = share_norms(call, pipes, added, l)
    for n in range(begin, end):
        q = pipeline.tile(
            pipes.q, loop.q_item + (pipeline.unhoistable_zero(n) if pipes.k.slots.shape[0] == 1 else 0)
        )
        s, pv = _start_matmuls(q, p, o, pipes, n, True, WG)
        add_shares(call, loop, pipes, n - 2, shares, (attempt.number == 0) & (n > begin))
        keys = key_tile(loop, pipes, mod, n)
        s = warpgroup_mma_wait(1, deps=[s])
        pipeline.release(pipes.k, n)
        last_added, last_l = added, l
        w, m, l, added, decay = softmax(s, m, l, loop, keys, pipes, mod, n, MODE)
        if MODE == FREEZE_MAX and not pipes.k.slots.dtype.is_fp8():  # FP8's own error hides this one.
            # As integers, one instruction takes the largest of three.
            top = gl.maximum(top, gl.max(by_thread(w.to(gl.int32, bitcast=True)), 2))
        shares = share_norms(call, pipes, last_added, last_l)
        # This wait is a branch, which stops the compiler from moving the next one above the softmax.
        pipeline.wait_full(pipes.k, n + 1, n + 1 < loop.end)
        o = warpgroup_mma_wait(0, deps=[pv])
        pipeline.release(pipes.v, n - 1)
        p = _carried(w, pipes, mod)
        if MODE == TRACK_MAX:
            o *= by_row(decay, o)
    add_shares(call, loop, pipes, end - 2, shares, (attempt.number == 0) & (end > begin))
    return Accumulators(m, l, added, top, o, p)


@gluon.jit
def _carried(p: gl.tensor, pipes: Pipelines, mod: ScoreMod) -> gl.tensor:
    """Weights for the next iteration. Packed, they leave enough registers that nothing spills between tasks.

    Where the softmax takes longer than the matmuls, it is faster to round them later, while Q @ K.T runs.
    """
    if pipes.v.slots.shape[4] > 64 and mod.threshold is None:
        p = packed(p, pipes.v.slots.dtype)
    return p


@gluon.jit
def _start_matmuls(
    q: gl.shared_memory_descriptor,
    p: gl.tensor,
    o: gl.tensor,
    pipes: Pipelines,
    n: gl.tensor,
    has_v: gl.tensor,
    WG: gl.constexpr,
) -> Any:
    v = pipeline.tile(pipes.v, n - 1)
    last_p = left_operand(p if p.dtype.is_fp32() else unpacked(p, v), v)
    _wait_turn(pipes, WG)
    s = start_matmul(q, pipeline.tile(pipes.k, n).permute((1, 0)))
    pipeline.wait_full(pipes.v, n - 1, has_v)
    pv = warpgroup_mma(last_p, v, o, is_async=True)
    _pass_turn(pipes, WG)
    return s, pv


@gluon.jit
def _wait_turn(pipes: Pipelines, WG: gl.constexpr) -> None:
    """With one stage the warpgroups take no turns, since the next keys load only after both have read."""
    if pipes.k.slots.shape[0] > 1:
        pipeline.barrier_sync(PINGPONG + WG)


@gluon.jit
def _pass_turn(pipes: Pipelines, WG: gl.constexpr) -> None:
    if pipes.k.slots.shape[0] > 1:
        pipeline.barrier_arrive(PINGPONG + 1 - WG)


@gluon.jit
def _finish(
    call: Launch,
    pipes: Pipelines,
    outputs: Outputs,
    acc: Accumulators,
    o: gl.tensor,
    flags: gl.shared_memory_descriptor,
    attempt: Attempt,
    nth: gl.tensor,
    MAY_FREEZE: gl.constexpr,
    VALUE_DIM: gl.constexpr,
    WG: gl.constexpr,
) -> None:
    """Store a task. Rows whose sums overflowed are flagged, and left to the second attempt.

    Under a tracked maximum the largest weight is 1, which rounds exactly. Under a frozen one it does not, so
    `o` is corrected as if `l` had summed each thread's largest weight after rounding.
    """
    task, l = read_task(pipes.tasks, nth), row_sums(acc.l, pipes.k.slots.shape[3])
    wanted, gain = gl.full([64], True, gl.int1, l.type.layout), gl.full_like(l, 1.0)
    if MAY_FREEZE:
        top = acc.top.to(gl.float32, bitcast=True)
        excess = row_sums(top.to(gl.bfloat16).to(gl.float32) - top, pipes.k.slots.shape[3])
        gain = gl.where(excess == 0, 1.0, l / (l + excess))
        bits = flags.load(l.type.layout) | gl.where((l < LARGEST_SUM) | (attempt.number > 0), 0, 1 << nth)
        flags.store(bits)
        wanted = (bits >> nth & 1) == attempt.number
    store(outputs, query_tile(call, task, WG), task.is_last, acc.m, l, o, gain, wanted, VALUE_DIM)
