"""Forward: one warp loads keys and values for two warpgroups, which take turns on the tensor cores.

A program keeps 128 queries, of one head after another, and sweeps their keys from the last to the first.

bfloat16 has fp32's range, so once every row has a real score, the running maximum is held. If a row's
sum then grows too large, the row is not stored, and the program sweeps again without holding.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ringflash.kernels import fp8
from ringflash.kernels.common.launcher import Launcher
from ringflash.kernels.common.operands import early_tiles, ends
from ringflash.kernels.common.score_mod import Shaping, query_tokens, slope_of
from ringflash.kernels.common.tile_ranges import (
    Place,
    Sweep,
    heads_per_program,
    is_early,
    load_spans,
    padded,
    place_of,
    query_grid,
    spans_of,
    sweep_of,
)
from ringflash.kernels.contract import AttentionParams, Keys, Queries, Result, State
from ringflash.kernels.hopper.forward_fp8 import sweep_fp8
from ringflash.kernels.hopper.forward_state import (
    Memory,
    Tile,
    batch_head_of,
    load_state,
    pointers,
    store_result,
    store_state,
)
from ringflash.kernels.hopper.forward_steps import (
    HOLD,
    TRACK,
    TURN,
    Channels,
    Rows,
    continue_sweep,
    end_sweep,
    first_key,
    start_sweep,
)
from ringflash.kernels.hopper.pipeline import (
    channel,
    fetch,
    meet,
    pass_by,
    row_numbers,
    slots_for,
    tile,
    tiles_of,
    wait_filled,
    width_of,
)

LARGEST_SUM = gl.constexpr(2.0**64)


def forward(
    queries: Queries, keys: Keys, params: AttentionParams, before: State | None, after: State | Result
) -> None:
    q, k, v, scales = queries.q, keys.k, keys.v, None
    (batch, n_queries, heads, _), (_, n_keys, kv_heads, _) = q.shape, k.shape
    state, result = ends(queries, before, after)
    value_dim = after[2 if isinstance(after, State) else 0].shape[3]
    if params.fp8:
        step = 128
        q, k, v, scales = fp8.operands(q, k, v, step)
        values = tiles_of(v, v.shape[1], step)
    else:
        step = 64 if max(width_of(q), width_of(v)) > 128 else 128
        values = tiles_of(v, step)
    own_heads = heads_per_program(heads, batch * heads * -(-n_queries // 128))
    grid = query_grid(q, k, 128, own_heads)
    _launch(
        grid.programs,
        tiles_of(q, 64),
        tiles_of(k, step),
        values,
        Memory(*state, *result, params.sinks),
        Shaping.of(params, queries, keys),
        scales,
        *early_tiles(queries, keys),
        keys.mask.by_query,
        keys.mask.by_query.shape[0],
        n_queries,
        n_keys,
        heads,
        heads // kv_heads,
        grid.own_heads,
        grid.abreast,
        int(before is not None),
        int(isinstance(after, Result)),
        value_dim,
    )


class Job(NamedTuple):
    place: Place
    sweep: Sweep
    spans: gl.tensor
    n_queries: gl.tensor
    n_keys: gl.tensor
    heads: gl.tensor
    group: gl.tensor
    own_heads: gl.tensor
    resume: gl.tensor
    finish: gl.tensor


_SIZES = ["mask_rows", "n_queries", "n_keys", "heads", "group", "own_heads", "abreast"]


@gluon.jit(do_not_specialize=[*_SIZES, "has_early", "resume", "finish"])
def forward_kernel(
    Q: tma.tensor_descriptor,
    K: tma.tensor_descriptor,
    V: tma.tensor_descriptor,
    memory: Memory,
    shaping: Shaping,
    scales: fp8.Scales,
    early_table: gl.tensor,
    has_early: gl.tensor,
    by_query: gl.tensor,
    mask_rows: gl.tensor,
    n_queries: gl.tensor,
    n_keys: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    own_heads: gl.tensor,
    abreast: gl.tensor,
    resume: gl.tensor,
    finish: gl.tensor,
    VALUE_DIM: gl.constexpr,
) -> None:
    STEP: gl.constexpr = K.block_type.shape[2]
    HOLDS: gl.constexpr = Q.dtype == gl.bfloat16 and shaping.slopes is None  # ALiBi's scores may keep rising
    place = place_of(n_queries, heads, group, own_heads, abreast, 128, True)
    spans = spans_of(by_query, mask_rows, place.batch, n_queries)
    sweep = sweep_of(spans, n_queries, place.first, 128, STEP, 2 if scales is None else STEP)
    early = is_early(early_table, has_early, place.first)
    finish |= early
    if (sweep.count == 0) & (resume > finish) | (resume & early > 0):
        return
    sweep = Sweep(sweep.start, gl.maximum(sweep.count, 1), sweep.full_from, sweep.full_to)
    job = Job(place, sweep, spans, n_queries, n_keys, heads, group, own_heads, resume, finish)

    DEPTH: gl.constexpr = 4 if scales is not None and K.block_type.nbytes <= 16384 else 2
    keys, values = channel(slots_for(K, DEPTH), DEPTH, 1, 2), channel(slots_for(V, DEPTH), DEPTH, 1, 2)
    channels = Channels(channel(slots_for(Q, 2), 2, 1, 1), keys, values)
    ROWS: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    none = gl.zeros([128], gl.int32, ROWS)  # for each row, one bit a head
    overflowed = gl.allocate_shared_memory(gl.int32, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]), none)
    fence_async_shared()
    attempt = 0
    while attempt < 2:
        shared = (job, channels, memory, shaping, scales, overflowed, attempt)
        gl.warp_specialize(
            [
                (_attend, (shared, gl.constexpr(HOLDS), VALUE_DIM, gl.constexpr(0))),
                (_attend, (shared, gl.constexpr(HOLDS), VALUE_DIM, gl.constexpr(1))),
                (_load, (job, channels, attempt, Q, K, V)),
            ],
            [4, 1],
            [240, 24],
        )
        attempt += gl.where(gl.max(overflowed.load(ROWS), 0) > 0, 1, 2) if HOLDS else 2


_launch = Launcher(forward_kernel, num_warps=4, enable_fp_fusion=True)


@gluon.jit
def _load(
    job: Job,
    channels: Channels,
    attempt: gl.tensor,
    Q: tma.tensor_descriptor,
    K: tma.tensor_descriptor,
    V: tma.tensor_descriptor,
) -> None:
    batch, head, _, first = job.place
    for task in range(attempt * job.own_heads, (attempt + 1) * job.own_heads):
        begin, end, kv_head = task * job.sweep.count, (task + 1) * job.sweep.count, head // job.group
        for n in range(begin, end):
            key = first_key(job.sweep, end, n, K.block_type.shape[2])
            fetch(channels.k, n, K, [batch, kv_head, key, 0])
            if n == begin:
                for half in gl.static_range(2):
                    fetch(channels.q, 2 * task + half, Q, [batch, head, first + 64 * half, 0])
            if V.dtype == gl.float8e4nv:
                fetch(channels.v, n, V, [batch, kv_head, 0, key])
            else:
                fetch(channels.v, n, V, [batch, kv_head, key, 0])
        head += 1


@gluon.jit
def _attend(shared: gl.tuple, HOLDS: gl.constexpr, VALUE_DIM: gl.constexpr, HALF: gl.constexpr) -> None:
    """One warpgroup's 64 queries."""
    job, channels, memory, shaping, scales, overflowed, attempt = shared
    STEP: gl.constexpr = channels.k.slots.shape[3]
    WIDTH: gl.constexpr = channels.v.slots.shape[4 if scales is None else 3]
    if HALF == 1:
        pass_by(TURN)
    for member in range(job.own_heads):
        task = attempt * job.own_heads + member
        own = Tile(
            job.place.batch, job.place.head + member, job.place.first + 64 * HALF, job.heads, job.n_queries
        )
        rows = _rows(job, channels, shaping, own, task, HALF)
        m, l, o = load_state(memory, own, job.resume, STEP, WIDTH, VALUE_DIM)
        wait_filled(channels.q, 2 * task + HALF)
        if scales is None:
            m, l, o = _sweep(m, l, o, rows, channels, shaping, attempt, HOLDS, HALF)
        else:
            m, l, o = sweep_fp8(m, l, o, rows, channels, shaping, _scales(job, channels, scales, own), HALF)

        wanted = gl.full([64], True, gl.int1, l.type.layout)
        if HOLDS:
            wanted = _settle(overflowed.slice(64 * HALF, 64), l, attempt, member)
        if job.finish > 0:
            store_result(memory, own, m, l, o, VALUE_DIM)
        else:
            store_state(memory, own, m, l, o, wanted, VALUE_DIM)
    if HALF == 0:
        meet(TURN)


@gluon.jit
def _rows(
    job: Job,
    channels: Channels,
    shaping: Shaping,
    own: Tile,
    task: gl.tensor,
    HALF: gl.constexpr,
) -> Rows:
    STEP: gl.constexpr = channels.k.slots.shape[3]
    rows = own.first + row_numbers(STEP)[:, None]
    lo, hi = load_spans(job.spans, job.n_queries, rows)
    slope = slope_of(shaping, batch_head_of(own))
    query = query_tokens(shaping, rows, batch_head_of(own) * padded(job.n_queries))
    return Rows(tile(channels.q, HALF), job.sweep, (task + 1) * job.sweep.count, lo, hi, slope, query)


@gluon.jit
def _scales(job: Job, channels: Channels, scales: fp8.Scales, own: Tile) -> fp8.Scales:
    """The scales of these queries, and where those of their key head's tiles start."""
    STEP: gl.constexpr = channels.k.slots.shape[3]
    at, exists = pointers(scales.q, own, row_numbers(STEP), 0, (channels.q.slots.shape[4] + fp8.TAIL) // 4)
    first = batch_head_of(own) // job.group * (job.n_keys // STEP + 1)  # One more tile follows the last key.
    return fp8.Scales(gl.load(at, exists, 1.0), scales.k + first, scales.v + first)


@gluon.jit
def _sweep(
    m: gl.tensor,
    l: gl.tensor,
    o: gl.tensor,
    rows: Rows,
    channels: Channels,
    shaping: Shaping,
    attempt: gl.tensor,
    HOLDS: gl.constexpr,
    HALF: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    sums, held = start_sweep(m, l, o, rows, channels, shaping), rows.end
    if HOLDS:
        # Each row's last key lies in or above the first tile that every row reaches.
        held -= gl.where(attempt == 0, gl.maximum(rows.sweep.full_to - 1, 0), 0)
    sums = continue_sweep(sums, rows, channels, shaping, rows.end - rows.sweep.count + 1, held, TRACK, HALF)
    if HOLDS:
        sums = continue_sweep(sums, rows, channels, shaping, held, rows.end, HOLD, HALF)
    return sums.m, sums.l, end_sweep(sums, rows, channels, HALF)


@gluon.jit
def _settle(
    flags: gl.shared_memory_descriptor, l: gl.tensor, attempt: gl.tensor, member: gl.tensor
) -> gl.tensor:
    """The rows to store: at first those in range, and in a second attempt the others."""
    bits = flags.load(l.type.layout)
    bits |= gl.where((l < LARGEST_SUM) | (attempt > 0), 0, 1 << member)
    flags.store(bits)
    return (bits >> member & 1) == attempt
