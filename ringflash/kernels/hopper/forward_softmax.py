"""The forward kernel's online softmax over one tile of keys, in two modes.

TRACK_MAX updates the running maximum. FREEZE_MAX leaves it as it is, which saves a quarter of the
instructions. Softmax may subtract any value, as long as the sums stay in range.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ringflash.kernels.common import score_mod, tile_shares
from ringflash.kernels.common.score_mod import ScoreMod, TokenInfo
from ringflash.kernels.common.tile_ranges import TileRange, load_spans, padded, spans_of, within
from ringflash.kernels.fp8 import TAIL, Scales
from ringflash.kernels.hopper.forward_state import QueryTile, batch_head_of, pointers
from ringflash.kernels.hopper.forward_tasks import Launch, Task
from ringflash.kernels.hopper.fragments import (
    by_row,
    column_numbers,
    in_spans,
    row_numbers,
    row_sums,
    thread_sums,
    to_16bit_layout,
)
from ringflash.kernels.hopper.pipeline import Pipeline

TRACK_MAX, FREEZE_MAX = gl.constexpr(0), gl.constexpr(1)


class Pipelines(NamedTuple):
    q: Pipeline  # a task has two items, one for each warpgroup
    k: Pipeline
    v: Pipeline
    tasks: Pipeline


class LoopArgs(NamedTuple):
    """What stays the same throughout a warpgroup's task."""

    q_item: gl.tensor
    kv_range: TileRange
    end: gl.tensor  # The KV tiles are the pipeline's items end - count to end - 1, last keys first.
    lo: gl.tensor
    hi: gl.tensor
    slope: gl.tensor
    query: TokenInfo
    scales: Scales  # in FP8: those of the queries, and a pointer to those of the KV head's tiles
    shares: Any  # where each warp adds its queries' shares, or 0


class KeyTile(NamedTuple):
    info: TokenInfo
    scale: gl.tensor  # in FP8


@gluon.jit
def first_key(kv_range: TileRange, end: gl.tensor, n: gl.tensor, BLOCK_N: gl.constexpr) -> gl.tensor:
    return gl.multiple_of(kv_range.start + (end - 1 - n) * BLOCK_N, 2)


@gluon.jit
def loop_args(
    call: Launch,
    pipes: Pipelines,
    mod: ScoreMod,
    scales: Scales,
    q_tile: QueryTile,
    task: Task,
    q_item: gl.tensor,
    n: gl.tensor,
) -> LoopArgs:
    """Gather the loop's constants for a task whose first KV tile is item `n`."""
    BLOCK_N: gl.constexpr = pipes.k.slots.shape[3]
    rows = q_tile.first + row_numbers(BLOCK_N)[:, None]
    spans = spans_of(call.by_query, call.mask_rows, task.batch, call.n_queries)
    lo, hi = load_spans(spans, call.n_queries, rows)
    slope = score_mod.slope_of(mod, batch_head_of(q_tile))
    query = score_mod.query_info(mod, rows, batch_head_of(q_tile) * padded(call.n_queries))
    if scales is None:
        own = Scales(1.0, 0)
    else:
        at, exists = pointers(scales.q, q_tile, row_numbers(BLOCK_N), 0, (pipes.q.slots.shape[4] + TAIL) // 4)
        first = batch_head_of(q_tile) // call.group * (call.n_keys // BLOCK_N + 1)  # as `fp8.operands` counts
        own = Scales(gl.load(at, exists, 1.0), scales.k + first)
    shares = 0
    if call.shares is not None:
        queries = q_tile.first + row_numbers(BLOCK_N)
        shares = tile_shares.rows_of(
            call.shares, call.shares_stride, batch_head_of(q_tile), call.n_queries, queries
        )
    return LoopArgs(q_item, task.kv_range, n + task.kv_range.count, lo, hi, slope, query, own, shares)


@gluon.jit
def key_tile(loop: LoopArgs, pipes: Pipelines, mod: ScoreMod, n: gl.tensor) -> KeyTile:
    """Load tile n's positions, dropout codes and FP8 scale, while its scores are being computed."""
    BLOCK_N: gl.constexpr = pipes.k.slots.shape[3]
    scale = 1.0
    if pipes.k.slots.dtype.is_fp8():
        scale = gl.load(loop.scales.k + (loop.kv_range.start // BLOCK_N + loop.end - 1 - n))
    keys = first_key(loop.kv_range, loop.end, n, BLOCK_N) + column_numbers(BLOCK_N)[None, :]
    return KeyTile(score_mod.key_info(mod, keys), scale)


@gluon.jit
def softmax(
    s: gl.tensor,
    m: gl.tensor,
    l: gl.tensor,
    loop: LoopArgs,
    keys: KeyTile,
    pipes: Pipelines,
    mod: ScoreMod,
    n: gl.tensor,
    MODE: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """The weights of tile n, the new m and l, what the tile added to l, and the factor that rescales `o`."""
    s, factor, decay = to_16bit_layout(s), gl.full_like(m, mod.factor), 1.0
    if pipes.k.slots.dtype.is_fp8():
        if mod.prescale is None and mod.slopes is None:
            factor *= loop.scales.q * keys.scale
        else:
            s *= (loop.scales.q * keys.scale)[:, None]
    x = score_mod.logits(s, mod, loop.slope, loop.query, keys.info, True)[0]
    if not within(loop.end - 1 - n, loop.kv_range.full_from, loop.kv_range.full_to):
        first = first_key(loop.kv_range, loop.end, n, s.shape[1])
        x = gl.where(in_spans(loop.lo - first, loop.hi - first, s.shape[1]), x, float("-inf"))
    if MODE == TRACK_MAX:
        m_new = gl.maximum(m, gl.max(x, 1) * factor)
        m, decay = m_new, gl.exp2(m - m_new)
        l *= by_row(decay, l)
    p = gl.exp2(x * factor[:, None] - m[:, None])
    added = thread_sums(p)
    return score_mod.dropped(p, mod, loop.query, keys.info), m, l + added, added, decay


@gluon.jit
def share_norms(call: Launch, pipes: Pipelines, added: gl.tensor, l: gl.tensor) -> gl.tensor:
    """`tile_shares.norms` of a tile that added this to `l`, if backward will sample."""
    norms = 0
    if call.shares is not None:
        BLOCK_N: gl.constexpr = pipes.k.slots.shape[3]
        norms = tile_shares.norms(row_sums(added, BLOCK_N), row_sums(l, BLOCK_N))
    return norms


@gluon.jit
def add_shares(
    call: Launch, loop: LoopArgs, pipes: Pipelines, n: gl.tensor, norms: gl.tensor, exists: gl.tensor
) -> None:
    """Record tile n's `share_norms`."""
    if call.shares is not None:
        BLOCK_N: gl.constexpr = pipes.k.slots.shape[3]
        first = first_key(loop.kv_range, loop.end, n, BLOCK_N)
        tile_shares.add(loop.shares, norms, first, call.n_keys, BLOCK_N, exists)
