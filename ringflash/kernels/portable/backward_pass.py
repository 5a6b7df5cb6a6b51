"""Backward in two kernels, one for dQ and one for dK and dV.

That takes seven products where five would do, but dQ then needs no atomic additions.
"""

import triton
import triton.language as tl
from torch import Tensor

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
from ringflash.kernels.common.tile_ranges import (
    key_grid,
    load_spans,
    padded,
    place_of,
    query_grid,
    spans_of,
    sweep_of,
    within,
)
from ringflash.kernels.contract import AttentionParams, Gradients, Keys, Queries
from ringflash.kernels.portable.tiles import (
    Source,
    dense_tile,
    load_tile,
    product,
    source,
    step_start,
    steps_in,
    tiles_for,
    width,
)

_SIZES = ["mask_rows", "n_queries", "n_keys", "heads", "group", "own_heads", "abreast"]


def backward(
    queries: Queries, keys: Keys, params: AttentionParams, dout: Tensor, stats: Tensor, sums: Gradients
) -> None:
    add_dq(queries, keys, params, dout, stats, sums.dq)
    (_, n_queries, heads, dim), (_, n_keys, kv_heads, value_dim) = queries.q.shape, keys.v.shape
    tiles = tiles_for("dkdv", queries.q, keys.v)
    grid = key_grid(queries.q, keys, tiles.own, params.deterministic)
    dkdv_kernel[(grid.programs,)](
        *(source(x, tiles.step) for x in (queries.q, dout)),
        *(source(x, tiles.own) for x in (keys.k, keys.v)),
        stats,
        sums.dk,
        sums.dv,
        Shaping.of(params, queries, keys),
        params.scale,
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
        **tiles.options(),
    )


def add_dq(
    queries: Queries,
    keys: Keys,
    params: AttentionParams,
    dout: Tensor,
    stats: Tensor,
    dq: Tensor,
    hardware_tanh: bool = False,
) -> None:
    (_, n_queries, heads, dim), (_, n_keys, kv_heads, value_dim) = queries.q.shape, keys.v.shape
    tiles = tiles_for("dq", queries.q, keys.v)
    grid = query_grid(queries.q, keys.k, tiles.own)
    dq_kernel[(grid.programs,)](
        *(source(x, tiles.own) for x in (queries.q, dout)),
        *(source(x, tiles.step) for x in (keys.k, keys.v)),
        stats,
        dq,
        Shaping.of(params, queries, keys),
        keys.mask.by_query,
        len(keys.mask.by_query),
        n_queries,
        n_keys,
        heads,
        heads // kv_heads,
        grid.abreast,
        DIM=dim,
        VALUE_DIM=value_dim,
        HARDWARE_TANH=hardware_tanh and params.softcap is not None,
        **tiles.options(),
    )


@triton.jit(do_not_specialize=_SIZES)
def dq_kernel(
    Q: "Source",
    DOut: "Source",
    K: "Source",
    V: "Source",
    stats: tl.tensor,
    DQ: tl.tensor,
    shaping: Shaping,
    by_query: tl.tensor,
    mask_rows: tl.tensor,
    n_queries: tl.tensor,
    n_keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    abreast: tl.tensor,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HARDWARE_TANH: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    batch, head, kv_head, first = place_of(n_queries, heads, group, 1, abreast, OWN, True)
    spans = spans_of(by_query, mask_rows, batch, n_queries)
    sweep = sweep_of(spans, n_queries, first, OWN, STEP, 2)
    if sweep.count == 0:
        return

    rows = first + tl.arange(0, OWN)
    batch_head = batch.to(tl.int64) * heads + head
    stats_row = batch_head * padded(n_queries)
    lse = tl.load(stats + 2 * stats_row + rows)[:, None]
    delta = tl.load(stats + 2 * stats_row + padded(n_queries) + rows)[:, None]
    q = load_tile(Q, batch, head, first, n_queries, OWN, DIM)
    dout = load_tile(DOut, batch, head, first, n_queries, OWN, VALUE_DIM)
    lo, hi = load_spans(spans, n_queries, rows[:, None])
    slope, query = slope_of(shaping, batch_head), query_tokens(shaping, rows[:, None], stats_row)
    dq = tl.zeros([OWN, width(DIM)], tl.float32)
    for MASKED in tl.static_range(2):
        for n in range(steps_in(sweep, MASKED)):
            start = step_start(sweep, n, MASKED, STEP)
            columns = start + tl.arange(0, STEP)[None, :]
            key = key_tokens(shaping, columns)
            k = load_tile(K, batch, kv_head, start, n_keys, STEP, DIM)
            v = load_tile(V, batch, kv_head, start, n_keys, STEP, VALUE_DIM)
            s, dp = product(q, k.T), product(dout, v.T)
            x, cap_slope = logits(s, shaping, slope, query, key, HARDWARE_TANH)
            if MASKED:
                x = tl.where(within(columns, lo, hi), x, float("-inf"))
            ds = score_gradient(weights(x, shaping, lse), dp, delta, cap_slope, shaping, query, key)
            dq = product(ds, k, dq)
    at, exists = dense_tile(batch, head, rows, n_queries, heads, DIM)
    tl.store(DQ + at, tl.load(DQ + at, exists) + dq, exists)


@triton.jit(do_not_specialize=_SIZES)
def dkdv_kernel(
    Q: "Source",
    DOut: "Source",
    K: "Source",
    V: "Source",
    stats: tl.tensor,
    DK: tl.tensor,
    DV: tl.tensor,
    shaping: Shaping,
    scale: tl.tensor,
    by_key: tl.tensor,
    mask_rows: tl.tensor,
    n_queries: tl.tensor,
    n_keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    own_heads: tl.tensor,
    abreast: tl.tensor,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Scores are transposed here: (keys, queries)."""
    batch, first_head, kv_head, first = place_of(n_keys, heads, group, own_heads, abreast, OWN, False)
    spans = spans_of(by_key, mask_rows, batch, n_keys)
    sweep = sweep_of(spans, n_keys, first, OWN, STEP, STEP)
    if sweep.count == 0:
        return

    own = first + tl.arange(0, OWN)
    k = load_tile(K, batch, kv_head, first, n_keys, OWN, DIM)
    v = load_tile(V, batch, kv_head, first, n_keys, OWN, VALUE_DIM)
    lo, hi = load_spans(spans, n_keys, own[:, None])
    key = key_tokens(shaping, own[:, None])
    dk, dv = tl.zeros([OWN, width(DIM)], tl.float32), tl.zeros([OWN, width(VALUE_DIM)], tl.float32)
    for member in range(own_heads):
        head = first_head + member
        batch_head = batch.to(tl.int64) * heads + head
        stats_row, slope = batch_head * padded(n_queries), slope_of(shaping, batch_head)
        for MASKED in tl.static_range(2):
            for n in range(steps_in(sweep, MASKED)):
                start = step_start(sweep, n, MASKED, STEP)
                rows = start + tl.arange(0, STEP)
                query = query_tokens(shaping, rows[None, :], stats_row)
                lse = tl.load(stats + 2 * stats_row + rows)[None, :]
                delta = tl.load(stats + 2 * stats_row + padded(n_queries) + rows)[None, :]
                q = load_tile(Q, batch, head, start, n_queries, STEP, DIM)
                dout = load_tile(DOut, batch, head, start, n_queries, STEP, VALUE_DIM)
                s, dp = product(k, q.T), product(v, dout.T)
                x, cap_slope = logits(s, shaping, slope, query, key, False)
                if MASKED:
                    x = tl.where(within(rows[None, :], lo, hi), x, float("-inf"))
                p = weights(x, shaping, lse)
                dv = product(dropped(p, shaping, query, key), dout, dv)
                dk = product(score_gradient(p, dp, delta, cap_slope, shaping, query, key), q, dk)
    at, exists = dense_tile(batch, kv_head, own, n_keys, heads // group, DIM)
    tl.atomic_add(DK + at, dk * scale, exists, sem="relaxed")
    at, exists = dense_tile(batch, kv_head, own, n_keys, heads // group, VALUE_DIM)
    tl.atomic_add(DV + at, dv, exists, sem="relaxed")
