"""Where the forward kernel's sums come from, and where they go."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ringflash.kernels.common.score_mod import LOWEST, finished
from ringflash.kernels.hopper.pipeline import by_row, column_numbers, row_numbers, zeros


class Memory(NamedTuple):
    m: Any
    l: Any
    o: Any
    out: Any
    lse: Any
    sinks: Any


class Tile(NamedTuple):
    """64 queries of one head."""

    batch: gl.tensor
    head: gl.tensor
    first: gl.tensor
    heads: gl.tensor
    n_queries: gl.tensor


@gluon.jit
def batch_head_of(own: Tile) -> gl.tensor:
    return own.batch.to(gl.int64) * own.heads + own.head


@gluon.jit
def pointers(
    base: gl.tensor, own: Tile, rows: gl.tensor, dims: gl.tensor, DIM: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The tile's `rows` in a contiguous (batch, queries, heads, DIM), and which elements exist."""
    base += ((own.batch.to(gl.int64) * own.n_queries + own.first) * own.heads + own.head) * DIM
    return base + rows * (own.heads * DIM) + dims, (rows < own.n_queries - own.first) & (dims < DIM)


@gluon.jit
def load_state(
    memory: Memory, own: Tile, resume: gl.tensor, STEP: gl.constexpr, WIDTH: gl.constexpr, DIM: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    rows, o = own.first + row_numbers(STEP), zeros(WIDTH)
    m, l = gl.full_like(rows, LOWEST, dtype=gl.float32), gl.zeros_like(rows, dtype=gl.float32)
    if resume > 0:
        row_at, live = batch_head_of(own) * own.n_queries + rows, rows < own.n_queries
        at, exists = pointers(memory.o, own, row_numbers(WIDTH)[:, None], column_numbers(WIDTH)[None, :], DIM)
        m, l = gl.load(memory.m + row_at, live, LOWEST), gl.load(memory.l + row_at, live, 0.0)
        o = gl.load(at, exists, 0.0)
    return m, l, o


@gluon.jit
def store_state(
    memory: Memory, own: Tile, m: gl.tensor, l: gl.tensor, o: gl.tensor, wanted: gl.tensor, DIM: gl.constexpr
) -> None:
    rows = own.first + gl.arange(0, 64, m.type.layout)
    row_at, live = batch_head_of(own) * own.n_queries + rows, wanted & (rows < own.n_queries)
    at, exists = pointers(
        memory.o, own, row_numbers(o.shape[1])[:, None], column_numbers(o.shape[1])[None, :], DIM
    )
    gl.store(memory.m + row_at, m, live)
    gl.store(memory.l + row_at, l, live)
    gl.store(at, o, exists & by_row(wanted, o))


@gluon.jit
def store_result(
    memory: Memory, own: Tile, m: gl.tensor, l: gl.tensor, o: gl.tensor, DIM: gl.constexpr
) -> None:
    lse, factor = finished(m, l, memory.sinks, own.head)
    rows = own.first + gl.arange(0, 64, m.type.layout)
    gl.store(memory.lse + batch_head_of(own) * own.n_queries + rows, lse, rows < own.n_queries)
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    out = gl.convert_layout((o * by_row(factor, o)).to(memory.out.dtype.element_ty), LINES)
    lines, dims = (
        gl.arange(0, 64, gl.SliceLayout(1, LINES)),
        gl.arange(0, o.shape[1], gl.SliceLayout(0, LINES)),
    )
    at, exists = pointers(memory.out, own, lines[:, None], dims[None, :], DIM)
    gl.store(at, out, exists)
