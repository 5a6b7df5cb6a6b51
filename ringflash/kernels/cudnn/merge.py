"""Merging one block's finished output and LSE into the online softmax's state, in one pass over memory."""

import triton
import triton.language as tl

from ringflash.kernels.common import score_mod
from ringflash.kernels.common.launcher import Launcher
from ringflash.kernels.common.operands import state_and_result
from ringflash.kernels.common.tile_ranges import work_tile_of
from ringflash.kernels.contract import AttentionParams, Queries, Result, State
from ringflash.kernels.portable.state import Rows, load_state, store
from ringflash.kernels.portable.tiles import dense_tile

_ROWS = 32


def merge(
    queries: Queries,
    part: Result,
    start: int,
    params: AttentionParams,
    before: State | None,
    after: State | Result,
) -> None:
    """As `Backend.forward`. `part` is the block's result for some queries, of which `start` is the first."""
    (batch, n_queries, heads, _), (_, part_rows, _, dim) = queries.q.shape, part.out.shape
    _launch(
        batch * heads * triton.cdiv(n_queries, _ROWS),
        part,
        *state_and_result(queries, before, after),
        params.sinks,
        start,
        part_rows,
        n_queries,
        heads,
        int(before is not None),
        int(isinstance(after, Result)),
        dim,
        _ROWS,
    )


@triton.jit(do_not_specialize=["start", "part_rows", "n_queries", "heads", "has_state", "is_final"])
def merge_kernel(
    part: Result,
    state: State,
    result: Result,
    sinks: tl.tensor,
    start: tl.tensor,
    part_rows: tl.tensor,
    n_queries: tl.tensor,
    heads: tl.tensor,
    has_state: tl.tensor,
    is_final: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    batch, head, _, first = work_tile_of(n_queries, heads, heads, 1, heads, BLOCK_M, False)
    if ((first + BLOCK_M <= start) | (first >= start + part_rows)) & (has_state > 0) & (is_final == 0):
        return

    rows, batch_head = first + tl.arange(0, BLOCK_M), batch.to(tl.int64) * heads + head
    tile = Rows(batch, head, rows, n_queries, heads)
    m, l, o = load_state(state, tile, has_state, DIM)

    in_part = (rows >= start) & (rows < start + part_rows)
    part_lse = tl.load(part.lse + batch_head * part_rows + rows - start, in_part, float("-inf"))
    part_at, part_exists = dense_tile(batch, head, rows - start, part_rows, heads, DIM)
    part_out = tl.load(part.out + part_at, part_exists & in_part[:, None], 0.0)

    part_m = part_lse * score_mod.LOG2_E
    m_new = tl.maximum(m, part_m)
    decay, weight = tl.exp2(m - m_new), tl.exp2(part_m - m_new)
    l = l * decay + weight
    o = o * decay[:, None] + part_out.to(tl.float32) * weight[:, None]
    store(state, result, tile, State(m_new, l, o), sinks, is_final, DIM)


_launch = Launcher(merge_kernel)
