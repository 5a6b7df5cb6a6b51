"""Loading a tile of the online softmax's state (m, l, O), and storing it or the final result."""

from typing import NamedTuple

import triton
import triton.language as tl

from ringflash.kernels.common import score_mod
from ringflash.kernels.contract import Result, State
from ringflash.kernels.portable.tiles import dense_tile


class Rows(NamedTuple):
    """Some queries of one head."""

    batch: tl.tensor
    head: tl.tensor
    numbers: tl.tensor
    n_queries: tl.tensor
    heads: tl.tensor


@triton.jit
def _row_offsets(rows: Rows) -> tuple[tl.tensor, tl.tensor]:
    batch_head = rows.batch.to(tl.int64) * rows.heads + rows.head
    return batch_head * rows.n_queries + rows.numbers, rows.numbers < rows.n_queries


@triton.jit
def load_state(state: State, rows: Rows, has_state: tl.tensor, DIM: tl.constexpr) -> tuple[tl.tensor, ...]:
    """m, l and O, or their initial values."""
    row_at, live = _row_offsets(rows)
    at, exists = dense_tile(rows.batch, rows.head, rows.numbers, rows.n_queries, rows.heads, DIM)
    m = tl.load(state.m + row_at, live & (has_state > 0), score_mod.LOWEST)
    l = tl.load(state.l + row_at, live & (has_state > 0), 0.0)
    return m, l, tl.load(state.o + at, exists & (has_state > 0), 0.0)


@triton.jit
def store(
    state: State,
    result: Result,
    rows: Rows,
    sums: State,
    sinks: tl.tensor,
    is_last: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Store `sums` as the state, or if `is_last` as the result."""
    m, l, o = sums
    row_at, live = _row_offsets(rows)
    at, exists = dense_tile(rows.batch, rows.head, rows.numbers, rows.n_queries, rows.heads, DIM)
    if is_last:
        lse, factor = score_mod.finalize(m, l, sinks, rows.head)
        tl.store(result.lse + row_at, lse, live)
        tl.store(result.out + at, o * factor[:, None], exists)
    else:
        tl.store(state.m + row_at, m, live)
        tl.store(state.l + row_at, l, live)
        tl.store(state.o + at, o, exists)
