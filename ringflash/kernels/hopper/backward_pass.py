"""The backward kernel: a program holds BLOCK_N keys, and accumulates their dK and dV in registers.

A producer warp loads tiles of 64 queries by TMA, and two warpgroups (`WG` 0 and 1) compute. Another warp
adds each tile's dQ to global memory by TMA. The order of those additions varies from run to run, so a
deterministic call leaves dQ to the portable kernel.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ringflash.kernels.common.launcher import Launcher
from ringflash.kernels.common.operands import RUN_TIME_ARGUMENTS
from ringflash.kernels.common.score_mod import ScoreMod
from ringflash.kernels.common.tile_ranges import key_grid, padded, spans_of, tile_range_of, work_tile_of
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
    wait_full,
    width_of,
)
from ringflash.kernels.portable.backward_pass import add_dq


def backward(
    queries: Queries, keys: Keys, params: AttentionParams, dout: Tensor, stats: Tensor, sums: Gradients
) -> None:
    q, (_, n_keys, kv_heads, value_dim) = queries.q, keys.v.shape
    _, n_queries, heads, dim = q.shape
    width = max(width_of(q), width_of(keys.v))
    block_n = 64 if width > 128 else 128
    grid = key_grid(q, keys, block_n, params.deterministic)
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
        dim,
        value_dim,
        not params.deterministic,
    )
    if params.deterministic:
        add_dq(queries, keys, params, dout, stats, sums.dq, hardware_tanh=True)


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
    DIM: gl.constexpr,
    VALUE_DIM: gl.constexpr,
    WITH_DQ: gl.constexpr,
) -> None:
    BLOCK_N: gl.constexpr = K.block_type.shape[2]
    work = work_tile_of(n_keys, heads, group, heads_per_program, heads_per_wave, BLOCK_N, False)
    spans = spans_of(by_key, mask_rows, work.batch, n_keys)
    q_range = tile_range_of(spans, n_keys, work.first, BLOCK_N, 64, 64)
    if q_range.count == 0:
        return

    prog = Program(work, q_range, spans, n_queries, n_keys, heads, heads // group, heads_per_program, scale)
    queries = new_pipeline(slots_for(Q, 4), 2, 1, 1 if BLOCK_N == 64 and WITH_DQ else 2)
    # The warpgroups exchange dS through this buffer. In the wide loop they also exchange P.
    exchange = gl.allocate_shared_memory(
        Q.dtype, [256 // BLOCK_N, BLOCK_N, 64], gl.NVMMASharedLayout(BLOCK_N, 16, rank=2)
    )
    # No barrier may go unused: Triton would reuse its memory without invalidating it.
    exchanged = barriers(2, 2) if BLOCK_N == 128 and WITH_DQ else None
    if not WITH_DQ:
        dq = None
    elif BLOCK_N == 128:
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
            (_compute, (prog, pipes, sums, mod, DIM, VALUE_DIM, WITH_DQ, gl.constexpr(0))),
            (_compute, (prog, pipes, sums, mod, DIM, VALUE_DIM, WITH_DQ, gl.constexpr(1))),
            (_load, (prog, pipes, (Q, DOut, K, V, Stats))),
            (_reduce_dq, (prog, pipes, DQ, WITH_DQ)),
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
def _reduce_dq(prog: Program, pipes: Pipelines, DQ: tma.tensor_descriptor, WITH_DQ: gl.constexpr) -> None:
    """The narrow loop hands over a tile's dQ in two halves. The wide one puts it whole where q was."""
    PARTS: gl.constexpr = pipes.k.shape[3] // 64
    if WITH_DQ:
        for item in range(PARTS * iterations_of(prog)):
            head, row = head_and_row(prog, item // PARTS)
            wait_full(pipes.dq, item)
            if DQ.block_type.shape[2] == 32:
                at = [prog.work.batch, head, row + item % PARTS * 32, 0]
            else:
                at = [prog.work.batch, head, row, item % PARTS * 64]
            add_to_global(DQ, at, pipes.dq.slots.index(stage_of(pipes.dq, item)))
            tma.store_wait(0)
            release(pipes.dq if PARTS == 2 else pipes.queries, item)


@gluon.jit
def _compute(
    prog: Program,
    pipes: Pipelines,
    sums: Gradients,
    mod: ScoreMod,
    DIM: gl.constexpr,
    VALUE_DIM: gl.constexpr,
    WITH_DQ: gl.constexpr,
    WG: gl.constexpr,
) -> None:
    mbarrier.wait(pipes.loaded.index(0), 0)
    if pipes.k.shape[3] == 128:
        dk, dv = narrow_mainloop(prog, pipes, mod, WITH_DQ, WG)
        _add(sums.dk, dk * prog.scale, prog, 64 * WG, 0, DIM)
        _add(sums.dv, dv, prog, 64 * WG, 0, VALUE_DIM)
    else:
        dk, dv = wide_mainloop(prog, pipes, mod, WITH_DQ, WG)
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
