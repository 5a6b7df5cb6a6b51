"""The backward kernel's main loops. Scores are transposed here: (keys, queries)."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ringflash.kernels.common.score_mod import (
    ScoreMod,
    dropped,
    key_info,
    logits,
    query_info,
    score_gradient,
    slope_of,
    weights,
)
from ringflash.kernels.common.tile_ranges import TileRange, WorkTile, load_spans, padded, within
from ringflash.kernels.hopper.pipeline import (
    Pipeline,
    barrier_arrive,
    barrier_sync,
    column_numbers,
    in_spans,
    left_operand,
    mark_full,
    matrix,
    mma_layout,
    release,
    row_numbers,
    stage_of,
    start_matmul,
    tile,
    wait_empty,
    wait_full,
    zeros,
)

PINGPONG = gl.constexpr(10)  # named barriers 10 and 11: whose turn it is to compute P and dS
BOTH_WARPGROUPS = gl.constexpr(8)  # a named barrier for the two warpgroups


class Program(NamedTuple):
    work: WorkTile
    q_range: TileRange
    spans: gl.tensor
    n_queries: gl.tensor
    n_keys: gl.tensor
    heads: gl.tensor
    kv_heads: gl.tensor
    heads_per_program: gl.tensor
    scale: gl.tensor
    turns: Any  # None unless deterministic


class Pipelines(NamedTuple):
    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    loaded: gl.shared_memory_descriptor  # the mbarrier for k and v
    queries: Pipeline  # an item takes two slots: q, then dout
    stats: gl.shared_memory_descriptor  # LSE and delta, with the slots and mbarriers of `queries`
    exchange: Pipeline
    dq: Pipeline


@gluon.jit
def iterations_of(prog: Program) -> gl.tensor:
    return prog.q_range.count * prog.heads_per_program


@gluon.jit
def _place(prog: Program, n: gl.tensor) -> gl.tensor:
    """Programs that take turns begin at the last queries, which those of earlier keys then reach first."""
    return n if prog.turns is None else iterations_of(prog) - 1 - n


@gluon.jit
def head_and_row(prog: Program, n: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The query head and the first query of iteration n."""
    tile = (_place(prog, n).to(gl.uint32) // prog.heads_per_program.to(gl.uint32)).to(gl.int32)
    nth_head = _place(prog, n).to(gl.uint32) % prog.heads_per_program.to(gl.uint32)
    return prog.work.head + nth_head.to(gl.int32), prog.q_range.start + tile * 64


@gluon.jit
def batch_head_of(prog: Program, head: gl.tensor) -> gl.tensor:
    return prog.work.batch * prog.heads + head


@gluon.jit
def _resident(memory: gl.shared_memory_descriptor, n: gl.tensor) -> gl.shared_memory_descriptor:
    """K or V. n >> 30 is always 0, but keeps their descriptors in the loop. Hoisted, they would spill."""
    return matrix(memory.index(n >> 30))


@gluon.jit
def _q_and_dout(
    pipes: Pipelines, n: gl.tensor
) -> tuple[gl.shared_memory_descriptor, gl.shared_memory_descriptor]:
    """Iteration n's q and dout. Their slots are as wide as the wider of the two."""
    slot = 2 * stage_of(pipes.queries, n)
    q, dout = matrix(pipes.queries.slots.index(slot)), matrix(pipes.queries.slots.index(slot + 1))
    return q.slice(0, pipes.k.shape[4], dim=1), dout.slice(0, pipes.v.shape[4], dim=1)


@gluon.jit
def _start_scores(
    pipes: Pipelines, n: gl.tensor, KEY: gl.constexpr, ROW: gl.constexpr, ROWS: gl.constexpr
) -> Any:
    """Issue K @ Q.T for iteration n: 64 keys from KEY on, and ROWS queries from ROW on."""
    k, q = _resident(pipes.k, n).slice(KEY, 64), _q_and_dout(pipes, n)[0]
    wait_full(pipes.queries, n)
    return start_matmul(k, q.slice(ROW, ROWS).permute((1, 0)))


@gluon.jit
def _score_gradients(
    prog: Program,
    pipes: Pipelines,
    mod: ScoreMod,
    n: gl.tensor,
    s: "Any",
    KEY: gl.constexpr,
    ROW: gl.constexpr,
    ROWS: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """P and dS, from the pending scores `s`."""
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, mma_layout(ROWS))
    v, dout = _resident(pipes.v, n).slice(KEY, 64), _q_and_dout(pipes, n)[1]
    slot = 2 * stage_of(pipes.queries, n)
    dp = start_matmul(v, dout.slice(ROW, ROWS).permute((1, 0)))

    head, first = head_and_row(prog, n)
    first = gl.multiple_of(first + ROW, 32)
    keys, rows = prog.work.first + KEY + row_numbers(ROWS)[:, None], column_numbers(ROWS)[None, :]
    batch_head = batch_head_of(prog, head)
    query = query_info(mod, first + rows, batch_head * padded(prog.n_queries))
    key = key_info(mod, keys)
    slope = slope_of(mod, batch_head)
    lse = pipes.stats.index(slot).slice(ROW, ROWS).load(BY_COLUMN)
    x, cap_slope = logits(warpgroup_mma_wait(1, deps=[s]), mod, slope, query, key, True)
    p = weights(x, mod, lse[None, :])
    heads = prog.heads_per_program
    if not within(_place(prog, n), prog.q_range.full_from * heads, prog.q_range.full_to * heads):
        lo, hi = load_spans(prog.spans, prog.n_keys, keys)
        p = gl.where(in_spans(lo - first, hi - first, ROWS), p, 0.0)
    delta = pipes.stats.index(slot + 1).slice(ROW, ROWS).load(BY_COLUMN)
    ds = score_gradient(p, warpgroup_mma_wait(0, deps=[dp]), delta[None, :], cap_slope, mod, query, key)
    return dropped(p, mod, query, key).to(v.dtype), ds.to(v.dtype)


@gluon.jit
def _half_of(x: gl.shared_memory_descriptor, WG: gl.constexpr) -> gl.shared_memory_descriptor:
    return x.slice(x.shape[1] // 2 * WG, x.shape[1] // 2, dim=1)


@gluon.jit
def narrow_mainloop(prog: Program, pipes: Pipelines, mod: ScoreMod, WG: gl.constexpr) -> Any:
    """For head sizes up to 128. Each warpgroup takes 64 of the 128 keys, and half of dQ.

    dQ needs both warpgroups' dS, so it is computed one iteration late. Then neither waits for the other, and
    one's matmuls overlap the other's softmax. dQ is stored another iteration later, while K @ Q.T runs.
    """
    dk, dv, dq = zeros(pipes.k.shape[4]), zeros(pipes.v.shape[4]), zeros(pipes.k.shape[4] // 2)
    TAKE_TURNS: gl.constexpr = pipes.queries.slots.shape[4] == 64  # 10% faster at 64, and slower at 128
    if TAKE_TURNS and WG == 1:
        barrier_arrive(PINGPONG)
    for n in range(iterations_of(prog)):
        s = _start_scores(pipes, n, 64 * WG, 0, 64)
        _store_dq(pipes, dq, n - 2, WG)
        if TAKE_TURNS:
            barrier_sync(PINGPONG + WG)
        p, ds = _score_gradients(prog, pipes, mod, n, s, 64 * WG, 0, 64)
        if TAKE_TURNS:
            barrier_arrive(PINGPONG + 1 - WG)
        q, dout = _q_and_dout(pipes, n)
        p, ds_operand = left_operand(p, dout), left_operand(ds, q)
        dv_sum = warpgroup_mma(p, dout, dv, is_async=True)
        wait_full(pipes.exchange, n - 1, n > 0)  # Both are then also done reading dS of n - 2.
        pipes.exchange.slots.index(n & 1).slice(64 * WG, 64).store(ds)
        dq_sum = _start_dq(pipes, n - 1, WG)
        dk_sum = warpgroup_mma(ds_operand, q, dk, is_async=True)
        dv, dk, dq, p, ds_operand = warpgroup_mma_wait(0, deps=[dv_sum, dk_sum, dq_sum, p, ds_operand])
        _commit_dq(pipes, n - 2, WG)
        mark_full(pipes.exchange, n)  # This shares dQ's fence, which takes hundreds of cycles.
        release(pipes.queries, n)
    if TAKE_TURNS and WG == 0:
        barrier_sync(PINGPONG)
    last = iterations_of(prog) - 1
    wait_full(pipes.exchange, last)
    dq_sum = _start_dq(pipes, last, WG)
    _store_dq(pipes, dq, last - 1, WG)
    _commit_dq(pipes, last - 1, WG)
    _store_dq(pipes, warpgroup_mma_wait(0, deps=[dq_sum]), last, WG)
    _commit_dq(pipes, last, WG)
    return dk, dv


@gluon.jit
def _start_dq(pipes: Pipelines, n: gl.tensor, WG: gl.constexpr) -> Any:
    """Issue half of iteration n's dQ: 64 of the 128 dims, or for smaller heads 32 of the 64 queries.

    It is transposed, so that storing it causes no bank conflicts. For n < 0 it is garbage, and unused.
    """
    k, ds = _resident(pipes.k, n + 1), pipes.exchange.slots.index(n & 1)
    if k.shape[1] == 128:
        return start_matmul(_half_of(k, WG).permute((1, 0)), ds)
    else:
        return start_matmul(k.permute((1, 0)), _half_of(ds, WG))


@gluon.jit
def _store_dq(pipes: Pipelines, dq: gl.tensor, n: gl.tensor, WG: gl.constexpr) -> None:
    wait_empty(pipes.dq, 2 * n + WG, n >= 0)
    tile(pipes.dq, 2 * n + WG).store(dq.permute((1, 0)))


@gluon.jit
def _commit_dq(pipes: Pipelines, n: gl.tensor, WG: gl.constexpr) -> None:
    fence_async_shared()
    mark_full(pipes.dq, 2 * n + WG, n >= 0)


@gluon.jit
def wide_mainloop(prog: Program, pipes: Pipelines, mod: ScoreMod, WG: gl.constexpr) -> Any:
    """For larger heads. Both warpgroups take the same 64 keys, half the queries and half of dK and dV.

    No shared memory is left for dQ, so it is staged in the slots that held this iteration's q and dout.
    """
    dk, dv = zeros(pipes.k.shape[4] // 2), zeros(pipes.v.shape[4] // 2)
    for n in range(iterations_of(prog)):
        s = _start_scores(pipes, n, 0, 32 * WG, 32)
        p, ds = _score_gradients(prog, pipes, mod, n, s, 0, 32 * WG, 32)
        q, dout = _q_and_dout(pipes, n)
        whole_p = pipes.exchange.slots.index((n & 1) * 2)
        whole_ds = pipes.exchange.slots.index((n & 1) * 2 + 1)
        _half_of(whole_p, WG).store(p)
        _half_of(whole_ds, WG).store(ds)
        fence_async_shared()
        barrier_sync(BOTH_WARPGROUPS)
        dv_sum = warpgroup_mma(whole_p, _half_of(dout, WG), dv, is_async=True)
        dk_sum = warpgroup_mma(whole_ds, _half_of(q, WG), dk, is_async=True)
        dq = start_matmul(whole_ds.permute((1, 0)), _half_of(_resident(pipes.k, n), WG))
        dv, dk, dq = warpgroup_mma_wait(0, deps=[dv_sum, dk_sum, dq])
        barrier_sync(BOTH_WARPGROUPS)
        tile(pipes.dq, n).slice(dq.shape[1] * WG, dq.shape[1], dim=1).store(dq)
        fence_async_shared()
        mark_full(pipes.dq, n)
    return dk, dv
