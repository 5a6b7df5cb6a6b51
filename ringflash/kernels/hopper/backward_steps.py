"""The backward kernel's hot loops. Scores are transposed here: (keys, queries)."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ringflash.kernels.common.score_mod import (
    Shaping,
    dropped,
    key_tokens,
    logits,
    query_tokens,
    score_gradient,
    slope_of,
    weights,
)
from ringflash.kernels.common.tile_ranges import Place, Sweep, load_spans, padded, within
from ringflash.kernels.hopper.pipeline import (
    Channel,
    column_numbers,
    in_spans,
    left_operand,
    matrix,
    meet,
    mma_layout,
    pass_by,
    place_in,
    publish,
    release,
    row_numbers,
    start_product,
    tile,
    wait_drained,
    wait_filled,
    zeros,
)

TURN = gl.constexpr(10)  # named barriers 10 and 11: whose turn it is to compute P and dS
TOGETHER = gl.constexpr(8)  # a named barrier for the two warpgroups


class Job(NamedTuple):
    place: Place
    sweep: Sweep
    spans: gl.tensor
    n_queries: gl.tensor
    n_keys: gl.tensor
    heads: gl.tensor
    kv_heads: gl.tensor
    own_heads: gl.tensor
    scale: gl.tensor


class Channels(NamedTuple):
    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    loaded: gl.shared_memory_descriptor  # the barrier of both
    rows: Channel  # an item takes two slots: q, then dout
    stats: gl.shared_memory_descriptor  # lse and delta, in the same places and under the same barriers
    exchange: Channel
    dq: Any  # a Channel, unless dQ is left to another kernel


@gluon.jit
def steps_of(job: Job) -> gl.tensor:
    return job.sweep.count * job.own_heads


@gluon.jit
def step_of(job: Job, n: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The head and first row of step n."""
    tile, member = (
        n.to(gl.uint32) // job.own_heads.to(gl.uint32),
        n.to(gl.uint32) % job.own_heads.to(gl.uint32),
    )
    return job.place.head + member.to(gl.int32), job.sweep.start + tile.to(gl.int32) * 64


@gluon.jit
def batch_head_of(job: Job, head: gl.tensor) -> gl.tensor:
    return job.place.batch * job.heads + head


@gluon.jit
def _resident(memory: gl.shared_memory_descriptor, n: gl.tensor) -> gl.shared_memory_descriptor:
    """The keys or the values. n >> 30 is 0: hoisted out of the loop, their descriptors would spill."""
    return matrix(memory.index(n >> 30))


@gluon.jit
def _rows_of(
    channels: Channels, n: gl.tensor
) -> tuple[gl.shared_memory_descriptor, gl.shared_memory_descriptor]:
    """Step n's q and dout. Their slots are as wide as the wider of the two."""
    slot = 2 * place_in(channels.rows, n)
    q, dout = matrix(channels.rows.slots.index(slot)), matrix(channels.rows.slots.index(slot + 1))
    return q.slice(0, channels.k.shape[4], dim=1), dout.slice(0, channels.v.shape[4], dim=1)


@gluon.jit
def _start_scores(
    channels: Channels, n: gl.tensor, KEY: gl.constexpr, ROW: gl.constexpr, ROWS: gl.constexpr
) -> Any:
    """Step n's scores, for 64 keys from KEY on and ROWS rows from ROW on."""
    k, q = _resident(channels.k, n).slice(KEY, 64), _rows_of(channels, n)[0]
    wait_filled(channels.rows, n)
    return start_product(k, q.slice(ROW, ROWS).permute((1, 0)))


@gluon.jit
def _score_gradients(
    job: Job,
    channels: Channels,
    shaping: Shaping,
    n: gl.tensor,
    s: "Any",
    KEY: gl.constexpr,
    ROW: gl.constexpr,
    ROWS: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """P and dS of the scores that were started."""
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, mma_layout(ROWS))
    v, dout = _resident(channels.v, n).slice(KEY, 64), _rows_of(channels, n)[1]
    slot = 2 * place_in(channels.rows, n)
    dp = start_product(v, dout.slice(ROW, ROWS).permute((1, 0)))

    head, first = step_of(job, n)
    first = gl.multiple_of(first + ROW, 32)
    own, rows = job.place.first + KEY + row_numbers(ROWS)[:, None], column_numbers(ROWS)[None, :]
    batch_head = batch_head_of(job, head)
    query, key = (
        query_tokens(shaping, first + rows, batch_head * padded(job.n_queries)),
        key_tokens(shaping, own),
    )
    slope = slope_of(shaping, batch_head)
    lse = channels.stats.index(slot).slice(ROW, ROWS).load(BY_COLUMN)
    x, cap_slope = logits(warpgroup_mma_wait(1, deps=[s]), shaping, slope, query, key, True)
    p = weights(x, shaping, lse[None, :])
    if not within(n, job.sweep.full_from * job.own_heads, job.sweep.full_to * job.own_heads):
        lo, hi = load_spans(job.spans, job.n_keys, own)
        p = gl.where(in_spans(lo - first, hi - first, ROWS), p, 0.0)
    delta = channels.stats.index(slot + 1).slice(ROW, ROWS).load(BY_COLUMN)
    ds = score_gradient(p, warpgroup_mma_wait(0, deps=[dp]), delta[None, :], cap_slope, shaping, query, key)
    return dropped(p, shaping, query, key).to(v.dtype), ds.to(v.dtype)


@gluon.jit
def _half_of(x: gl.shared_memory_descriptor, HALF: gl.constexpr) -> gl.shared_memory_descriptor:
    return x.slice(x.shape[1] // 2 * HALF, x.shape[1] // 2, dim=1)


@gluon.jit
def narrow_sweep(
    job: Job, channels: Channels, shaping: Shaping, WITH_DQ: gl.constexpr, HALF: gl.constexpr
) -> Any:
    """Head sizes up to 128: a warpgroup has 64 of 128 keys, and half of dQ.

    dQ needs both warpgroups' dS, and is computed a step late. So neither waits for the other, and one's
    products run during the other's arithmetic. It is stored a step later still, behind the scores.
    """
    dk, dv, dq = zeros(channels.k.shape[4]), zeros(channels.v.shape[4]), zeros(channels.k.shape[4] // 2)
    TURNS: gl.constexpr = channels.rows.slots.shape[4] == 64  # 10% faster at 64, and slower at 128
    if TURNS and HALF == 1:
        pass_by(TURN)
    for n in range(steps_of(job)):
        s = _start_scores(channels, n, 64 * HALF, 0, 64)
        if WITH_DQ:
            _store_dq(channels, dq, n - 2, HALF)
        if TURNS:
            meet(TURN + HALF)
        p, ds = _score_gradients(job, channels, shaping, n, s, 64 * HALF, 0, 64)
        if TURNS:
            pass_by(TURN + 1 - HALF)
        q, dout = _rows_of(channels, n)
        p, ds_operand = left_operand(p, dout), left_operand(ds, q)
        dv_sum = warpgroup_mma(p, dout, dv, is_async=True)
        if WITH_DQ:
            wait_filled(channels.exchange, n - 1, n > 0)  # Then both have also finished reading step n - 2.
            channels.exchange.slots.index(n & 1).slice(64 * HALF, 64).store(ds)
            dq_sum = _start_dq(channels, n - 1, HALF)
        dk_sum = warpgroup_mma(ds_operand, q, dk, is_async=True)
        if WITH_DQ:
            dv, dk, dq, p, ds_operand = warpgroup_mma_wait(0, deps=[dv_sum, dk_sum, dq_sum, p, ds_operand])
            _publish_dq(channels, n - 2, HALF)
            publish(channels.exchange, n)  # It shares dQ's fence: one takes hundreds of cycles.
        else:
            dv, dk, p, ds_operand = warpgroup_mma_wait(0, deps=[dv_sum, dk_sum, p, ds_operand])
        release(channels.rows, n)
    if TURNS and HALF == 0:
        meet(TURN)
    if WITH_DQ:
        last = steps_of(job) - 1
        wait_filled(channels.exchange, last)
        dq_sum = _start_dq(channels, last, HALF)
        _store_dq(channels, dq, last - 1, HALF)
        _publish_dq(channels, last - 1, HALF)
        _store_dq(channels, warpgroup_mma_wait(0, deps=[dq_sum]), last, HALF)
        _publish_dq(channels, last, HALF)
    return dk, dv


@gluon.jit
def _start_dq(channels: Channels, n: gl.tensor, HALF: gl.constexpr) -> Any:
    """Half of step n's dQ: 64 of 128 dims, or else 32 of the rows.

    It is transposed, so that storing it meets no bank conflicts. Before step 0 it is garbage, and unused.
    """
    k, ds = _resident(channels.k, n + 1), channels.exchange.slots.index(n & 1)
    if k.shape[1] == 128:
        return start_product(_half_of(k, HALF).permute((1, 0)), ds)
    else:
        return start_product(k.permute((1, 0)), _half_of(ds, HALF))


@gluon.jit
def _store_dq(channels: Channels, dq: gl.tensor, n: gl.tensor, HALF: gl.constexpr) -> None:
    wait_drained(channels.dq, 2 * n + HALF, n >= 0)
    tile(channels.dq, 2 * n + HALF).store(dq.permute((1, 0)))


@gluon.jit
def _publish_dq(channels: Channels, n: gl.tensor, HALF: gl.constexpr) -> None:
    fence_async_shared()
    publish(channels.dq, 2 * n + HALF, n >= 0)


@gluon.jit
def wide_sweep(
    job: Job, channels: Channels, shaping: Shaping, WITH_DQ: gl.constexpr, HALF: gl.constexpr
) -> Any:
    """Larger heads: both warpgroups share 64 keys. Each scores half the rows, and sums half the columns.

    No shared memory is left for dQ, so it leaves from where the step's q and dout were.
    """
    dk, dv = zeros(channels.k.shape[4] // 2), zeros(channels.v.shape[4] // 2)
    for n in range(steps_of(job)):
        s = _start_scores(channels, n, 0, 32 * HALF, 32)
        p, ds = _score_gradients(job, channels, shaping, n, s, 0, 32 * HALF, 32)
        q, dout = _rows_of(channels, n)
        whole_p, whole_ds = (
            channels.exchange.slots.index((n & 1) * 2),
            channels.exchange.slots.index((n & 1) * 2 + 1),
        )
        _half_of(whole_p, HALF).store(p)
        _half_of(whole_ds, HALF).store(ds)
        fence_async_shared()
        meet(TOGETHER)
        dv_sum = warpgroup_mma(whole_p, _half_of(dout, HALF), dv, is_async=True)
        dk_sum = warpgroup_mma(whole_ds, _half_of(q, HALF), dk, is_async=True)
        if WITH_DQ:
            dq = start_product(whole_ds.permute((1, 0)), _half_of(_resident(channels.k, n), HALF))
            dv, dk, dq = warpgroup_mma_wait(0, deps=[dv_sum, dk_sum, dq])
            meet(TOGETHER)
            tile(channels.dq, n).slice(dq.shape[1] * HALF, dq.shape[1], dim=1).store(dq)
            fence_async_shared()
            publish(channels.dq, n)
        else:
            dv, dk = warpgroup_mma_wait(0, deps=[dv_sum, dk_sum])
            release(channels.rows, n)
    return dk, dv
