"""The backward kernel's hot loops. Scores are transposed here: (keys, queries)."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ringflash.kernels.hopper.pipeline import (
    Channel,
    add_rows,
    column_numbers,
    in_spans,
    left_operand,
    meet,
    mma_layout,
    publish,
    release,
    row_numbers,
    start_product,
    tile,
    wait_drained,
    wait_filled,
    zeros,
)
from ringflash.kernels.scores import (
    Shaping,
    dropped,
    key_tokens,
    logits,
    query_tokens,
    score_gradient,
    slope_of,
    weights,
)
from ringflash.kernels.sweeps import Place, Sweep, load_spans, padded, within

EXCHANGED = gl.constexpr(8)  # a named barrier: both warpgroups have written their dS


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
    q: Channel
    dout: Channel
    k: Channel
    v: Channel
    stats: gl.shared_memory_descriptor  # lse and delta for each slot of q
    exchange: gl.shared_memory_descriptor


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
def _score_gradients(
    job: Job,
    channels: Channels,
    shaping: Shaping,
    n: gl.tensor,
    KEY: gl.constexpr,
    ROW: gl.constexpr,
    ROWS: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """P and dS of step n, for 64 keys from KEY on and ROWS rows from ROW on."""
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, mma_layout(ROWS))
    # n >> 30 is 0. Hoisted out of the loop, these tiles' descriptors would spill.
    k, v = tile(channels.k, n >> 30).slice(KEY, 64), tile(channels.v, n >> 30).slice(KEY, 64)
    wait_filled(channels.q, n)
    s = start_product(k, tile(channels.q, n).slice(ROW, ROWS).permute((1, 0)))
    wait_filled(channels.dout, n)
    dp = start_product(v, tile(channels.dout, n).slice(ROW, ROWS).permute((1, 0)))

    head, first = step_of(job, n)
    first = gl.multiple_of(first + ROW, 32)
    own, rows = job.place.first + KEY + row_numbers(ROWS)[:, None], column_numbers(ROWS)[None, :]
    batch_head = batch_head_of(job, head)
    query, key = (
        query_tokens(shaping, first + rows, batch_head * padded(job.n_queries)),
        key_tokens(shaping, own),
    )
    slope = slope_of(shaping, batch_head)
    lse = channels.stats.index((n & 1) * 2).slice(ROW, ROWS).load(BY_COLUMN)
    x, cap_slope = logits(warpgroup_mma_wait(1, deps=[s]), shaping, slope, query, key, True)
    p = weights(x, shaping, lse[None, :])
    if not within(n, job.sweep.full_from * job.own_heads, job.sweep.full_to * job.own_heads):
        lo, hi = load_spans(job.spans, job.n_keys, own)
        p = gl.where(in_spans(lo - first, hi - first, ROWS), p, 0.0)
    delta = channels.stats.index((n & 1) * 2 + 1).slice(ROW, ROWS).load(BY_COLUMN)
    ds = score_gradient(p, warpgroup_mma_wait(0, deps=[dp]), delta[None, :], cap_slope, shaping, query, key)
    return dropped(p, shaping, query, key).to(k.dtype), ds.to(k.dtype)


@gluon.jit
def _half_of(x: gl.shared_memory_descriptor, HALF: gl.constexpr) -> gl.shared_memory_descriptor:
    return x.slice(x.shape[1] // 2 * HALF, x.shape[1] // 2, dim=1)


@gluon.jit
def narrow_sweep(job: Job, channels: Channels, dqs: Channel, shaping: Shaping, HALF: gl.constexpr) -> Any:
    """Head sizes up to 128: a warpgroup has 64 of 128 keys, and half of dQ's columns."""
    dk, dv = zeros(channels.k.slots.shape[4]), zeros(channels.v.slots.shape[4])
    for n in range(job.sweep.count * job.own_heads):
        p, ds = _score_gradients(job, channels, shaping, n, 64 * HALF, 0, 64)
        q, dout = tile(channels.q, n), tile(channels.dout, n)
        p = left_operand(p, dout)
        dv_sum = warpgroup_mma(p, dout, dv, is_async=True)
        if dqs is None:
            ds = left_operand(ds, q)
            dk_sum = warpgroup_mma(ds, q, dk, is_async=True)
            dv, p = warpgroup_mma_wait(1, deps=[dv_sum, p])
            release(channels.dout, n)
        else:
            whole_ds = channels.exchange.index(n & 1)
            whole_ds.slice(64 * HALF, 64).store(ds)
            fence_async_shared()
            ds = left_operand(ds, q)
            meet(EXCHANGED)
            dq = start_product(whole_ds.permute((1, 0)), _half_of(tile(channels.k, n >> 30), HALF))
            dk_sum = warpgroup_mma(ds, q, dk, is_async=True)
            wait_drained(dqs, 2 * n + HALF)
            dv, dq, p = warpgroup_mma_wait(1, deps=[dv_sum, dq, p])
            release(channels.dout, n)
            tile(dqs, HALF).store(dq)
            fence_async_shared()
            publish(dqs, HALF)
        dk, ds = warpgroup_mma_wait(0, deps=[dk_sum, ds])
        release(channels.q, n)
    return dk, dv


@gluon.jit
def wide_sweep(
    job: Job,
    channels: Channels,
    DQ: gl.tensor,
    shaping: Shaping,
    DIM: gl.constexpr,
    WITH_DQ: gl.constexpr,
    HALF: gl.constexpr,
) -> Any:
    """Larger heads: both warpgroups share 64 keys. Each scores half the rows, and sums half the columns.

    No shared memory is left to stage dQ, so it is added straight from registers.
    """
    WIDTH: gl.constexpr = channels.k.slots.shape[4] // 2
    dk, dv = zeros(WIDTH), zeros(channels.v.slots.shape[4] // 2)
    for n in range(job.sweep.count * job.own_heads):
        p, ds = _score_gradients(job, channels, shaping, n, 0, 32 * HALF, 32)
        whole_p, whole_ds = channels.exchange.index((n & 1) * 2), channels.exchange.index((n & 1) * 2 + 1)
        _half_of(whole_p, HALF).store(p)
        _half_of(whole_ds, HALF).store(ds)
        fence_async_shared()
        meet(EXCHANGED)
        if WITH_DQ:
            dq = start_product(whole_ds.permute((1, 0)), _half_of(tile(channels.k, n >> 30), HALF))
        dv_sum = warpgroup_mma(whole_p, _half_of(tile(channels.dout, n), HALF), dv, is_async=True)
        dk_sum = warpgroup_mma(whole_ds, _half_of(tile(channels.q, n), HALF), dk, is_async=True)
        if WITH_DQ:
            head, first = step_of(job, n)
            at = (
                (job.place.batch.to(gl.int64) * job.n_queries + first) * job.heads + head
            ) * DIM + WIDTH * HALF
            dq = warpgroup_mma_wait(2, deps=[dq])
            add_rows(DQ + at, dq, job.n_queries - first, job.heads * DIM, DIM - WIDTH * HALF)
        dv, dk = warpgroup_mma_wait(0, deps=[dv_sum, dk_sum])
        release(channels.dout, n)
        release(channels.q, n)
    return dk, dv
