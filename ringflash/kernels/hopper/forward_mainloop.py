"""The forward kernel's consumers in 16 bits, with two modes of online softmax.

TRACK_MAX updates the running maximum. FREEZE_MAX leaves it as it is, which saves a quarter of the
instructions. Softmax may subtract any value, as long as the sums stay in range.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ringflash.kernels.common.score_mod import (
    ScoreMod,
    TokenInfo,
    dropped,
    key_info,
    logits,
    query_info,
    slope_of,
    weights,
)
from ringflash.kernels.common.tile_ranges import TileRange, load_spans, padded, spans_of, within
from ringflash.kernels.hopper.forward_state import (
    Outputs,
    QueryTile,
    batch_head_of,
    load_output,
    load_sums,
    query_tile,
    store,
)
from ringflash.kernels.hopper.forward_tasks import Attempt, Call, Task, read_task
from ringflash.kernels.hopper.pipeline import (
    Pipeline,
    barrier_arrive,
    barrier_sync,
    by_row,
    by_thread,
    column_numbers,
    in_spans,
    left_operand,
    release,
    row_numbers,
    row_sums,
    start_matmul,
    thread_sums,
    tile,
    wait_full,
    zeros,
)

TRACK_MAX, FREEZE_MAX = gl.constexpr(0), gl.constexpr(1)
PINGPONG = gl.constexpr(8)  # named barriers 8 and 9: whose turn it is to issue matmuls
LARGEST_SUM = gl.constexpr(2.0**64)


class Pipelines(NamedTuple):
    q: Pipeline  # a task has two items, one for each warpgroup
    k: Pipeline
    v: Pipeline
    tasks: Pipeline


class LoopArgs(NamedTuple):
    """What stays the same throughout a warpgroup's task."""

    q: gl.shared_memory_descriptor
    kv_range: TileRange
    end: gl.tensor  # The KV tiles are the pipeline's items end - count to end - 1, last keys first.
    lo: gl.tensor
    hi: gl.tensor
    slope: gl.tensor
    query: TokenInfo


class Accumulators(NamedTuple):
    m: gl.tensor
    l: gl.tensor  # (64, 4): the share of each of a row's threads
    top: gl.tensor  # the same for the bits of the largest weight under a frozen maximum
    o: gl.tensor
    p: gl.tensor  # Weights not yet in `o`. Carrying them in 16 bits would cost 64 more instructions.


@gluon.jit
def first_key(kv_range: TileRange, end: gl.tensor, n: gl.tensor, BLOCK_N: gl.constexpr) -> gl.tensor:
    return gl.multiple_of(kv_range.start + (end - 1 - n) * BLOCK_N, 2)


@gluon.jit
def loop_args(
    call: Call,
    pipes: Pipelines,
    mod: ScoreMod,
    q_tile: QueryTile,
    task: Task,
    q_item: gl.tensor,
    n: gl.tensor,
) -> LoopArgs:
    """For a task whose first KV tile is item `n`."""
    rows = q_tile.first + row_numbers(pipes.k.slots.shape[3])[:, None]
    spans = spans_of(call.by_query, call.mask_rows, task.batch, call.n_queries)
    lo, hi = load_spans(spans, call.n_queries, rows)
    slope = slope_of(mod, batch_head_of(q_tile))
    query = query_info(mod, rows, batch_head_of(q_tile) * padded(call.n_queries))
    return LoopArgs(tile(pipes.q, q_item), task.kv_range, n + task.kv_range.count, lo, hi, slope, query)


@gluon.jit
def consume(
    call: Call,
    pipes: Pipelines,
    outputs: Outputs,
    mod: ScoreMod,
    overflowed: gl.shared_memory_descriptor,
    attempt: Attempt,
    MAY_FREEZE: gl.constexpr,
    VALUE_DIM: gl.constexpr,
    WG: gl.constexpr,
) -> gl.tuple:
    """A task's first Q @ K.T and softmax overlap the last P @ V of the task before, which is then stored.

    Before the first task and after the last, the other matmul runs on stale tiles, and is not used.
    """
    BLOCK_N: gl.constexpr = pipes.k.slots.shape[3]
    WIDTH: gl.constexpr = pipes.v.slots.shape[4]
    none = thread_sums(zeros(BLOCK_N))
    acc = Accumulators(row_sums(none, BLOCK_N), none, none.to(gl.int32), zeros(WIDTH), zeros(BLOCK_N))
    nth, n, more = 0, attempt.first_tile, True
    if WG == 1:
        barrier_arrive(PINGPONG)
    while more:
        q_item = 2 * (attempt.first_task + nth) + WG
        wait_full(pipes.q, q_item)
        task = read_task(pipes.tasks, nth)
        more, q_tile = task.kv_range.count > 0, query_tile(call, task, WG)
        loop = loop_args(call, pipes, mod, q_tile, task, q_item, n)
        m, l = load_sums(outputs, q_tile, more & (call.has_state > 0), BLOCK_N)
        l = none + by_row(l / 4, none)

        wait_full(pipes.k, n, more)
        s, pv = _start_matmuls(acc.p, acc.o, loop, pipes, n, nth > 0, WG)
        key = key_info_of(loop, pipes, mod, gl.minimum(n, loop.end - 1))
        s = warpgroup_mma_wait(1, deps=[s])
        release(pipes.k, n, more)
        p, m, l, decay = _softmax(s, m, l, loop, key, mod, n, TRACK_MAX)
        wait_full(pipes.k, n + 1, n + 1 < loop.end)
        o = warpgroup_mma_wait(0, deps=[pv])
        release(pipes.v, n - 1, nth > 0)
        if nth > 0:
            flags = overflowed.slice(64 * WG, 64)
            _finish(call, pipes, outputs, acc, o, flags, attempt, nth - 1, MAY_FREEZE, VALUE_DIM, WG)

        o = load_output(outputs, q_tile, more & (call.has_state > 0), decay, WIDTH, VALUE_DIM)
        acc, frozen_from = Accumulators(m, l, none.to(gl.int32), o, p), loop.end
        if MAY_FREEZE:
            # Tile full_to - 1 lies below every row's `hi`, so after it every row has seen its last key.
            frozen_from -= gl.where(attempt.number == 0, gl.maximum(task.kv_range.full_to - 1, 0), 0)
        acc = _mainloop(acc, loop, pipes, mod, n + 1, frozen_from, TRACK_MAX, WG)
        if MAY_FREEZE:
            acc = _mainloop(acc, loop, pipes, mod, frozen_from, loop.end, FREEZE_MAX, WG)
        release(pipes.q, q_item)
        nth, n = nth + 1, loop.end
    if WG == 0:
        barrier_sync(PINGPONG)
    return attempt.first_task + nth, n


@gluon.jit
def _mainloop(
    acc: Accumulators,
    loop: LoopArgs,
    pipes: Pipelines,
    mod: ScoreMod,
    begin: gl.tensor,
    end: gl.tensor,
    MODE: gl.constexpr,
    WG: gl.constexpr,
) -> Accumulators:
    """Tile n's Q @ K.T and softmax overlap tile n - 1's P @ V."""
    m, l, top, o, p = acc
    for n in range(begin, end):
        s, pv = _start_matmuls(p, o, loop, pipes, n, True, WG)
        key = key_info_of(loop, pipes, mod, n)
        s = warpgroup_mma_wait(1, deps=[s])
        release(pipes.k, n)
        p, m, l, decay = _softmax(s, m, l, loop, key, mod, n, MODE)
        if MODE == FREEZE_MAX:  # As integers, one instruction takes the largest of three.
            top = gl.maximum(top, gl.max(by_thread(p.to(gl.int32, bitcast=True)), 2))
        # This wait is a branch, which stops the compiler from moving the next one above the softmax.
        wait_full(pipes.k, n + 1, n + 1 < loop.end)
        o = warpgroup_mma_wait(0, deps=[pv])
        release(pipes.v, n - 1)
        if MODE == TRACK_MAX:
            o *= by_row(decay, o)
    return Accumulators(m, l, top, o, p)


@gluon.jit
def _start_matmuls(
    p: gl.tensor,
    o: gl.tensor,
    loop: LoopArgs,
    pipes: Pipelines,
    n: gl.tensor,
    has_v: gl.tensor,
    WG: gl.constexpr,
) -> Any:
    v = tile(pipes.v, n - 1)
    last_p = left_operand(p, v)
    barrier_sync(PINGPONG + WG)
    s = start_scores(loop, pipes, n)
    wait_full(pipes.v, n - 1, has_v)
    pv = warpgroup_mma(last_p, v, o, is_async=True)
    barrier_arrive(PINGPONG + 1 - WG)
    return s, pv


@gluon.jit
def _finish(
    call: Call,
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
    task, l = read_task(pipes.tasks, nth), row_sums(acc.l, acc.p.shape[1])
    wanted = gl.full([64], True, gl.int1, l.type.layout)
    if MAY_FREEZE:
        top = acc.top.to(gl.float32, bitcast=True)
        excess = row_sums(top.to(gl.bfloat16).to(gl.float32) - top, acc.p.shape[1])
        o *= by_row(gl.where(excess == 0, 1.0, l / (l + excess)), o)
        bits = flags.load(l.type.layout) | gl.where((l < LARGEST_SUM) | (attempt.number > 0), 0, 1 << nth)
        flags.store(bits)
        wanted = (bits >> nth & 1) == attempt.number
    store(outputs, query_tile(call, task, WG), task.is_last, acc.m, l, o, wanted, VALUE_DIM)


@gluon.jit
def start_scores(loop: LoopArgs, pipes: Pipelines, n: gl.tensor) -> Any:
    return start_matmul(loop.q, tile(pipes.k, n).permute((1, 0)))


@gluon.jit
def key_info_of(loop: LoopArgs, pipes: Pipelines, mod: ScoreMod, n: gl.tensor) -> TokenInfo:
    BLOCK_N: gl.constexpr = pipes.k.slots.shape[3]
    return key_info(mod, first_key(loop.kv_range, loop.end, n, BLOCK_N) + column_numbers(BLOCK_N)[None, :])


@gluon.jit
def masked_logits(s: gl.tensor, loop: LoopArgs, key: TokenInfo, mod: ScoreMod, n: gl.tensor) -> gl.tensor:
    x = logits(s, mod, loop.slope, loop.query, key, True)[0]
    if not within(loop.end - 1 - n, loop.kv_range.full_from, loop.kv_range.full_to):
        first = first_key(loop.kv_range, loop.end, n, s.shape[1])
        x = gl.where(in_spans(loop.lo - first, loop.hi - first, s.shape[1]), x, float("-inf"))
    return x


@gluon.jit
def _softmax(
    s: gl.tensor,
    m: gl.tensor,
    l: gl.tensor,
    loop: LoopArgs,
    key: TokenInfo,
    mod: ScoreMod,
    n: gl.tensor,
    MODE: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """The weights of tile n, the new m and l, and the factor that rescales `o`."""
    x, decay = masked_logits(s, loop, key, mod, n), 1.0
    if MODE == TRACK_MAX:
        m_new = gl.maximum(m, gl.max(x, 1) * mod.factor)
        m, decay = m_new, gl.exp2(m - m_new)
        l *= by_row(decay, l)
    p = weights(x, mod, m[:, None])
    return dropped(p, mod, loop.query, key), m, l + thread_sums(p), decay
