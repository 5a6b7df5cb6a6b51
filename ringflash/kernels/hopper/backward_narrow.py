"""Backward for head sizes up to 128. Each warpgroup takes 64 of the program's 128 keys, and half of dQ.

An item of `queries` takes two slots: q, then dout.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ringflash.kernels.common.score_mod import ScoreMod, dropped
from ringflash.kernels.hopper import pipeline
from ringflash.kernels.hopper.backward_dq import commit_dq, stage_dq
from ringflash.kernels.hopper.backward_scores import (
    Operands,
    Program,
    ds_of,
    half_of,
    resident,
    weights_of,
)
from ringflash.kernels.hopper.fragments import left_operand, start_matmul, zeros
from ringflash.kernels.hopper.pipeline import Pipeline

PINGPONG = gl.constexpr(10)  # named barriers 10 and 11: whose turn it is to compute P and dS


@gluon.jit
def narrow_mainloop(prog: Program, ops: Operands, exchange: Pipeline, mod: ScoreMod, WG: gl.constexpr) -> Any:
    """dQ needs both warpgroups' dS, so it is computed one iteration late.

    Then neither waits for the other, and one's matmuls overlap the other's softmax. dQ is staged while dK's
    matmul runs.
    """
    WIDTH: gl.constexpr = ops.k.shape[4]
    TAKE_TURNS: gl.constexpr = ops.queries.slots.shape[4] == 64  # 10% faster at 64, and slower at 128
    dk, dv = zeros(WIDTH), zeros(ops.v.shape[4])
    if TAKE_TURNS and WG == 1:
        pipeline.barrier_arrive(PINGPONG)
    for n in range(prog.iterations):
        slot = 2 * pipeline.stage_of(ops.queries, n)
        q = pipeline.matrix(ops.queries.slots.index(slot)).slice(0, WIDTH, dim=1)
        dout = pipeline.matrix(ops.queries.slots.index(slot + 1)).slice(0, dv.shape[1], dim=1)
        pipeline.wait_full(ops.queries, n)
        s = start_matmul(resident(ops.k, n).slice(64 * WG, 64), q.permute((1, 0)))
        if TAKE_TURNS:
            pipeline.barrier_sync(PINGPONG + WG)
        dp = start_matmul(resident(ops.v, n).slice(64 * WG, 64), dout.permute((1, 0)))
        w = weights_of(prog, mod, n, s, ops.stats.index(slot), 64 * WG, 0, 64, 1)
        ds = ds_of(mod, w, dp, ops.stats.index(slot + 1), 0).to(q.dtype)
        p, ds_operand = left_operand(dropped(w.p, mod, w.query, w.key), dout), left_operand(ds, q)
        if TAKE_TURNS:
            pipeline.barrier_arrive(PINGPONG + 1 - WG)
        dv_sum = warpgroup_mma(p, dout, dv, is_async=True)
        pipeline.wait_full(exchange, n - 1, n > 0)  # Both are then also done reading dS of n - 2.
        exchange.slots.index(n & 1).slice(64 * WG, 64).store(ds)
        dq_sum = _start_dq(ops, exchange, n - 1, WG)
        dk_sum = warpgroup_mma(ds_operand, q, dk, is_async=True)
        dv, dq, p = warpgroup_mma_wait(1, deps=[dv_sum, dq_sum, p])
        stage_dq(ops, dq, n - 1, WG)
        dk, ds_operand = warpgroup_mma_wait(0, deps=[dk_sum, ds_operand])
        commit_dq(ops, n - 1, WG)
        pipeline.mark_full(exchange, n)  # This shares dQ's fence, which takes hundreds of cycles.
        pipeline.release(ops.queries, n)
    if TAKE_TURNS and WG == 0:
        pipeline.barrier_sync(PINGPONG)
    last = prog.iterations - 1
    pipeline.wait_full(exchange, last)
    dq_sum = _start_dq(ops, exchange, last, WG)
    stage_dq(ops, warpgroup_mma_wait(0, deps=[dq_sum]), last, WG)
    commit_dq(ops, last, WG)
    return dk, dv


@gluon.jit
def _start_dq(ops: Operands, exchange: Pipeline, n: gl.tensor, WG: gl.constexpr) -> Any:
    """Issue half of iteration n's dQ. For n < 0 it is garbage, and unused."""
    return start_matmul(exchange.slots.index(n & 1).permute((1, 0)), half_of(resident(ops.k, n + 1), WG))
