"""The forward kernel: a producer warp loads by TMA, and two warpgroups ping-pong on the tensor cores.

A program takes 128 queries of one or two heads, and loops over their keys from the last tile to the first.
`WG` is a warpgroup's number, 0 or 1. Each computes 64 of the queries.

bfloat16 has fp32's range, so the running maximum is frozen once every row has seen an unmasked score. If
a row's sum then grows too large, the row is not stored, and a second attempt tracks the maximum throughout.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ringflash.kernels import fp8
from ringflash.kernels.common.launcher import Launcher
from ringflash.kernels.common.operands import RUN_TIME_ARGUMENTS, early_tiles, state_and_result
from ringflash.kernels.common.score_mod import ScoreMod, query_info, slope_of
from ringflash.kernels.common.tile_ranges import (
    TileRange,
    WorkTile,
    choose_heads_per_program,
    is_early,
    load_spans,
    padded,
    query_grid,
    spans_of,
    tile_range_of,
    work_tile_of,
)
from ringflash.kernels.contract import AttentionParams, Keys, Queries, Result, State
from ringflash.kernels.hopper.forward_fp8 import mainloop_fp8
from ringflash.kernels.hopper.forward_mainloop import (
    FREEZE_MAX,
    PINGPONG,
    TRACK_MAX,
    LoopArgs,
    Pipelines,
    epilogue,
    first_key,
    mainloop,
    prologue,
)
from ringflash.kernels.hopper.forward_state import (
    Outputs,
    QueryTile,
    batch_head_of,
    load_state,
    pointers,
    store_result,
    store_state,
)
from ringflash.kernels.hopper.pipeline import (
    barrier_arrive,
    barrier_sync,
    new_pipeline,
    row_numbers,
    slots_for,
    tile,
    tma_descriptor,
    tma_load,
    wait_full,
    width_of,
)

LARGEST_SUM = gl.constexpr(2.0**64)


def forward(
    queries: Queries, keys: Keys, params: AttentionParams, before: State | None, after: State | Result
) -> None:
    q, k, v, scales = queries.q, keys.k, keys.v, None
    (batch, n_queries, heads, _), (_, n_keys, kv_heads, _) = q.shape, k.shape
    state, result = state_and_result(queries, before, after)
    value_dim = after[2 if isinstance(after, State) else 0].shape[3]
    if params.fp8:
        block_n = 128
        q, k, v, scales = fp8.operands(q, k, v, block_n)
        values = tma_descriptor(v, v.shape[1], block_n)
    else:
        block_n = 64 if max(width_of(q), width_of(v)) > 128 else 128
        values = tma_descriptor(v, block_n)
    heads_per_program = choose_heads_per_program(heads, batch * heads * -(-n_queries // 128))
    grid = query_grid(q, k, 128, heads_per_program)
    _launch(
        grid.programs,
        tma_descriptor(q, 64),
        tma_descriptor(k, block_n),
        values,
        Outputs(*state, *result, params.sinks),
        ScoreMod.of(params, queries, keys),
        scales,
        *early_tiles(queries, keys),
        keys.mask.by_query,
        keys.mask.by_query.shape[0],
        n_queries,
        n_keys,
        heads,
        heads // kv_heads,
        grid.heads_per_program,
        grid.heads_per_wave,
        int(before is not None),
        int(isinstance(after, Result)),
        value_dim,
    )


class Program(NamedTuple):
    work: WorkTile
    kv_range: TileRange
    spans: gl.tensor
    n_queries: gl.tensor
    n_keys: gl.tensor
    heads: gl.tensor
    group: gl.tensor
    heads_per_program: gl.tensor
    has_state: gl.tensor
    is_final: gl.tensor


@gluon.jit(do_not_specialize=RUN_TIME_ARGUMENTS)
def forward_kernel(
    Q: tma.tensor_descriptor,
    K: tma.tensor_descriptor,
    V: tma.tensor_descriptor,
    outputs: Outputs,
    mod: ScoreMod,
    scales: fp8.Scales,
    early_table: gl.tensor,
    has_early: gl.tensor,
    by_query: gl.tensor,
    mask_rows: gl.tensor,
    n_queries: gl.tensor,
    n_keys: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    heads_per_program: gl.tensor,
    heads_per_wave: gl.tensor,
    has_state: gl.tensor,
    is_final: gl.tensor,
    VALUE_DIM: gl.constexpr,
) -> None:
    BLOCK_N: gl.constexpr = K.block_type.shape[2]
    MAY_FREEZE: gl.constexpr = Q.dtype == gl.bfloat16 and mod.slopes is None  # ALiBi's scores may keep rising
    work = work_tile_of(n_queries, heads, group, heads_per_program, heads_per_wave, 128, True)
    spans = spans_of(by_query, mask_rows, work.batch, n_queries)
    kv_range = tile_range_of(spans, n_queries, work.first, 128, BLOCK_N, 2 if scales is None else BLOCK_N)
    early = is_early(early_table, has_early, work.first)
    is_final |= early
    if (kv_range.count == 0) & (has_state > is_final) | (has_state & early > 0):
        return
    kv_range = TileRange(kv_range.start, gl.maximum(kv_range.count, 1), kv_range.full_from, kv_range.full_to)
    prog = Program(
        work, kv_range, spans, n_queries, n_keys, heads, group, heads_per_program, has_state, is_final
    )

    STAGES: gl.constexpr = 4 if scales is not None and K.block_type.nbytes <= 16384 else 2
    keys = new_pipeline(slots_for(K, STAGES), STAGES, 1, 2)
    values = new_pipeline(slots_for(V, STAGES), STAGES, 1, 2)
    pipes = Pipelines(new_pipeline(slots_for(Q, 2), 2, 1, 1), keys, values)
    ROWS: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    none = gl.zeros([128], gl.int32, ROWS)  # For each row, one overflow bit a head.
    overflowed = gl.allocate_shared_memory(gl.int32, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]), none)
    fence_async_shared()
    attempt = 0
    while attempt < 2:
        shared = (prog, pipes, outputs, mod, scales, overflowed, attempt)
        gl.warp_specialize(
            [
                (_compute, (shared, gl.constexpr(MAY_FREEZE), VALUE_DIM, gl.constexpr(0))),
                (_compute, (shared, gl.constexpr(MAY_FREEZE), VALUE_DIM, gl.constexpr(1))),
                (_load, (prog, pipes, attempt, Q, K, V)),
            ],
            [4, 1],
            [240, 24],
        )
        attempt += gl.where(gl.max(overflowed.load(ROWS), 0) > 0, 1, 2) if MAY_FREEZE else 2


_launch = Launcher(forward_kernel, num_warps=4, enable_fp_fusion=True)


@gluon.jit
def _load(
    prog: Program,
    pipes: Pipelines,
    attempt: gl.tensor,
    Q: tma.tensor_descriptor,
    K: tma.tensor_descriptor,
    V: tma.tensor_descriptor,
) -> None:
    batch, head, _, first = prog.work
    for task in range(attempt * prog.heads_per_program, (attempt + 1) * prog.heads_per_program):
        begin, end = task * prog.kv_range.count, (task + 1) * prog.kv_range.count
        kv_head = head // prog.group
        for n in range(begin, end):
            key = first_key(prog.kv_range, end, n, K.block_type.shape[2])
            tma_load(pipes.k, n, K, [batch, kv_head, key, 0])
            if n == begin:
                for half in gl.static_range(2):
                    tma_load(pipes.q, 2 * task + half, Q, [batch, head, first + 64 * half, 0])
            if V.dtype == gl.float8e4nv:
                tma_load(pipes.v, n, V, [batch, kv_head, 0, key])
            else:
                tma_load(pipes.v, n, V, [batch, kv_head, key, 0])
        head += 1


@gluon.jit
def _compute(shared: gl.tuple, MAY_FREEZE: gl.constexpr, VALUE_DIM: gl.constexpr, WG: gl.constexpr) -> None:
    """A consumer warpgroup: attention for its 64 queries, in each of the program's heads."""
    prog, pipes, outputs, mod, scales, overflowed, attempt = shared
    BLOCK_N: gl.constexpr = pipes.k.slots.shape[3]
    WIDTH: gl.constexpr = pipes.v.slots.shape[4 if scales is None else 3]
    if WG == 1:
        barrier_arrive(PINGPONG)
    for nth_head in range(prog.heads_per_program):
        task = attempt * prog.heads_per_program + nth_head
        q_tile = QueryTile(
            prog.work.batch, prog.work.head + nth_head, prog.work.first + 64 * WG, prog.heads, prog.n_queries
        )
        loop = _loop_args(prog, pipes, mod, q_tile, task, WG)
        m, l, o = load_state(outputs, q_tile, prog.has_state, BLOCK_N, WIDTH, VALUE_DIM)
        wait_full(pipes.q, 2 * task + WG)
        if scales is None:
            m, l, o = _attend_16bit(m, l, o, loop, pipes, mod, attempt, MAY_FREEZE, WG)
        else:
            m, l, o = mainloop_fp8(m, l, o, loop, pipes, mod, _scales(prog, pipes, scales, q_tile), WG)

        wanted = gl.full([64], True, gl.int1, l.type.layout)
        if MAY_FREEZE:
            wanted = _rows_to_store(overflowed.slice(64 * WG, 64), l, attempt, nth_head)
        if prog.is_final > 0:
            store_result(outputs, q_tile, m, l, o, VALUE_DIM)
        else:
            store_state(outputs, q_tile, m, l, o, wanted, VALUE_DIM)
    if WG == 0:
        barrier_sync(PINGPONG)


@gluon.jit
def _loop_args(
    prog: Program, pipes: Pipelines, mod: ScoreMod, q_tile: QueryTile, task: gl.tensor, WG: gl.constexpr
) -> LoopArgs:
    BLOCK_N: gl.constexpr = pipes.k.slots.shape[3]
    rows = q_tile.first + row_numbers(BLOCK_N)[:, None]
    lo, hi = load_spans(prog.spans, prog.n_queries, rows)
    slope = slope_of(mod, batch_head_of(q_tile))
    query = query_info(mod, rows, batch_head_of(q_tile) * padded(prog.n_queries))
    return LoopArgs(tile(pipes.q, WG), prog.kv_range, (task + 1) * prog.kv_range.count, lo, hi, slope, query)


@gluon.jit
def _scales(prog: Program, pipes: Pipelines, scales: fp8.Scales, q_tile: QueryTile) -> fp8.Scales:
    """The FP8 scales of these queries, and pointers to those of their KV head's tiles."""
    BLOCK_N: gl.constexpr = pipes.k.slots.shape[3]
    at, exists = pointers(scales.q, q_tile, row_numbers(BLOCK_N), 0, (pipes.q.slots.shape[4] + fp8.TAIL) // 4)
    first = batch_head_of(q_tile) // prog.group * (prog.n_keys // BLOCK_N + 1)  # as `fp8._blocks` counts
    return fp8.Scales(gl.load(at, exists, 1.0), scales.k + first, scales.v + first)


@gluon.jit
def _attend_16bit(
    m: gl.tensor,
    l: gl.tensor,
    o: gl.tensor,
    loop: LoopArgs,
    pipes: Pipelines,
    mod: ScoreMod,
    attempt: gl.tensor,
    MAY_FREEZE: gl.constexpr,
    WG: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    acc, frozen_from = prologue(m, l, o, loop, pipes, mod), loop.end
    if MAY_FREEZE:
        # Tile full_to - 1 lies below every row's `hi`, so after it every row has seen its last key.
        frozen_from -= gl.where(attempt == 0, gl.maximum(loop.kv_range.full_to - 1, 0), 0)
    acc = mainloop(acc, loop, pipes, mod, loop.end - loop.kv_range.count + 1, frozen_from, TRACK_MAX, WG)
    if MAY_FREEZE:
        acc = mainloop(acc, loop, pipes, mod, frozen_from, loop.end, FREEZE_MAX, WG)
    return acc.m, acc.l, epilogue(acc, loop, pipes, WG)


@gluon.jit
def _rows_to_store(
    flags: gl.shared_memory_descriptor, l: gl.tensor, attempt: gl.tensor, nth_head: gl.tensor
) -> gl.tensor:
    """Flag the rows whose sums overflowed. The first attempt stores the others, and the second these."""
    bits = flags.load(l.type.layout)
    bits |= gl.where((l < LARGEST_SUM) | (attempt > 0), 0, 1 << nth_head)
    flags.store(bits)
    return (bits >> nth_head & 1) == attempt
