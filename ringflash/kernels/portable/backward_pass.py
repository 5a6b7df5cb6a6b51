"""Backward in two kernels, one for dQ and one for dK and dV.

That takes seven matmuls where five would do, but dQ then needs no atomic additions.
"""

import triton
import triton.language as tl
from torch import Tensor

from ringflash.kernels.common import score_mod, tile_lists, tile_ranges
from ringflash.kernels.common.operands import RUN_TIME_ARGUMENTS
from ringflash.kernels.common.score_mod import ScoreMod
from ringflash.kernels.contract import AttentionParams, Gradients, Keys, Queries
from ringflash.kernels.portable.tiles import (
    Kernel,
    Source,
    Tiles,
    dense_tile,
    load_tile,
    matmul,
    nth_tile,
    source,
    tile_count,
    tiles_for,
    width,
)


def backward(
    queries: Queries, keys: Keys, params: AttentionParams, dout: Tensor, stats: Tensor, sums: Gradients
) -> None:
    _add_dq(queries, keys, params, dout, stats, sums.dq)
    (_, n_queries, heads, dim), (_, n_keys, kv_heads, value_dim) = queries.q.shape, keys.v.shape
    tiles = _tiles_for("dkdv", queries, keys)
    lists = tile_lists.by_key(keys, tiles.resident, tiles.streamed)
    grid = tile_ranges.key_grid(queries.q, keys, tiles.resident, params.deterministic)
    fit_in_registers = max(dim, value_dim) <= 256
    for outputs in [(sums.dk, sums.dv)] if fit_in_registers else [(sums.dk, None), (None, sums.dv)]:
        dkdv_kernel[(grid.programs,)](
            *(source(x, tiles.streamed) for x in (queries.q, dout)),
            *(source(x, tiles.resident) for x in (keys.k, keys.v)),
            stats,
            *outputs,
            ScoreMod.of(params, queries, keys),
            params.scale,
            *lists,
            keys.mask.by_key,
            len(keys.mask.by_key),
            n_queries,
            n_keys,
            heads,
            heads // kv_heads,
            grid.heads_per_program,
            grid.heads_per_wave,
            DIM=dim,
            VALUE_DIM=value_dim,
            JOINT_WIDTH=sums.joint_width,
            **tiles.options("dkdv"),
        )


def _add_dq(
    queries: Queries, keys: Keys, params: AttentionParams, dout: Tensor, stats: Tensor, dq: Tensor
) -> None:
    (_, n_queries, heads, dim), (_, n_keys, kv_heads, value_dim) = queries.q.shape, keys.v.shape
    tiles = _tiles_for("dq", queries, keys)
    grid = tile_ranges.query_grid(queries.q, keys.k, tiles.resident)
    dq_kernel[(grid.programs,)](
        *(source(x, tiles.resident) for x in (queries.q, dout)),
        *(source(x, tiles.streamed) for x in (keys.k, keys.v)),
        stats,
        dq,
        ScoreMod.of(params, queries, keys),
        *tile_lists.by_query(keys, tiles.resident, tiles.streamed),
        keys.mask.by_query,
        len(keys.mask.by_query),
        n_queries,
        n_keys,
        heads,
        heads // kv_heads,
        grid.heads_per_wave,
        DIM=dim,
        VALUE_DIM=value_dim,
        **tiles.options("dq"),
    )


def _tiles_for(kernel: Kernel, queries: Queries, keys: Keys) -> Tiles:
    tiles = tiles_for(kernel, queries.q, keys.v)
    return tiles if keys.levels is None else tiles.for_sampling(kernel)


@triton.jit(do_not_specialize=RUN_TIME_ARGUMENTS)
def dq_kernel(
    Q: "Source",
    DOut: "Source",
    K: "Source",
    V: "Source",
    stats: tl.tensor,
    DQ: tl.tensor,
    mod: ScoreMod,
    lists: tl.tensor,
    lists_stride: tl.tensor,
    by_query: tl.tensor,
    mask_rows: tl.tensor,
    n_queries: tl.tensor,
    n_keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    heads_per_wave: tl.tensor,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    batch, head, kv_head, first = tile_ranges.work_tile_of(
        n_queries, heads, group, 1, heads_per_wave, BLOCK_M, True
    )
    spans = tile_ranges.spans_of(by_query, mask_rows, batch, n_queries)
    ALIGN: tl.constexpr = 2 if lists is None else BLOCK_N
    kv_range = tile_ranges.tile_range_of(spans, n_queries, first, BLOCK_M, BLOCK_N, ALIGN)
    if kv_range.count == 0:
        return

    rows = first + tl.arange(0, BLOCK_M)
    batch_head = batch.to(tl.int64) * heads + head
    stats_row = batch_head * tile_ranges.padded(n_queries)
    lse = tl.load(stats + 2 * stats_row + rows)[:, None]
    delta = tl.load(stats + 2 * stats_row + tile_ranges.padded(n_queries) + rows)[:, None]
    q = load_tile(Q, batch, head, first, n_queries, BLOCK_M, DIM)
    dout = load_tile(DOut, batch, head, first, n_queries, BLOCK_M, VALUE_DIM)
    lo, hi = tile_ranges.load_spans(spans, n_queries, rows[:, None])
    slope, query = score_mod.slope_of(mod, batch_head), score_mod.query_info(mod, rows[:, None], stats_row)
    dq = tl.zeros([BLOCK_M, width(DIM)], tl.float32)
    own_list = None
    if lists is not None:
        own_list = tile_lists.list_of(lists, lists_stride, batch_head, n_queries, first, BLOCK_M)
    for MASKED in tl.static_range(2):
        for n in range(tile_count(kv_range, MASKED, own_list)):
            start, level = nth_tile(kv_range, n, MASKED, BLOCK_N, own_list)
            columns = start + tl.arange(0, BLOCK_N)[None, :]
            key = score_mod.key_info(mod, columns)
            k = load_tile(K, batch, kv_head, start, n_keys, BLOCK_N, DIM)
            v = load_tile(V, batch, kv_head, start, n_keys, BLOCK_N, VALUE_DIM)
            s, dp = matmul(q, k.T), matmul(dout, v.T)
            x, cap_slope = score_mod.logits(s, mod, slope, query, key, False)
            if MASKED:
                x = tl.where(tile_ranges.within(columns, lo, hi), x, float("-inf"))
            p = score_mod.weights(x, mod, lse - level)
            dq = matmul(score_mod.score_gradient(p, dp, delta, cap_slope, mod, query, key), k, dq)
    at, exists = dense_tile(batch, head, rows, n_queries, heads, DIM)
    tl.store(DQ + at, tl.load(DQ + at, exists) + dq, exists)


@triton.jit(do_not_specialize=RUN_TIME_ARGUMENTS)
def dkdv_kernel(
    Q: "Source",
    DOut: "Source",
    K: "Source",
    V: "Source",
    stats: tl.tensor,
    DK: tl.tensor,
    DV: tl.tensor,
    mod: ScoreMod,
    scale: tl.tensor,
    lists: tl.tensor,
    lists_stride: tl.tensor,
    by_key: tl.tensor,
    mask_rows: tl.tensor,
    n_queries: tl.tensor,
    n_keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    heads_per_program: tl.tensor,
    heads_per_wave: tl.tensor,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    JOINT_WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """A program holds BLOCK_N keys and loops over queries, so scores are transposed: (keys, queries)."""
    batch, first_head, kv_head, first = tile_ranges.work_tile_of(
        n_keys, heads, group, heads_per_program, heads_per_wave, BLOCK_N, False
    )
    spans = tile_ranges.spans_of(by_key, mask_rows, batch, n_keys)
    q_range = tile_ranges.tile_range_of(spans, n_keys, first, BLOCK_N, BLOCK_M, BLOCK_M)
    if q_range.count == 0:
        return

    columns = first + tl.arange(0, BLOCK_N)
    k = load_tile(K, batch, kv_head, first, n_keys, BLOCK_N, DIM)
    v = load_tile(V, batch, kv_head, first, n_keys, BLOCK_N, VALUE_DIM)
    lo, hi = tile_ranges.load_spans(spans, n_keys, columns[:, None])
    key = score_mod.key_info(mod, columns[:, None])
    dk, dv = tl.zeros([BLOCK_N, width(DIM)], tl.float32), tl.zeros([BLOCK_N, width(VALUE_DIM)], tl.float32)
    for nth_head in range(heads_per_program):
        head = first_head + nth_head
        batch_head = batch.to(tl.int64) * heads + head
        stats_row, slope = batch_head * tile_ranges.padded(n_queries), score_mod.slope_of(mod, batch_head)
        own_list = None
        if lists is not None:
            own_list = tile_lists.list_of(lists, lists_stride, batch_head, n_keys, first, BLOCK_N)
        for MASKED in tl.static_range(2):
            for n in range(tile_count(q_range, MASKED, own_list)):
                start, level = nth_tile(q_range, n, MASKED, BLOCK_M, own_list)
                rows = start + tl.arange(0, BLOCK_M)
                query = score_mod.query_info(mod, rows[None, :], stats_row)
                lse = tl.load(stats + 2 * stats_row + rows)[None, :]
                delta = tl.load(stats + 2 * stats_row + tile_ranges.padded(n_queries) + rows)[None, :]
                q = load_tile(Q, batch, head, start, n_queries, BLOCK_M, DIM)
                dout = load_tile(DOut, batch, head, start, n_queries, BLOCK_M, VALUE_DIM)
                s, dp = matmul(k, q.T), matmul(v, dout.T)
                x, cap_slope = score_mod.logits(s, mod, slope, query, key, False)
                if MASKED:
                    x = tl.where(tile_ranges.within(rows[None, :], lo, hi), x, float("-inf"))
                p = score_mod.weights(x, mod, lse - level)
                dv = matmul(score_mod.dropped(p, mod, query, key), dout, dv)
                dk = matmul(score_mod.score_gradient(p, dp, delta, cap_slope, mod, query, key), q, dk)
    if DK is not None:  # Without DK, the compiler drops the work that only dk needs.
        at, exists = dense_tile(batch, kv_head, columns, n_keys, heads // group, DIM, JOINT_WIDTH)
        tl.atomic_add(DK + at, dk * scale, exists, sem="relaxed")
    if DV is not None:
        at, exists = dense_tile(batch, kv_head, columns, n_keys, heads // group, VALUE_DIM, JOINT_WIDTH)
        tl.atomic_add(DV + at, dv, exists, sem="relaxed")
