"""Backward for head sizes up to 128. Each warpgroup takes 64 of the program's 128 keys, and half of dQ.

An item of `queries` takes two slots: q, then dout. A warp of its own adds dQ to global memory, by TMA.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ringflash.kernels.common.score_mod import ScoreMod, dropped
from ringflash.kernels.hopper.backward_scores import (
    Operands,
    Program,
    ds_of,
    half_of,
    head_and_row,
    iterations_of,
    resident,
    turn_of,
    wait_turn,
    weights_of,
)
from ringflash.kernels.hopper.dialect import add_to_global
from ringflash.kernels.hopper.pipeline import (
    Pipeline,
    barrier_arrive,
    barrier_sync,
    left_operand,
    mark_full,
    matrix,
    release,
    settled,
    stage_of,
    start_matmul,
    tile,
    wait_empty,
    wait_for_writes,
    wait_full,
    zeros,
)

PINGPONG = gl.constexpr(10)  # named barriers 10 and 11: whose turn it is to compute P and dS


class Handover(NamedTuple):
    ds: Pipeline  # from each warpgroup to the other
    dq: Pipeline  # from each warpgroup to `reduce_dq`


@gluon.jit
def narrow_mainloop(prog: Program, ops: Operands, out: Handover, mod: ScoreMod, WG: gl.constexpr) -> Any:
    """dQ needs both warpgroups' dS, so it is computed one iteration late.

    Then neither waits for the other, and one's matmuls overlap the other's softmax. dQ is stored another
    iteration later, while K @ Q.T runs.
    """
    DIM: gl.constexpr = ops.k.shape[4]
    TAKE_TURNS: gl.constexpr = ops.queries.slots.shape[4] == 64  # 10% faster at 64, and slower at 128
    dk, dv, dq = zeros(DIM), zeros(ops.v.shape[4]), zeros(DIM // 2)
    if TAKE_TURNS and WG == 1:
        barrier_arrive(PINGPONG)
    for n in range(iterations_of(prog)):
        slot = 2 * stage_of(ops.queries, n)
        q = matrix(ops.queries.slots.index(slot)).slice(0, DIM, dim=1)
        dout = matrix(ops.queries.slots.index(slot + 1)).slice(0, dv.shape[1], dim=1)
        wait_full(ops.queries, n)
        s = start_matmul(resident(ops.k, n).slice(64 * WG, 64), q.permute((1, 0)))
        _store_dq(out, dq, n - 2, WG)
        if TAKE_TURNS:
            barrier_sync(PINGPONG + WG)
        dp = start_matmul(resident(ops.v, n).slice(64 * WG, 64), dout.permute((1, 0)))
        w = weights_of(prog, mod, n, s, ops.stats.index(slot), 64 * WG, 0, 64, 1)
        ds = ds_of(mod, w, dp, ops.stats.index(slot + 1), 0).to(q.dtype)
        p, ds_operand = left_operand(dropped(w.p, mod, w.query, w.key), dout), left_operand(ds, q)
        if TAKE_TURNS:
            barrier_arrive(PINGPONG + 1 - WG)
        dv_sum = warpgroup_mma(p, dout, dv, is_async=True)
        wait_full(out.ds, n - 1, n > 0)  # Both are then also done reading dS of n - 2.
        out.ds.slots.index(n & 1).slice(64 * WG, 64).store(ds)
        dq_sum = _start_dq(ops, out, n - 1, WG)
        dk_sum = warpgroup_mma(ds_operand, q, dk, is_async=True)
        dv, dk, dq, p, ds_operand = warpgroup_mma_wait(0, deps=[dv_sum, dk_sum, dq_sum, p, ds_operand])
        dq = settled(dq)
        _commit_dq(out, n - 2, WG)
        mark_full(out.ds, n)  # This shares dQ's fence, which takes hundreds of cycles.
        release(ops.queries, n)
    if TAKE_TURNS and WG == 0:
        barrier_sync(PINGPONG)
    last = iterations_of(prog) - 1
    wait_full(out.ds, last)
    dq_sum = _start_dq(ops, out, last, WG)
    _store_dq(out, dq, last - 1, WG)
    _commit_dq(out, last - 1, WG)
    _store_dq(out, warpgroup_mma_wait(0, deps=[dq_sum]), last, WG)
    _commit_dq(out, last, WG)
    return dk, dv


@gluon.jit
def _start_dq(ops: Operands, out: Handover, n: gl.tensor, WG: gl.constexpr) -> Any:
    """Issue half of iteration n's dQ: 64 of the 128 dims, or for smaller heads 32 of the 64 queries.

    It is transposed, so that storing it causes no bank conflicts. For n < 0 it is garbage, and unused.
    """
    k, ds = resident(ops.k, n + 1), out.ds.slots.index(n & 1)
    if k.shape[1] == 128:
        return start_matmul(half_of(k, WG).permute((1, 0)), ds)
    else:
        return start_matmul(k.permute((1, 0)), half_of(ds, WG))


@gluon.jit
def _store_dq(out: Handover, dq: gl.tensor, n: gl.tensor, WG: gl.constexpr) -> None:
    wait_empty(out.dq, 2 * n + WG, n >= 0)
    tile(out.dq, 2 * n + WG).store(dq.permute((1, 0)))


@gluon.jit
def _commit_dq(out: Handover, n: gl.tensor, WG: gl.constexpr) -> None:
    fence_async_shared()
    mark_full(out.dq, 2 * n + WG, n >= 0)


@gluon.jit
def reduce_dq(prog: Program, halves: Pipeline, DQ: tma.tensor_descriptor) -> None:
    """A turn is passed on one iteration late, when its additions have long been made."""
    for n in range(iterations_of(prog)):
        head, row = head_and_row(prog, n)
        wait_turn(prog, n)
        for half in gl.static_range(2):
            wait_full(halves, 2 * n + half)
            if DQ.block_type.shape[2] == 32:
                at = [prog.work.batch, head, row + half * 32, 0]
            else:
                at = [prog.work.batch, head, row, half * 64]
            add_to_global(DQ, at, halves.slots.index(stage_of(halves, 2 * n + half)))
            tma.store_wait(0)
            release(halves, 2 * n + half)
        if prog.turns is not None and n > 0:
            _pass_turn(prog, n - 1, 2)
    if prog.turns is not None:
        _pass_turn(prog, iterations_of(prog) - 1, 0)


@gluon.jit
def _pass_turn(prog: Program, n: gl.tensor, LATER_WRITES: gl.constexpr) -> None:
    wait_for_writes(LATER_WRITES)
    gl.atomic_xchg(turn_of(prog, n), prog.work.first + 128, sem="relaxed")
