"""Backward for head sizes above 128, whose dK and dV do not fit in registers together. It takes two launches.

Up to 256, one launch sums dV, and the other dK and dQ. That computes the scores twice. But with 64 keys a
program instead of 128, one launch would add twice as much to dQ, and the L2 cache would bound it.
Above 256, each launch sums one half of the columns of all three.

An item of `queries` takes one slot.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ringflash.kernels.common.score_mod import ScoreMod, dropped
from ringflash.kernels.hopper import pipeline
from ringflash.kernels.hopper.backward_dq import add_dq
from ringflash.kernels.hopper.backward_scores import (
    Operands,
    Program,
    ds_of,
    half_of,
    resident,
    weights_of,
)
from ringflash.kernels.hopper.fragments import left_operand, settled, start_matmul, zeros

BOTH_WARPGROUPS = gl.constexpr(8)  # a named barrier


@gluon.jit
def dv_mainloop(
    prog: Program, ops: Operands, mod: ScoreMod, WIDTH: gl.constexpr, WG: gl.constexpr
) -> gl.tensor:
    """Sum dV. Each warpgroup takes 64 of the 128 keys."""
    dv = zeros(WIDTH)
    for n in range(prog.iterations):
        q, lse = _receive(ops, 2 * n, 256)
        s = start_matmul(resident(ops.k, n).slice(64 * WG, 64), q.permute((1, 0)))
        w = weights_of(prog, mod, n, s, lse, 64 * WG, 0, 64, 0)
        pipeline.release(ops.queries, 2 * n)
        dout = _receive(ops, 2 * n + 1, WIDTH)[0]
        p = left_operand(dropped(w.p, mod, w.query, w.key), dout)
        dv, p = warpgroup_mma_wait(0, deps=[warpgroup_mma(p, dout, dv, is_async=True), p])
        pipeline.release(ops.queries, 2 * n + 1)
    return dv


@gluon.jit
def dk_mainloop(
    prog: Program,
    ops: Operands,
    exchange: gl.shared_memory_descriptor,
    mod: ScoreMod,
    total: gl.tensor,
    DIM: gl.constexpr,
    WG: gl.constexpr,
) -> gl.tensor:
    """Sum dK and dQ. Each warpgroup takes 64 keys, and adds two quarters of dQ, each beside a matmul."""
    dk, late_dq = zeros(256), zeros(64)
    for n in range(prog.iterations):
        q, lse = _receive(ops, 2 * n, 256)
        s = start_matmul(resident(ops.k, n).slice(64 * WG, 64), q.permute((1, 0)))
        if n > 0:
            add_dq(prog, ops, total, n - 1, late_dq, 128 + 64 * WG, DIM)
        dout, delta = _receive(ops, 2 * n + 1, ops.v.shape[4])
        dp = start_matmul(resident(ops.v, n).slice(64 * WG, 64), dout.permute((1, 0)))
        ds = ds_of(mod, weights_of(prog, mod, n, s, lse, 64 * WG, 0, 64, 1), dp, delta, 0).to(q.dtype)
        ds_operand = left_operand(ds, q)
        dk_sum = warpgroup_mma(ds_operand, q, dk, is_async=True)
        pipeline.release(ops.queries, 2 * n + 1)

        pipeline.barrier_sync(BOTH_WARPGROUPS)  # Both have read the previous dS.
        whole_ds, k = exchange.index(pipeline.unhoistable_zero(n)), resident(ops.k, n + 1)
        whole_ds.slice(64 * WG, 64).store(ds)
        fence_async_shared()
        pipeline.barrier_sync(BOTH_WARPGROUPS)
        dq = start_matmul(whole_ds.permute((1, 0)), k.slice(64 * WG, 64, dim=1))
        dk, ds_operand = warpgroup_mma_wait(1, deps=[dk_sum, ds_operand])
        pipeline.release(ops.queries, 2 * n)
        rest = start_matmul(whole_ds.permute((1, 0)), k.slice(128 + 64 * WG, 64, dim=1))
        add_dq(prog, ops, total, n, warpgroup_mma_wait(1, deps=[dq]), 64 * WG, DIM, False)
        late_dq = settled(warpgroup_mma_wait(0, deps=[rest]))
    add_dq(prog, ops, total, prog.iterations - 1, late_dq, 128 + 64 * WG, DIM)
    return dk


@gluon.jit
def half_mainloop(
    prog: Program,
    ops: Operands,
    exchange: gl.shared_memory_descriptor,
    mod: ScoreMod,
    total: gl.tensor,
    DIM: gl.constexpr,
    HALF: gl.constexpr,
    WG: gl.constexpr,
) -> Any:
    """Both warpgroups take the same 64 keys, half of the queries, and half of this launch's columns.

    An iteration has four items: the other halves of q and dout, and then this launch's.
    """
    dk, dv = zeros(128), zeros(128)
    for n in range(prog.iterations):
        k, v = resident(ops.k, n), resident(ops.v, n)
        s = start_matmul(half_of(k, 1 - HALF), _columns(_receive(ops, 4 * n, 256)[0], WG))
        dp = start_matmul(half_of(v, 1 - HALF), _columns(_receive(ops, 4 * n + 1, 256)[0], WG))
        s = warpgroup_mma_wait(1, deps=[s])
        pipeline.release(ops.queries, 4 * n)
        dp = warpgroup_mma_wait(0, deps=[dp])
        pipeline.release(ops.queries, 4 * n + 1)
        q, lse = _receive(ops, 4 * n + 2, 256)
        s = warpgroup_mma(half_of(k, HALF), _columns(q, WG), s, is_async=True)
        dout, delta = _receive(ops, 4 * n + 3, 256)
        dp = warpgroup_mma(half_of(v, HALF), _columns(dout, WG), dp, is_async=True)
        w = weights_of(prog, mod, n, s, lse, 0, 32 * WG, 32, 1)
        ds = ds_of(mod, w, dp, delta, 32 * WG)

        pipeline.barrier_sync(BOTH_WARPGROUPS)  # Both have read the previous P and dS.
        whole_p = exchange.index(pipeline.unhoistable_zero(n))
        whole_ds = exchange.index(pipeline.unhoistable_zero(n) + 1)
        half_of(whole_p, WG).store(dropped(w.p, mod, w.query, w.key).to(q.dtype))
        half_of(whole_ds, WG).store(ds.to(q.dtype))
        fence_async_shared()
        pipeline.barrier_sync(BOTH_WARPGROUPS)
        dk_sum = warpgroup_mma(whole_ds, half_of(q, WG), dk, is_async=True)
        dv_sum = warpgroup_mma(whole_p, half_of(dout, WG), dv, is_async=True)
        dq = start_matmul(whole_ds.permute((1, 0)), half_of(half_of(resident(ops.k, n + 1), HALF), WG))
        dk, dv = warpgroup_mma_wait(1, deps=[dk_sum, dv_sum])
        pipeline.release(ops.queries, 4 * n + 2)
        pipeline.release(ops.queries, 4 * n + 3)
        add_dq(prog, ops, total, n, warpgroup_mma_wait(0, deps=[dq]), 256 * HALF + 128 * WG, DIM)
    return dk, dv


@gluon.jit
def _receive(
    ops: Operands, item: gl.tensor, WIDTH: gl.constexpr
) -> tuple[gl.shared_memory_descriptor, gl.shared_memory_descriptor]:
    """Wait for an item, and return it: a tile of q with its LSE, or of dout with its delta."""
    pipeline.wait_full(ops.queries, item)
    slot = pipeline.stage_of(ops.queries, item) + pipeline.unhoistable_zero(item)
    return pipeline.matrix(ops.queries.slots.index(slot)).slice(0, WIDTH, dim=1), ops.stats.index(slot)


@gluon.jit
def _columns(x: gl.shared_memory_descriptor, WG: gl.constexpr) -> gl.shared_memory_descriptor:
    """A warpgroup's 32 rows of `x`, transposed."""
    return x.slice(32 * WG, 32).permute((1, 0))
