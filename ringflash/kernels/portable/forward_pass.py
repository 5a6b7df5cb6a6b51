"""Forward: a program keeps a tile of queries and streams the keys past it."""

import triton
import triton.language as tl

from ringflash.kernels.common.operands import early_tiles, ends
from ringflash.kernels.common.score_mod import (
    LOWEST,
    Shaping,
    dropped,
    finished,
    key_tokens,
    logits,
    query_tokens,
    slope_of,
    weights,
)
from ringflash.kernels.common.tile_ranges import (
    is_early,
    load_spans,
    padded,
    place_of,
    query_grid,
    spans_of,
    sweep_of,
    within,
)
from ringflash.kernels.contract import AttentionParams, Keys, Queries, Result, State
from ringflash.kernels.portable.tiles import (
    Source,
    dense_tile,
    load_tile,
    product,
    source,
    step_start,
    steps_in,
    tiles_for,
)


def forward(
    queries: Queries, keys: Keys, params: AttentionParams, before: State | None, after: State | Result
) -> None:
    (_, n_queries, heads, dim), (_, n_keys, kv_heads, value_dim) = queries.q.shape, keys.v.shape
    tiles = tiles_for("forward", queries.q, keys.v)
    grid = query_grid(queries.q, keys.k, tiles.own)
    forward_kernel[(grid.programs,)](
        source(queries.q, tiles.own),
        source(keys.k, tiles.step),
        source(keys.v, tiles.step),
        *ends(queries, before, after),
        Shaping.of(params, queries, keys),
        params.sinks,
        *early_tiles(queries, keys),
        keys.mask.by_query,
        len(keys.mask.by_query),
        n_queries,
        n_keys,
        heads,
        heads // kv_heads,
        grid.abreast,
        resume=int(before is not None),
        finish=int(isinstance(after, Result)),
        DIM=dim,
        VALUE_DIM=value_dim,
        **tiles.options(),
    )


_SIZES = ["mask_rows", "n_queries", "n_keys", "heads", "group", "abreast"]


@triton.jit(do_not_specialize=[*_SIZES, "has_early", "resume", "finish"])
def forward_kernel(
    Q: "Source",
    K: "Source",
    V: "Source",
    state: State,
    result: Result,
    shaping: Shaping,
    sinks: tl.tensor,
    early_table: tl.tensor,
    has_early: tl.tensor,
    by_query: tl.tensor,
    mask_rows: tl.tensor,
    n_queries: tl.tensor,
    n_keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    abreast: tl.tensor,
    resume: tl.tensor,
    finish: tl.tensor,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    batch, head, kv_head, first = place_of(n_queries, heads, group, 1, abreast, OWN, True)
    spans = spans_of(by_query, mask_rows, batch, n_queries)
    sweep = sweep_of(spans, n_queries, first, OWN, STEP, 2)
    early = is_early(early_table, has_early, first)
    finish |= early
    if (sweep.count == 0) & (resume > finish) | (resume & early > 0):
        return

    rows = first + tl.arange(0, OWN)
    batch_head = batch.to(tl.int64) * heads + head
    row_at, live = batch_head * n_queries + rows, rows < n_queries
    at, exists = dense_tile(batch, head, rows, n_queries, heads, VALUE_DIM)
    m = tl.load(state.m + row_at, live & (resume > 0), LOWEST)
    l = tl.load(state.l + row_at, live & (resume > 0), 0.0)
    o = tl.load(state.o + at, exists & (resume > 0), 0.0)

    q = load_tile(Q, batch, head, first, n_queries, OWN, DIM)
    lo, hi = load_spans(spans, n_queries, rows[:, None])
    slope, query = (
        slope_of(shaping, batch_head),
        query_tokens(shaping, rows[:, None], batch_head * padded(n_queries)),
    )
    for MASKED in tl.static_range(2):
        for n in range(steps_in(sweep, MASKED)):
            start = step_start(sweep, n, MASKED, STEP)
            columns = start + tl.arange(0, STEP)[None, :]
            key = key_tokens(shaping, columns)
            k = load_tile(K, batch, kv_head, start, n_keys, STEP, DIM)
            x = logits(product(q, k.T), shaping, slope, query, key, False)[0]
            if MASKED:
                x = tl.where(within(columns, lo, hi), x, float("-inf"))
            m_new = tl.maximum(m, tl.max(x, 1) * shaping.factor)
            decay, p = tl.exp2(m - m_new), weights(x, shaping, m_new[:, None])
            m, l = m_new, l * decay + tl.sum(p, 1)
            v = load_tile(V, batch, kv_head, start, n_keys, STEP, VALUE_DIM)
            o = product(dropped(p, shaping, query, key), v, o * decay[:, None])

    at, exists = dense_tile(batch, head, rows, n_queries, heads, VALUE_DIM)
    if finish:
        lse, factor = finished(m, l, sinks, head)
        tl.store(result.lse + row_at, lse, live)
        tl.store(result.out + at, o * factor[:, None], exists)
    else:
        tl.store(state.m + row_at, m, live)
        tl.store(state.l + row_at, l, live)
        tl.store(state.o + at, o, exists)
