"""The forward kernel: a program holds BLOCK_M queries, and loops over their keys in tiles of BLOCK_N.

It starts at the diagonal, where most of the weight is, so that the shares of the other tiles are telling.
"""

import triton
import triton.language as tl

from ringflash.kernels.common import score_mod, tile_ranges, tile_shares
from ringflash.kernels.common.operands import RUN_TIME_ARGUMENTS, early_tiles, state_and_result
from ringflash.kernels.common.score_mod import ScoreMod
from ringflash.kernels.contract import AttentionParams, Keys, Queries, Result, State
from ringflash.kernels.portable.state import Rows, load_state, store
from ringflash.kernels.portable.tiles import (
    Source,
    load_tile,
    matmul,
    nth_tile,
    source,
    tile_count,
    tiles_for,
)


def forward(
    queries: Queries, keys: Keys, params: AttentionParams, before: State | None, after: State | Result
) -> None:
    (_, n_queries, heads, dim), (_, n_keys, kv_heads, value_dim) = queries.q.shape, keys.v.shape
    tiles = tiles_for("forward", queries.q, keys.v)
    grid = tile_ranges.query_grid(queries.q, keys.k, tiles.resident)
    forward_kernel[(grid.programs,)](
        source(queries.q, tiles.resident),
        source(keys.k, tiles.streamed),
        source(keys.v, tiles.streamed),
        *state_and_result(queries, before, after),
        ScoreMod.of(params, queries, keys),
        params.sinks,
        *tile_shares.arguments(keys.shares),
        *early_tiles(queries, keys),
        keys.mask.by_query,
        len(keys.mask.by_query),
        n_queries,
        n_keys,
        heads,
        heads // kv_heads,
        grid.heads_per_wave,
        has_state=int(before is not None),
        is_final=int(isinstance(after, Result)),
        DIM=dim,
        VALUE_DIM=value_dim,
        **tiles.options("forward"),
    )


@triton.jit(do_not_specialize=RUN_TIME_ARGUMENTS)
def forward_kernel(
    Q: "Source",
    K: "Source",
    V: "Source",
    state: State,
    result: Result,
    mod: ScoreMod,
    sinks: tl.tensor,
    shares: tl.tensor,
    shares_stride: tl.tensor,
    last_blocks: tl.tensor,
    block: tl.tensor,
    by_query: tl.tensor,
    mask_rows: tl.tensor,
    n_queries: tl.tensor,
    n_keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    heads_per_wave: tl.tensor,
    has_state: tl.tensor,
    is_final: tl.tensor,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    batch, head, kv_head, first = tile_ranges.work_tile_of(
        n_queries, heads, group, 1, heads_per_wave, BLOCK_M, True
    )
    spans = tile_ranges.spans_of(by_query, mask_rows, batch, n_queries)
    kv_range = tile_ranges.tile_range_of(spans, n_queries, first, BLOCK_M, BLOCK_N, 2)
    is_last = tile_ranges.finishes(last_blocks, block, is_final, first)
    if (kv_range.count == 0) & (has_state > 0) & (is_last == 0):
        return

    rows = first + tl.arange(0, BLOCK_M)
    batch_head = batch.to(tl.int64) * heads + head
    tile = Rows(batch, head, rows, n_queries, heads)
    m, l, o = load_state(state, tile, has_state, VALUE_DIM)

    q = load_tile(Q, batch, head, first, n_queries, BLOCK_M, DIM)
    lo, hi = tile_ranges.load_spans(spans, n_queries, rows[:, None])
    slope = score_mod.slope_of(mod, batch_head)
    query = score_mod.query_info(mod, rows[:, None], batch_head * tile_ranges.padded(n_queries))
    if shares is not None:
        own_shares = tile_shares.rows_of(shares, shares_stride, batch_head, n_queries, rows)
    for MASKED in tl.static_range(1, -1, -1):
        count = tile_count(kv_range, MASKED)
        for n in range(count):
            start = nth_tile(kv_range, count - 1 - n, MASKED, BLOCK_N)[0]
            columns = start + tl.arange(0, BLOCK_N)[None, :]
            key = score_mod.key_info(mod, columns)
            k = load_tile(K, batch, kv_head, start, n_keys, BLOCK_N, DIM)
            x = score_mod.logits(matmul(q, k.T), mod, slope, query, key, False)[0]
            if MASKED:
                x = tl.where(tile_ranges.within(columns, lo, hi), x, float("-inf"))
            m_new = tl.maximum(m, tl.max(x, 1) * mod.factor)
            decay, p = tl.exp2(m - m_new), score_mod.weights(x, mod, m_new[:, None])
            weight = tl.sum(p, 1)
            m, l = m_new, l * decay + weight
            if shares is not None:
                tile_shares.add(own_shares, tile_shares.norms(weight, l), start, n_keys, BLOCK_N)
            v = load_tile(V, batch, kv_head, start, n_keys, BLOCK_N, VALUE_DIM)
            o = matmul(score_mod.dropped(p, mod, query, key), v, o * decay[:, None])

    store(state, result, tile, State(m, l, o), sinks, is_last, VALUE_DIM)
