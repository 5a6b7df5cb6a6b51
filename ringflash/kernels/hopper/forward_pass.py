"""Forward: one warp loads keys and values for two warpgroups, which take turns on the tensor cores.

A program keeps 128 queries and sweeps their keys from the last to the first.

Softmax needs some reference score m, not the largest. bfloat16 has fp32's range, so once every row
has a real score, m is left alone, which spares the loop a third of its instructions. A row whose sum
then grows too large is flagged and not stored, and a second launch redoes it with a running maximum.
"""

from typing import Any, NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ringflash.kernels.contract import Keys, Queries, Result, Scoring, State
from ringflash.kernels.hopper.pipeline import (
    Channel,
    by_row,
    channel,
    column_numbers,
    fetch,
    left_operand,
    meet,
    pass_by,
    release,
    row_numbers,
    start_product,
    tile,
    tiles_of,
    wait_filled,
    width_of,
)
from ringflash.kernels.operands import ends
from ringflash.kernels.scores import (
    LOWEST,
    Shaping,
    Token,
    dropped,
    finished,
    key_tokens,
    logits,
    query_tokens,
    slope_of,
    weights,
)
from ringflash.kernels.sweeps import (
    Place,
    Sweep,
    load_spans,
    padded,
    query_place,
    spans_of,
    sweep_of,
    within,
)

TURN = gl.constexpr(8)  # named barriers 8 and 9: whose turn it is to start products
TRACK, HOLD, REDO = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)  # what a launch does about m
LARGEST_SUM = gl.constexpr(2.0**64)
FEWEST_KEYS_TO_HOLD = 8192  # below this, the second launch costs more than holding m saves


def forward(
    queries: Queries, keys: Keys, scoring: Scoring, before: State | None, after: State | Result
) -> None:
    q, (_, n_keys, kv_heads, value_dim) = queries.q, keys.v.shape
    batch, n_queries, heads, _ = q.shape
    step = 64 if max(width_of(q), width_of(keys.v)) > 128 else 128
    state, result = ends(q, before, after)
    # ALiBi can raise the scores without bound along a sweep.
    hold = q.dtype == torch.bfloat16 and scoring.slopes is None and n_keys >= FEWEST_KEYS_TO_HOLD
    arguments = (
        tiles_of(q, 64),
        tiles_of(keys.k, step),
        tiles_of(keys.v, step),
        Memory(*state, *result, torch.empty_like(result.lse) if hold else result.lse, scoring.sinks),
        Shaping.of(scoring, queries, keys),
        keys.mask.by_query,
        len(keys.mask.by_query),
        n_queries,
        heads,
        heads // kv_heads,
        int(before is not None),
        int(isinstance(after, Result)),
    )
    launch = forward_kernel[(batch * heads * triton.cdiv(n_queries, 128),)]
    for mode in (HOLD, REDO) if hold else (TRACK,):
        launch(*arguments, mode.value, VALUE_DIM=value_dim, num_warps=4, enable_fp_fusion=True)


class Memory(NamedTuple):
    m: Any
    l: Any
    o: Any
    out: Any
    lse: Any
    overflowed: Any  # like lse: 1 for the rows to redo
    sinks: Any


class Job(NamedTuple):
    place: Place
    sweep: Sweep
    spans: gl.tensor
    n_queries: gl.tensor
    heads: gl.tensor
    resume: gl.tensor
    finish: gl.tensor
    mode: gl.tensor


class Channels(NamedTuple):
    q: Channel
    k: Channel
    v: Channel


class Rows(NamedTuple):
    """What stays the same along a warpgroup's sweep."""

    q: gl.shared_memory_descriptor
    lo: gl.tensor
    hi: gl.tensor
    slope: gl.tensor
    query: Token


@gluon.jit(do_not_specialize=["mask_rows", "n_queries", "heads", "group", "resume", "finish", "mode"])
def forward_kernel(
    Q: tma.tensor_descriptor,
    K: tma.tensor_descriptor,
    V: tma.tensor_descriptor,
    memory: Memory,
    shaping: Shaping,
    by_query: gl.tensor,
    mask_rows: gl.tensor,
    n_queries: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    resume: gl.tensor,
    finish: gl.tensor,
    mode: gl.tensor,
    VALUE_DIM: gl.constexpr,
) -> None:
    place = query_place(n_queries, heads, group, 128)
    spans = spans_of(by_query, mask_rows, place.batch, n_queries)
    sweep = sweep_of(spans, n_queries, place.first, 128, K.block_type.shape[2], 2)
    if (sweep.count == 0) & (resume > finish):
        return
    sweep = Sweep(sweep.start, gl.maximum(sweep.count, 1), sweep.full_from, sweep.full_to)
    job = Job(place, sweep, spans, n_queries, heads, resume, finish, mode)
    if not _is_wanted(job, memory):
        return

    channels = Channels(channel(Q, 1), channel(K, 2), channel(V, 2))
    fence_async_shared()
    gl.warp_specialize(
        [
            (_attend, (job, channels, memory, shaping, VALUE_DIM, gl.constexpr(0))),
            (_attend, (job, channels, memory, shaping, VALUE_DIM, gl.constexpr(1))),
            (_load, (job, channels, Q, K, V)),
        ],
        [4, 1],
        [240, 24],
    )


@gluon.jit
def _is_wanted(job: Job, memory: Memory) -> gl.tensor:
    wanted = job.mode != REDO
    if job.mode == REDO:
        rows = job.place.first + gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        flags = memory.overflowed + _batch_head(job) * job.n_queries + rows
        wanted = gl.max(gl.load(flags, rows < job.n_queries, 0.0), 0) > 0
    return wanted


@gluon.jit
def _batch_head(job: Job) -> gl.tensor:
    return job.place.batch.to(gl.int64) * job.heads + job.place.head


@gluon.jit
def _first_key(sweep: Sweep, n: gl.tensor, STEP: gl.constexpr) -> gl.tensor:
    return gl.multiple_of(sweep.start + (sweep.count - 1 - n) * STEP, 2)


@gluon.jit
def _load(job: Job, channels: Channels, Q: tma.tensor_descriptor, K: tma.tensor_descriptor, V: tma.tensor_descriptor) -> None:
    batch, head, kv_head, first = job.place
    for half in gl.static_range(2):
        fetch(channels.q, half, Q, [batch, head, first + 64 * half, 0])
    for n in range(job.sweep.count):
        key = _first_key(job.sweep, n, K.block_type.shape[2])
        fetch(channels.k, n, K, [batch, kv_head, key, 0])
        fetch(channels.v, n, V, [batch, kv_head, key, 0])


@gluon.jit
def _attend(
    job: Job, channels: Channels, memory: Memory, shaping: Shaping, VALUE_DIM: gl.constexpr, HALF: gl.constexpr
) -> None:
    """One warpgroup's 64 queries."""
    STEP: gl.constexpr = channels.v.slots.shape[3]
    WIDTH: gl.constexpr = channels.v.slots.shape[4]
    sweep = job.sweep
    own = job.place.first + 64 * HALF + row_numbers(STEP)
    lo, hi = load_spans(job.spans, job.n_queries, own[:, None])
    query = query_tokens(shaping, own[:, None], _batch_head(job) * padded(job.n_queries))
    rows = Rows(tile(channels.q, HALF), lo, hi, slope_of(shaping, _batch_head(job)), query)
    m, l, o = _load_state(job, memory, own, WIDTH, VALUE_DIM)

    if HALF == 1:
        pass_by(TURN)
    wait_filled(channels.q, HALF)
    wait_filled(channels.k, 0)
    s = warpgroup_mma_wait(0, deps=[start_product(rows.q, tile(channels.k, 0).permute((1, 0)))])
    release(channels.k, 0)
    key = key_tokens(shaping, _first_key(sweep, 0, STEP) + column_numbers(STEP)[None, :])
    p, m, l, decay = _softmax(s, m, l, rows, key, sweep, 0, shaping, True)
    wait_filled(channels.k, 1, sweep.count > 1)
    state = (m, l, o * by_row(decay, WIDTH), p)

    # Each row's last key lies in or above the first tile that every row reaches.
    settled = gl.minimum(sweep.count - sweep.full_to + 1, sweep.count)
    held_from = gl.where(job.mode == HOLD, settled, sweep.count)
    state = _sweep(state, rows, channels, sweep, 1, held_from, shaping, True, HALF)
    if rows.q.dtype == gl.bfloat16 and shaping.slopes is None:
        state = _sweep(state, rows, channels, sweep, held_from, sweep.count, shaping, False, HALF)
    m, l, o, p = state

    v = tile(channels.v, sweep.count - 1)
    p = left_operand(p, v)
    wait_filled(channels.v, sweep.count - 1)
    o, p = warpgroup_mma_wait(0, deps=[warpgroup_mma(p, v, o, is_async=True), p])
    if HALF == 0:
        meet(TURN)
    _store(job, memory, shaping, job.place.first + 64 * HALF, m, l, o, VALUE_DIM)


@gluon.jit
def _sweep(
    state: gl.tuple,
    rows: Rows,
    channels: Channels,
    sweep: Sweep,
    begin: gl.tensor,
    end: gl.tensor,
    shaping: Shaping,
    TRACKING: gl.constexpr,
    HALF: gl.constexpr,
) -> Any:
    """Tile n's scores and softmax overlap tile n - 1's product with the values."""
    STEP: gl.constexpr = channels.v.slots.shape[3]
    m, l, o, p = state  # p stays fp32 between tiles: carried as 16 bits, it costs 64 instructions more
    for n in range(begin, end):
        v = tile(channels.v, n - 1)
        last_p = left_operand(p, v)
        meet(TURN + HALF)
        s = start_product(rows.q, tile(channels.k, n).permute((1, 0)))
        wait_filled(channels.v, n - 1)
        pv = warpgroup_mma(last_p, v, o, is_async=True)
        pass_by(TURN + 1 - HALF)
        key = key_tokens(shaping, _first_key(sweep, n, STEP) + column_numbers(STEP)[None, :])
        s = warpgroup_mma_wait(1, deps=[s])
        release(channels.k, n)
        p, m, l, decay = _softmax(s, m, l, rows, key, sweep, n, shaping, TRACKING)
        wait_filled(channels.k, n + 1, n + 1 < sweep.count)  # its branch keeps the next wait below the softmax
        o, last_p = warpgroup_mma_wait(0, deps=[pv, last_p])
        release(channels.v, n - 1)
        if TRACKING:
            o *= by_row(decay, o.shape[1])
    return m, l, o, p


@gluon.jit
def _softmax(
    s: gl.tensor,
    m: gl.tensor,
    l: gl.tensor,
    rows: Rows,
    key: Token,
    sweep: Sweep,
    n: gl.tensor,
    shaping: Shaping,
    TRACKING: gl.constexpr,
) -> Any:
    """The weights of the sweep's nth tile, the new m and l, and the factor on what came before."""
    STEP: gl.constexpr = s.shape[1]
    x = logits(s, shaping, rows.slope, rows.query, key, True)[0]
    if not within(sweep.count - 1 - n, sweep.full_from, sweep.full_to):
        first = _first_key(sweep, n, STEP)
        x = gl.where(within(column_numbers(STEP)[None, :], rows.lo - first, rows.hi - first), x, float("-inf"))
    decay = 1.0
    if TRACKING:
        m_new = gl.maximum(m, gl.max(x, 1) * shaping.factor)
        m, decay = m_new, gl.exp2(m - m_new)
    p = weights(x, shaping, m[:, None])
    return dropped(p, shaping, rows.query, key), m, l * decay + gl.sum(p, 1), decay


@gluon.jit
def _offsets(job: Job, rows: gl.tensor, dims: gl.tensor, DIM: gl.constexpr) -> Any:
    """Where these rows lie in the output, and which elements exist."""
    row_at = (job.place.batch.to(gl.int64) * job.n_queries + rows) * job.heads + job.place.head
    return row_at * DIM + dims, (rows < job.n_queries) & (dims < DIM)


@gluon.jit
def _load_state(job: Job, memory: Memory, own: gl.tensor, WIDTH: gl.constexpr, DIM: gl.constexpr) -> Any:
    row_at, live = _batch_head(job) * job.n_queries + own, (own < job.n_queries) & (job.resume > 0)
    at, exists = _offsets(job, by_row(own, WIDTH), column_numbers(WIDTH)[None, :], DIM)
    m, l = gl.load(memory.m + row_at, live, LOWEST), gl.load(memory.l + row_at, live, 0.0)
    return m, l, gl.load(memory.o + at, exists & (job.resume > 0), 0.0)


@gluon.jit
def _store(
    job: Job,
    memory: Memory,
    shaping: Shaping,
    first: gl.tensor,
    m: gl.tensor,
    l: gl.tensor,
    o: gl.tensor,
    DIM: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = o.shape[1]
    own = first + gl.arange(0, 64, m.type.layout)
    row_at, live = _batch_head(job) * job.n_queries + own, own < job.n_queries
    if job.mode == HOLD:
        gl.store(memory.overflowed + row_at, gl.where(l < LARGEST_SUM, 0.0, 1.0), live)
        live &= l < LARGEST_SUM
    elif job.mode == REDO:
        live &= gl.load(memory.overflowed + row_at, live, 0.0) > 0

    if job.finish > 0:
        lse, factor = finished(m, l, shaping, memory.sinks, job.place.head)
        gl.store(memory.lse + row_at, lse, live)
        LINES: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
        out = gl.convert_layout((o * by_row(factor, WIDTH)).to(memory.out.dtype.element_ty), LINES)
        rows, dims = gl.arange(0, 64, gl.SliceLayout(1, LINES)), gl.arange(0, WIDTH, gl.SliceLayout(0, LINES))
        out_at, in_out = _offsets(job, first + rows[:, None], dims[None, :], DIM)
        gl.store(memory.out + out_at, out, in_out)
    else:
        at, exists = _offsets(job, by_row(own, WIDTH), column_numbers(WIDTH)[None, :], DIM)
        gl.store(memory.m + row_at, m, live)
        gl.store(memory.l + row_at, l, live)
        gl.store(memory.o + at, o, exists & by_row(live, WIDTH))
