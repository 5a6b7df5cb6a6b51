"""Backward: a program keeps a tile of keys, sums their dK and dV in registers, and adds to dQ in memory.

One warp loads the queries, two warpgroups compute, and a fourth warp sends dQ's shares off. Their
order varies from run to run, so a deterministic call leaves dQ to the portable kernel.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ringflash.kernels.contract import Gradients, Keys, Queries, Scoring
from ringflash.kernels.hopper.backward_steps import (
    Channels,
    Job,
    batch_head_of,
    narrow_sweep,
    step_of,
    wide_sweep,
)
from ringflash.kernels.hopper.dialect import add_to_global, copy_to_shared
from ringflash.kernels.hopper.pipeline import (
    Channel,
    add_rows,
    channel,
    fetch,
    release,
    slot,
    tiles_of,
    wait_drained,
    wait_filled,
    width_of,
)
from ringflash.kernels.portable.backward_pass import add_dq
from ringflash.kernels.scores import Shaping, gained
from ringflash.kernels.sweeps import key_grid, padded, place_of, spans_of, sweep_of

_STATS_LAYOUT = gl.NVMMASharedLayout(0, 32, rank=1)


def backward(
    queries: Queries, keys: Keys, scoring: Scoring, dout: Tensor, stats: Tensor, sums: Gradients
) -> None:
    q, (_, n_keys, kv_heads, value_dim) = queries.q, keys.v.shape
    _, n_queries, heads, dim = q.shape
    own = 64 if max(width_of(q), width_of(keys.v)) > 128 else 128
    grid = key_grid(q, keys, own, scoring.deterministic)
    backward_kernel[(grid.programs,)](
        *(tiles_of(x, 64) for x in (q, dout)),
        *(tiles_of(x, own) for x in (keys.k, keys.v)),
        TensorDescriptor(stats, [stats.numel()], [1], [64], _STATS_LAYOUT),
        tiles_of(sums.dq, 64, min(width_of(q) // 2, 64)),
        sums,
        Shaping.of(scoring, queries, keys),
        scoring.scale,
        keys.mask.by_key,
        len(keys.mask.by_key),
        n_queries,
        n_keys,
        heads,
        heads // kv_heads,
        grid.own_heads,
        grid.abreast,
        DIM=dim,
        VALUE_DIM=value_dim,
        WITH_DQ=not scoring.deterministic,
        num_warps=4,
        enable_fp_fusion=True,
    )
    if scoring.deterministic:
        add_dq(queries, keys, scoring, dout, stats, sums.dq, hardware_tanh=True)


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
    # Where the warpgroups hand each other dS. In a wide sweep each writes 32 columns, of P too.
    EXCHANGE: gl.constexpr = gl.NVMMASharedLayout(OWN, 16, rank=2)
    channels = Channels(
        channel(Q, 2),
        channel(DOut, 2),
        channel(K, 2, 1),
        channel(V, 2, 1),
        gl.allocate_shared_memory(gl.float32, [4, 64], Stats.layout),
        gl.allocate_shared_memory(Q.dtype, [256 // OWN, OWN, 64], EXCHANGE),
    )
    sources = (Q, DOut, K, V, Stats)
    if OWN == 128 and WITH_DQ:
        dq = channel(DQ, 1)
        fence_async_shared()
        gl.warp_specialize(
            [
                (
                    _differentiate,
                    (job, channels, dq, sums, shaping, DIM, VALUE_DIM, WITH_DQ, gl.constexpr(0)),
                ),
                (
                    _differentiate,
                    (job, channels, dq, sums, shaping, DIM, VALUE_DIM, WITH_DQ, gl.constexpr(1)),
                ),
                (_load, (job, channels, sources)),
                (_send_dq, (job, dq, DQ)),
            ],
            [4, 1, 1],
            [240, 24, 24],
        )
    else:
        fence_async_shared()
        gl.warp_specialize(
            [
                (
                    _differentiate,
                    (job, channels, None, sums, shaping, DIM, VALUE_DIM, WITH_DQ, gl.constexpr(0)),
                ),
                (
                    _differentiate,
                    (job, channels, None, sums, shaping, DIM, VALUE_DIM, WITH_DQ, gl.constexpr(1)),
                ),
                (_load, (job, channels, sources)),
            ],
            [4, 1],
            [240, 24],
        )


@gluon.jit
def _load(job: Job, channels: Channels, sources: gl.tuple) -> None:
    Q, DOut, K, V, Stats = sources
    batch, _, kv_head, first = job.place
    fetch(channels.k, 0, K, [batch, kv_head, first, 0])
    fetch(channels.v, 0, V, [batch, kv_head, first, 0])
    for n in range(job.sweep.count * job.own_heads):
        head, row = step_of(job, n)
        # The rows' stats travel with their queries, under the same barriers.
        wait_drained(channels.q, n)
        filled = channels.q.filled.index(n & 1)
        mbarrier.expect(filled, Q.block_type.nbytes + 2 * Stats.block_type.nbytes)
        copy_to_shared(Q, [batch, head, row, 0], filled, slot(channels.q, n))
        for i in gl.static_range(2):
            at = (2 * batch_head_of(job, head) + i) * padded(job.n_queries) + row
            copy_to_shared(Stats, [at], filled, channels.stats.index((n & 1) * 2 + i))
        fetch(channels.dout, n, DOut, [batch, head, row, 0])


@gluon.jit
def _send_dq(job: Job, dq: Channel, DQ: tma.tensor_descriptor) -> None:
    for n in range(job.sweep.count * job.own_heads):
        head, row = step_of(job, n)
        for half in gl.static_range(2):
            wait_filled(dq, 2 * n + half)
            add_to_global(DQ, [job.place.batch, head, row, half * DQ.block_type.shape[3]], slot(dq, half))
            tma.store_wait(0)
            release(dq, half)


@gluon.jit
def _differentiate(
    job: Job,
    channels: Channels,
    dq: Channel,
    sums: Gradients,
    shaping: Shaping,
    DIM: gl.constexpr,
    VALUE_DIM: gl.constexpr,
    WITH_DQ: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    wait_filled(channels.k, 0)
    wait_filled(channels.v, 0)
    if channels.k.slots.shape[3] == 128:
        dk, dv = narrow_sweep(job, channels, dq, shaping, HALF)
        _add(sums.dk, dk * job.scale, job, 64 * HALF, 0, DIM)
        _add(sums.dv, gained(dv, shaping), job, 64 * HALF, 0, VALUE_DIM)
    else:
        dk, dv = wide_sweep(job, channels, sums.dq, shaping, DIM, WITH_DQ, HALF)
        _add(sums.dk, dk * job.scale, job, 0, dk.shape[1] * HALF, DIM)
        _add(sums.dv, gained(dv, shaping), job, 0, dv.shape[1] * HALF, VALUE_DIM)


@gluon.jit
def _add(
    total: gl.tensor, x: gl.tensor, job: Job, ROW: gl.constexpr, COLUMN: gl.constexpr, DIM: gl.constexpr
) -> None:
    """Add `x` to this program's tile of dK or dV, from (ROW, COLUMN) on."""
    first = job.place.first + ROW
    total += ((job.place.batch.to(gl.int64) * job.n_keys + first) * job.kv_heads + job.place.kv_head) * DIM
    add_rows(total + COLUMN, x, job.n_keys - first, job.kv_heads * DIM, DIM - COLUMN)
