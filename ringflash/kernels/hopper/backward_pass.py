"""Backward: a program keeps a tile of keys, sums their dK and dV in registers, and adds to dQ in memory.

One warp loads the queries, two warpgroups compute, and a fourth warp sends dQ's shares off. Their
order varies from run to run, so a deterministic call leaves dQ to the portable kernel.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ringflash.kernels.common.launcher import Launcher
from ringflash.kernels.common.score_mod import Shaping
from ringflash.kernels.common.tile_ranges import key_grid, padded, place_of, spans_of, sweep_of
from ringflash.kernels.contract import AttentionParams, Gradients, Keys, Queries
from ringflash.kernels.hopper.backward_steps import (
    Channels,
    Job,
    batch_head_of,
    narrow_sweep,
    step_of,
    steps_of,
    wide_sweep,
)
from ringflash.kernels.hopper.dialect import add_to_global, copy_to_shared, described, reinterpret
from ringflash.kernels.hopper.pipeline import (
    Channel,
    add_rows,
    barriers,
    channel,
    expect,
    place_in,
    release,
    slots_for,
    tiles_of,
    wait_filled,
    width_of,
)
from ringflash.kernels.portable.backward_pass import add_dq


def backward(
    queries: Queries, keys: Keys, params: AttentionParams, dout: Tensor, stats: Tensor, sums: Gradients
) -> None:
    q, (_, n_keys, kv_heads, value_dim) = queries.q, keys.v.shape
    _, n_queries, heads, dim = q.shape
    width = max(width_of(q), width_of(keys.v))
    own = 64 if width > 128 else 128
    grid = key_grid(q, keys, own, params.deterministic)
    _launch(
        grid.programs,
        *(tiles_of(x, 64, width) for x in (q, dout)),
        *(tiles_of(x, own) for x in (keys.k, keys.v)),
        described(stats, (stats.numel(),), (1,), (64,)),
        tiles_of(sums.dq, 64, width) if width > 128 else tiles_of(sums.dq, width_of(q) // 2, 64),
        sums,
        Shaping.of(params, queries, keys),
        params.scale,
        keys.mask.by_key,
        keys.mask.by_key.shape[0],
        n_queries,
        n_keys,
        heads,
        heads // kv_heads,
        grid.own_heads,
        grid.abreast,
        dim,
        value_dim,
        not params.deterministic,
    )
    if params.deterministic:
        add_dq(queries, keys, params, dout, stats, sums.dq, hardware_tanh=True)


@gluon.jit(do_not_specialize=["mask_rows", "n_queries", "n_keys", "heads", "group", "own_heads", "abreast"])
def backward_kernel(
    Q: tma.tensor_descriptor,
    DOut: tma.tensor_descriptor,
    K: tma.tensor_descriptor,
    V: tma.tensor_descriptor,
    Stats: tma.tensor_descriptor,
    DQ: tma.tensor_descriptor,
    sums: Gradients,
    shaping: Shaping,
    scale: gl.tensor,
    by_key: gl.tensor,
    mask_rows: gl.tensor,
    n_queries: gl.tensor,
    n_keys: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    own_heads: gl.tensor,
    abreast: gl.tensor,
    DIM: gl.constexpr,
    VALUE_DIM: gl.constexpr,
    WITH_DQ: gl.constexpr,
) -> None:
    OWN: gl.constexpr = K.block_type.shape[2]
    place = place_of(n_keys, heads, group, own_heads, abreast, OWN, False)
    spans = spans_of(by_key, mask_rows, place.batch, n_keys)
    sweep = sweep_of(spans, n_keys, place.first, OWN, 64, 64)
    if sweep.count == 0:
        return

    job = Job(place, sweep, spans, n_queries, n_keys, heads, heads // group, own_heads, scale)
    rows = channel(slots_for(Q, 4), 2, 1, 1 if OWN == 64 and WITH_DQ else 2)
    # Where the warpgroups hand each other dS. In a wide sweep each writes 32 columns, of P too.
    exchange = gl.allocate_shared_memory(
        Q.dtype, [256 // OWN, OWN, 64], gl.NVMMASharedLayout(OWN, 16, rank=2)
    )
    # No barrier may go unused: Triton would reuse its memory without invalidating it.
    exchanged = barriers(2, 2) if OWN == 128 and WITH_DQ else None
    if not WITH_DQ:
        dq = None
    elif OWN == 128:
        dq = channel(slots_for(DQ, 4), 4, 1, 1)
    else:
        staged = reinterpret(rows.slots, gl.float32, [2] + DQ.block_type.shape, DQ.layout)  # noqa: RUF005
        dq = Channel(staged, barriers(2, 2), None)
    stats = gl.allocate_shared_memory(gl.float32, [4, 64], Stats.layout)
    channels = Channels(
        slots_for(K, 1), slots_for(V, 1), barriers(1, 1), rows, stats, Channel(exchange, exchanged, None), dq
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (_differentiate, (job, channels, sums, shaping, DIM, VALUE_DIM, WITH_DQ, gl.constexpr(0))),
            (_differentiate, (job, channels, sums, shaping, DIM, VALUE_DIM, WITH_DQ, gl.constexpr(1))),
            (_load, (job, channels, (Q, DOut, K, V, Stats))),
            (_send_dq, (job, channels, DQ, WITH_DQ)),
        ],
        [4, 1, 1],
        [240, 24, 24],
    )


_launch = Launcher(backward_kernel, num_warps=4, enable_fp_fusion=True)


@gluon.jit
def _load(job: Job, channels: Channels, sources: gl.tuple) -> None:
    Q, DOut, K, V, Stats = sources
    batch, _, kv_head, first = job.place
    mbarrier.expect(channels.loaded.index(0), K.block_type.nbytes + V.block_type.nbytes)
    copy_to_shared(K, [batch, kv_head, first, 0], channels.loaded.index(0), channels.k.index(0))
    copy_to_shared(V, [batch, kv_head, first, 0], channels.loaded.index(0), channels.v.index(0))
    for n in range(steps_of(job)):
        head, row = step_of(job, n)
        filled = expect(channels.rows, n, 2 * (Q.block_type.nbytes + Stats.block_type.nbytes))
        for i in gl.static_range(2):
            slot, at = (
                2 * place_in(channels.rows, n) + i,
                (2 * batch_head_of(job, head) + i) * padded(job.n_queries),
            )
            copy_to_shared(DOut if i else Q, [batch, head, row, 0], filled, channels.rows.slots.index(slot))
            copy_to_shared(Stats, [at + row], filled, channels.stats.index(slot))


@gluon.jit
def _send_dq(job: Job, channels: Channels, DQ: tma.tensor_descriptor, WITH_DQ: gl.constexpr) -> None:
    """A narrow sweep gives each step's share in two halves, and a wide one whole, in its rows' place."""
    PARTS: gl.constexpr = channels.k.shape[3] // 64
    if WITH_DQ:
        for item in range(PARTS * steps_of(job)):
            head, row = step_of(job, item // PARTS)
            wait_filled(channels.dq, item)
            if DQ.block_type.shape[2] == 32:
                at = [job.place.batch, head, row + item % PARTS * 32, 0]
            else:
                at = [job.place.batch, head, row, item % PARTS * 64]
            add_to_global(DQ, at, channels.dq.slots.index(place_in(channels.dq, item)))
            tma.store_wait(0)
            release(channels.dq if PARTS == 2 else channels.rows, item)


@gluon.jit
def _differentiate(
    job: Job,
    channels: Channels,
    sums: Gradients,
    shaping: Shaping,
    DIM: gl.constexpr,
    VALUE_DIM: gl.constexpr,
    WITH_DQ: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    mbarrier.wait(channels.loaded.index(0), 0)
    if channels.k.shape[3] == 128:
        dk, dv = narrow_sweep(job, channels, shaping, WITH_DQ, HALF)
        _add(sums.dk, dk * job.scale, job, 64 * HALF, 0, DIM)
        _add(sums.dv, dv, job, 64 * HALF, 0, VALUE_DIM)
    else:
        dk, dv = wide_sweep(job, channels, shaping, WITH_DQ, HALF)
        _add(sums.dk, dk * job.scale, job, 0, dk.shape[1] * HALF, DIM)
        _add(sums.dv, dv, job, 0, dv.shape[1] * HALF, VALUE_DIM)


@gluon.jit
def _add(
    total: gl.tensor, x: gl.tensor, job: Job, ROW: gl.constexpr, COLUMN: gl.constexpr, DIM: gl.constexpr
) -> None:
    """Add `x` to this program's tile of dK or dV, from (ROW, COLUMN) on."""
    first = job.place.first + ROW
    total += ((job.place.batch.to(gl.int64) * job.n_keys + first) * job.kv_heads + job.place.kv_head) * DIM
    add_rows(total + COLUMN, x, job.n_keys - first, job.kv_heads * DIM, DIM - COLUMN)
