"""Loading and storing the online softmax state (m, l, O), and storing the final output and LSE."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ringflash.kernels.common.score_mod import LOWEST, finalize
from ringflash.kernels.hopper.forward_tasks import Call, Task
from ringflash.kernels.hopper.pipeline import by_row, column_numbers, row_numbers, zeros


class Outputs(NamedTuple):
    """Pointers to `contract.State` and `contract.Result`, and to the sinks that the result includes."""

    m: Any
    l: Any
    o: Any
    out: Any
    lse: Any
    sinks: Any


class QueryTile(NamedTuple):
    """64 queries of one head."""

    batch: gl.tensor
    head: gl.tensor
    first: gl.tensor
    heads: gl.tensor
    n_queries: gl.tensor


@gluon.jit
def query_tile(call: Call, task: Task, WG: gl.constexpr) -> QueryTile:
    return QueryTile(task.batch, task.head, task.first + 64 * WG, call.heads, call.n_queries)


@gluon.jit
def batch_head_of(q_tile: QueryTile) -> gl.tensor:
    return q_tile.batch.to(gl.int64) * q_tile.heads + q_tile.head


@gluon.jit
def pointers(
    base: gl.tensor, q_tile: QueryTile, rows: gl.tensor, dims: gl.tensor, DIM: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The tile's `rows` in a contiguous (batch, queries, heads, DIM), and which are in bounds."""
    base += ((q_tile.batch.to(gl.int64) * q_tile.n_queries + q_tile.first) * q_tile.heads + q_tile.head) * DIM
    return base + rows * (q_tile.heads * DIM) + dims, (rows < q_tile.n_queries - q_tile.first) & (dims < DIM)


@gluon.jit
def load_sums(
    outputs: Outputs, q_tile: QueryTile, has_state: gl.tensor, BLOCK_N: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """m and l."""
    rows = q_tile.first + row_numbers(BLOCK_N)
    row_at, live = batch_head_of(q_tile) * q_tile.n_queries + rows, has_state & (rows < q_tile.n_queries)
    return gl.load(outputs.m + row_at, live, LOWEST), gl.load(outputs.l + row_at, live, 0.0)


@gluon.jit
def load_output(
    outputs: Outputs,
    q_tile: QueryTile,
    has_state: gl.tensor,
    decay: gl.tensor,
    WIDTH: gl.constexpr,
    DIM: gl.constexpr,
) -> gl.tensor:
    """O, with each row multiplied by `decay`."""
    o = zeros(WIDTH)
    if has_state:
        at, exists = pointers(
            outputs.o, q_tile, row_numbers(WIDTH)[:, None], column_numbers(WIDTH)[None, :], DIM
        )
        o = gl.load(at, exists, 0.0) * by_row(decay, o)
    return o


@gluon.jit
def store(
    outputs: Outputs,
    q_tile: QueryTile,
    is_last: gl.tensor,
    m: gl.tensor,
    l: gl.tensor,
    o: gl.tensor,
    wanted: gl.tensor,
    DIM: gl.constexpr,
) -> None:
    """The result, which may be written twice, or else the state of the `wanted` rows."""
    if is_last > 0:
        _store_result(outputs, q_tile, m, l, o, DIM)
    else:
        _store_state(outputs, q_tile, m, l, o, wanted, DIM)


@gluon.jit
def _store_state(
    outputs: Outputs,
    q_tile: QueryTile,
    m: gl.tensor,
    l: gl.tensor,
    o: gl.tensor,
    wanted: gl.tensor,
    DIM: gl.constexpr,
) -> None:
    rows = q_tile.first + gl.arange(0, 64, m.type.layout)
    row_at, live = batch_head_of(q_tile) * q_tile.n_queries + rows, wanted & (rows < q_tile.n_queries)
    at, exists = pointers(
        outputs.o, q_tile, row_numbers(o.shape[1])[:, None], column_numbers(o.shape[1])[None, :], DIM
    )
    gl.store(outputs.m + row_at, m, live)
    gl.store(outputs.l + row_at, l, live)
    gl.store(at, o, exists & by_row(wanted, o))


@gluon.jit
def _store_result(
    outputs: Outputs, q_tile: QueryTile, m: gl.tensor, l: gl.tensor, o: gl.tensor, DIM: gl.constexpr
) -> None:
    lse, factor = finalize(m, l, outputs.sinks, q_tile.head)
    rows = q_tile.first + gl.arange(0, 64, m.type.layout)
    gl.store(outputs.lse + batch_head_of(q_tile) * q_tile.n_queries + rows, lse, rows < q_tile.n_queries)
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    out = gl.convert_layout((o * by_row(factor, o)).to(outputs.out.dtype.element_ty), LINES)
    lines = gl.arange(0, 64, gl.SliceLayout(1, LINES))
    dims = gl.arange(0, o.shape[1], gl.SliceLayout(0, LINES))
    at, exists = pointers(outputs.out, q_tile, lines[:, None], dims[None, :], DIM)
    gl.store(at, out, exists)
