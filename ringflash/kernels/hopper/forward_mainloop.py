"""The forward kernel's consumers, with two modes of online softmax.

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
)
from ringflash.kernels.common.tile_ranges import TileRange, load_spans, padded, spans_of, within
from ringflash.kernels.fp8 import TAIL, Scales
from ringflash.kernels.hopper.forward_state import (
    Outputs,
    QueryTile,
    batch_head_of,
    load_output,
    load_sums,
    pointers,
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
    to_16bit_layout,
    unhoistable_zero,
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

    q_item: gl.tensor
    kv_range: TileRange
    end: gl.tensor  # The KV tiles are the pipeline's items end - count to end - 1, last keys first.
    lo: gl.tensor
    hi: gl.tensor
    slope: gl.tensor
    query: TokenInfo
    scales: Scales  # in FP8: those of the queries, and a pointer to those of the KV head's tiles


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
def _loop_args(
    call: Call,
    pipes: Pipelines,
    mod: ScoreMod,
    scales: Scales,
    q_tile: QueryTile,
    task: Task,
    q_item: gl.tensor,
    n: gl.tensor,
) -> LoopArgs:
    """For a task whose first KV tile is item `n`."""
    BLOCK_N: gl.constexpr = pipes.k.slots.shape[3]
    rows = q_tile.first + row_numbers(BLOCK_N)[:, None]
    spans = spans_of(call.by_query, call.mask_rows, task.batch, call.n_queries)
    lo, hi = load_spans(spans, call.n_queries, rows)
    slope = slope_of(mod, batch_head_of(q_tile))
    query = query_info(mod, rows, batch_head_of(q_tile) * padded(call.n_queries))
    if scales is None:
        own = Scales(1.0, 0)
    else:
        at, exists = pointers(scales.q, q_tile, row_numbers(BLOCK_N), 0, (pipes.q.slots.shape[4] + TAIL) // 4)
        first = batch_head_of(q_tile) // call.group * (call.n_keys // BLOCK_N + 1)  # as `fp8.operands` counts
        own = Scales(gl.load(at, exists, 1.0), scales.k + first)
    return LoopArgs(q_item, task.kv_range, n + task.kv_range.count, lo, hi, slope, query, own)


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
    none = thread_sums(zeros(BLOCK_N))
    acc = Accumulators(row_sums(none, BLOCK_N), none, none.to(gl.int32), zeros(WIDTH), zeros(BLOCK_N))
    nth, n, more = 0, attempt.first_tile, True
    if WG == 1:
        _pass_turn(pipes, WG)
    while more:
        q_item = 2 * (attempt.first_task + nth) + WG
        wait_full(pipes.q, q_item)
        task = read_task(pipes.tasks, nth)
        more = task.kv_range.count > 0
        wait_full(pipes.k, n, more)
        s, pv = _start_matmuls(tile(pipes.q, q_item), acc.p, acc.o, pipes, n, nth > 0, WG)

        q_tile = query_tile(call, task, WG)  # The matmuls hide these loads.
        loop = _loop_args(call, pipes, mod, scales, q_tile, task, q_item, n)
        m, l = load_sums(outputs, q_tile, more & (call.has_state > 0), BLOCK_N)
        l = none + by_row(l / 4, none)
        key, scale = _key_info(loop, pipes, mod, gl.minimum(n, loop.end - 1))
        s = warpgroup_mma_wait(1, deps=[s])
        release(pipes.k, n, more)
        p, m, l, decay = _softmax(s, m, l, loop, key, scale, mod, n, TRACK_MAX)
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
        _wait_turn(pipes, WG)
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
        q = tile(pipes.q, loop.q_item + (unhoistable_zero(n) if pipes.k.slots.shape[0] == 1 else 0))
        s, pv = _start_matmuls(q, p, o, pipes, n, True, WG)
        key, scale = _key_info(loop, pipes, mod, n)
        s = warpgroup_mma_wait(1, deps=[s])
        release(pipes.k, n)
        p, m, l, decay = _softmax(s, m, l, loop, key, scale, mod, n, MODE)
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
    q: gl.shared_memory_descriptor,
    p: gl.tensor,
    o: gl.tensor,
    pipes: Pipelines,
    n: gl.tensor,
    has_v: gl.tensor,
    WG: gl.constexpr,
) -> Any:
    v = tile(pipes.v, n - 1)
    last_p = left_operand(p, v)
    _wait_turn(pipes, WG)
    s = start_matmul(q, tile(pipes.k, n).permute((1, 0)))
    wait_full(pipes.v, n - 1, has_v)
    pv = warpgroup_mma(last_p, v, o, is_async=True)
    _pass_turn(pipes, WG)
    return s, pv


@gluon.jit
def _wait_turn(pipes: Pipelines, WG: gl.constexpr) -> None:
    """With one stage there are no turns: the sooner both have read the keys, the sooner the next come."""
    if pipes.k.slots.shape[0] > 1:
        barrier_sync(PINGPONG + WG)


@gluon.jit
def _pass_turn(pipes: Pipelines, WG: gl.constexpr) -> None:
    if pipes.k.slots.shape[0] > 1:
        barrier_arrive(PINGPONG + 1 - WG)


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
    wanted, gain = gl.full([64], True, gl.int1, l.type.layout), gl.full_like(l, 1.0)
    if MAY_FREEZE:
        top = acc.top.to(gl.float32, bitcast=True)
        excess = row_sums(top.to(gl.bfloat16).to(gl.float32) - top, acc.p.shape[1])
        gain = gl.where(excess == 0, 1.0, l / (l + excess))
        bits = flags.load(l.type.layout) | gl.where((l < LARGEST_SUM) | (attempt.number > 0), 0, 1 << nth)
        flags.store(bits)
        wanted = (bits >> nth & 1) == attempt.number
    store(outputs, query_tile(call, task, WG), task.is_last, acc.m, l, o, gain, wanted, VALUE_DIM)


@gluon.jit
def _key_info(loop: LoopArgs, pipes: Pipelines, mod: ScoreMod, n: gl.tensor) -> tuple[TokenInfo, gl.tensor]:
    """Tile n's `TokenInfo`, and in FP8 the scale of its keys."""
    BLOCK_N: gl.constexpr = pipes.k.slots.shape[3]
    scale = 1.0
    if loop.scales.k.dtype.is_ptr():
        scale = gl.load(loop.scales.k + (loop.kv_range.start // BLOCK_N + loop.end - 1 - n))
    keys = first_key(loop.kv_range, loop.end, n, BLOCK_N) + column_numbers(BLOCK_N)[None, :]
    return key_info(mod, keys), scale


@gluon.jit
def _softmax(
    s: gl.tensor,
    m: gl.tensor,
    l: gl.tensor,
    loop: LoopArgs,
    key: TokenInfo,
    key_scale: gl.tensor,
    mod: ScoreMod,
    n: gl.tensor,
    MODE: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """The weights of tile n, the new m and l, and the factor that rescales `o`."""
    s, factor, decay = to_16bit_layout(s), gl.full_like(m, mod.factor), 1.0
    if loop.scales.k.dtype.is_ptr():
        if mod.prescale is None and mod.slopes is None:
            factor *= loop.scales.q * key_scale
        else:
            s *= (loop.scales.q * key_scale)[:, None]
    x = logits(s, mod, loop.slope, loop.query, key, True)[0]
    if not within(loop.end - 1 - n, loop.kv_range.full_from, loop.kv_range.full_to):
        first = first_key(loop.kv_range, loop.end, n, s.shape[1])
        x = gl.where(in_spans(loop.lo - first, loop.hi - first, s.shape[1]), x, float("-inf"))
    if MODE == TRACK_MAX:
        m_new = gl.maximum(m, gl.max(x, 1) * factor)
        m, decay = m_new, gl.exp2(m - m_new)
        l *= by_row(decay, l)
    p = gl.exp2(x * factor[:, None] - m[:, None])
    return dropped(p, mod, loop.query, key), m, l + thread_sums(p), decay
