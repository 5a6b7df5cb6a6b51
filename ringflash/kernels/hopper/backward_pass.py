"""The backward kernel: a program holds BLOCK_N keys, and accumulates their dK and dV in registers.

A producer warp loads tiles of 64 queries by TMA, and two warpgroups (`WG` 0 and 1) compute. Another warp
adds each tile's dQ to global memory by TMA. In a deterministic call, programs take turns at that, in the
order of their keys.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ringflash.kernels.common.launcher import Launcher
from ringflash.kernels.common.operands import RUN_TIME_ARGUMENTS
from ringflash.kernels.common.score_mod import ScoreMod
from ringflash.kernels.common.tile_ranges import (
    TileRange,
    key_grid,
    padded,
    spans_of,
    tile_range_of,
    work_tile_of,
)
from ringflash.kernels.contract import AttentionParams, Gradients, Keys, Queries
from ringflash.kernels.hopper.backward_mainloop import (
    Pipelines,
    Program,
    batch_head_of,
    head_and_row,
    iterations_of,
    narrow_mainloop,
    wide_mainloop,
)
from ringflash.kernels.hopper.dialect import add_to_global, copy_to_shared, reinterpret, unchecked_descriptor
from ringflash.kernels.hopper.pipeline import (
    Pipeline,
    acquire,
    add_rows,
    barriers,
    new_pipeline,
    release,
    slots_for,
    stage_of,
    tma_descriptor,
    wait_for_writes,
    wait_full,
    width_of,
)


def backward(
    queries: Queries, keys: Keys, params: AttentionParams, dout: Tensor, stats: Tensor, sums: Gradients
) -> None:
    q, (_, n_keys, kv_heads, value_dim) = queries.q, keys.v.shape
    _, n_queries, heads, dim = q.shape
    width = max(width_of(q), width_of(keys.v))
    block_n = 64 if width > 128 else 128
    grid = key_grid(q, keys, block_n, params.deterministic)
    turns = None  # How many programs have started; then for each tile of dQ, the next keys to add to it.
    if params.deterministic:
        turns = torch.zeros(1 + stats.numel() // (2 * 64), dtype=torch.int32, device=q.device)
    _launch(
        grid.programs,
        *(tma_descriptor(x, 64, width) for x in (q, dout)),
        *(tma_descriptor(x, block_n) for x in (keys.k, keys.v)),
        unchecked_descriptor(stats, (stats.numel(),), (1,), (64,)),
        tma_descriptor(sums.dq, 64, width) if width > 128 else tma_descriptor(sums.dq, width_of(q) // 2, 64),
        sums,
        ScoreMod.of(params, queries, keys),
        params.scale,
        keys.mask.by_key,
        keys.mask.by_key.shape[0],
        n_queries,
        n_keys,
        heads,
        heads // kv_heads,
        grid.heads_per_program,
        grid.heads_per_wave,
        turns,
        dim,
        value_dim,
    )


@gluon.jit(do_not_specialize=RUN_TIME_ARGUMENTS)
def backward_kernel(
    Q: tma.tensor_descriptor,
    DOut: tma.tensor_descriptor,
    K: tma.tensor_descriptor,
    V: tma.tensor_descriptor,
    Stats: tma.tensor_descriptor,
    DQ: tma.tensor_descriptor,
    sums: Gradients,
    mod: ScoreMod,
    scale: gl.tensor,
    by_key: gl.tensor,
    mask_rows: gl.tensor,
    n_queries: gl.tensor,
    n_keys: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    heads_per_program: gl.tensor,
    heads_per_wave: gl.tensor,
    turns: gl.tensor,
    DIM: gl.constexpr,
    VALUE_DIM: gl.constexpr,
) -> None:
    BLOCK_N: gl.constexpr = K.block_type.shape[2]
    # A program that waits its turn must only wait for programs that have started.
    index = gl.program_id(0) if turns is None else gl.atomic_add(turns, 1, sem="relaxed")
    # Keys are taken in order. Sorted by their work, as forward's queries are, they miss the L2 cache.
    work = work_tile_of(n_keys, heads, group, heads_per_program, heads_per_wave, BLOCK_N, False, index)
    spans = spans_of(by_key, mask_rows, work.batch, n_keys)
    q_range = tile_range_of(spans, n_keys, work.first, BLOCK_N, 64, 64)
    if turns is not None:  # Keys that no query sees must still pass the turn on, within a tile of queries.
        is_inside = gl.load(spans + work.first) > q_range.start
        count = gl.maximum(q_range.count, is_inside.to(gl.int32))
        q_range = TileRange(q_range.start, count, q_range.full_from, q_range.full_to)
    if q_range.count == 0:
        return

    prog = Program(
        work, q_range, spans, n_queries, n_keys, heads, heads // group, heads_per_program, scale, turns
    )
    queries = new_pipeline(slots_for(Q, 4), 2, 1, 1 if BLOCK_N == 64 else 2)
    # The warpgroups exchange dS through this buffer. In the wide loop they also exchange P.
    exchange = gl.allocate_shared_memory(
        Q.dtype, [256 // BLOCK_N, BLOCK_N, 64], gl.NVMMASharedLayout(BLOCK_N, 16, rank=2)
    )
    # No barrier may go unused: Triton would reuse its memory without invalidating it.
    exchanged = barriers(2, 2) if BLOCK_N == 128 else None
    if BLOCK_N == 128:
        dq = new_pipeline(slots_for(DQ, 4), 4, 1, 1)
    else:
        staged = reinterpret(queries.slots, gl.float32, [2] + DQ.block_type.shape, DQ.layout)  # noqa: RUF005
        dq = Pipeline(staged, barriers(2, 2), None)
    stats = gl.allocate_shared_memory(gl.float32, [4, 64], Stats.layout)
    pipes = Pipelines(
        slots_for(K, 1),
        slots_for(V, 1),
        barriers(1, 1),
        queries,
        stats,
        Pipeline(exchange, exchanged, None),
        dq,
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (_compute, (prog, pipes, sums, mod, DIM, VALUE_DIM, gl.constexpr(0))),
            (_compute, (prog, pipes, sums, mod, DIM, VALUE_DIM, gl.constexpr(1))),
            (_load, (prog, pipes, (Q, DOut, K, V, Stats))),
            (_reduce_dq, (prog, pipes, DQ)),
        ],
        [4, 1, 1],
        [240, 24, 24],
    )


_launch = Launcher(backward_kernel, num_warps=4, enable_fp_fusion=True)


@gluon.jit
def _load(prog: Program, pipes: Pipelines, sources: gl.tuple) -> None:
    Q, DOut, K, V, Stats = sources
    batch, _, kv_head, first = prog.work
    mbarrier.expect(pipes.loaded.index(0), K.block_type.nbytes + V.block_type.nbytes)
    copy_to_shared(K, [batch, kv_head, first, 0], pipes.loaded.index(0), pipes.k.index(0))
    copy_to_shared(V, [batch, kv_head, first, 0], pipes.loaded.index(0), pipes.v.index(0))
    for n in range(iterations_of(prog)):
        head, row = head_and_row(prog, n)
        full = acquire(pipes.queries, n, 2 * (Q.block_type.nbytes + Stats.block_type.nbytes))
        for i in gl.static_range(2):
            slot = 2 * stage_of(pipes.queries, n) + i
            at = (2 * batch_head_of(prog, head) + i) * padded(prog.n_queries)
            copy_to_shared(DOut if i else Q, [batch, head, row, 0], full, pipes.queries.slots.index(slot))
            copy_to_shared(Stats, [at + row], full, pipes.stats.index(slot))


@gluon.jit
def _reduce_dq(prog: Program, pipes: Pipelines, DQ: tma.tensor_descriptor) -> None:
    """The narrow loop hands over a tile's dQ in two halves. The wide one puts it whole where q was.

    A turn is passed on one iteration late, when its additions have long been made.
    """
    PARTS: gl.constexpr = pipes.k.shape[3] // 64
    if prog.turns is not None:  # The keys before these are seen by the queries below this.
        shared_below = gl.load(prog.spans + prog.n_keys + prog.work.first - 1, prog.work.first > 0, 0)
    for n in range(iterations_of(prog)):
        head, row = head_and_row(prog, n)
        if prog.turns is not None:
            turn = gl.where(row < shared_below, prog.work.first, 0)
            while gl.load(_turn_of(prog, n), volatile=True) != turn:
                pass
        for part in gl.static_range(PARTS):
            item = PARTS * n + part
            wait_full(pipes.dq, item)
            if DQ.block_type.shape[2] == 32:
                at = [prog.work.batch, head, row + part * 32, 0]
            else:
                at = [prog.work.batch, head, row, part * 64]
            add_to_global(DQ, at, pipes.dq.slots.index(stage_of(pipes.dq, item)))
            tma.store_wait(0)
            release(pipes.dq if PARTS == 2 else pipes.queries, item)
        if prog.turns is not None and n > 0:
            _pass_turn(prog, pipes, n - 1, PARTS)
    if prog.turns is not None:
        _pass_turn(prog, pipes, iterations_of(prog) - 1, 0)


@gluon.jit
def _turn_of(prog: Program, n: gl.tensor) -> gl.tensor:
    head, row = head_and_row(prog, n)
    return prog.turns + 1 + (batch_head_of(prog, head) * padded(prog.n_queries) + row) // 64


@gluon.jit
def _pass_turn(prog: Program, pipes: Pipelines, n: gl.tensor, LATER_WRITES: gl.constexpr) -> None:
    wait_for_writes(LATER_WRITES)
    gl.atomic_xchg(_turn_of(prog, n), prog.work.first + pipes.k.shape[3], sem="relaxed")


@gluon.jit
def _compute(
    prog: Program,
    pipes: Pipelines,
    sums: Gradients,
    mod: ScoreMod,
    DIM: gl.constexpr,
    VALUE_DIM: gl.constexpr,
    WG: gl.constexpr,
) -> None:
    mbarrier.wait(pipes.loaded.index(0), 0)
    if pipes.k.shape[3] == 128:
        dk, dv = narrow_mainloop(prog, pipes, mod, WG)
        _add(sums.dk, dk * prog.scale, prog, 64 * WG, 0, DIM)
        _add(sums.dv, dv, prog, 64 * WG, 0, VALUE_DIM)
    else:
        dk, dv = wide_mainloop(prog, pipes, mod, WG)
        _add(sums.dk, dk * prog.scale, prog, 0, dk.shape[1] * WG, DIM)
        _add(sums.dv, dv, prog, 0, dv.shape[1] * WG, VALUE_DIM)


@gluon.jit
def _add(
    total: gl.tensor, x: gl.tensor, prog: Program, ROW: gl.constexpr, COLUMN: gl.constexpr, DIM: gl.constexpr
) -> None:
    """Add `x` to this program's tile of dK or dV, from (ROW, COLUMN) on."""
    first = prog.work.first + ROW
    total += ((prog.work.batch.to(gl.int64) * prog.n_keys + first) * prog.kv_heads + prog.work.kv_head) * DIM
    add_rows(total + COLUMN, x, prog.n_keys - first, prog.kv_heads * DIM, DIM - COLUMN)
