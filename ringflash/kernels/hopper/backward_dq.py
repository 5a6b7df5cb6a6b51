"""How a tile's dQ reaches its sum in global memory.

Where shared memory has room, the warpgroups stage it there, and another warp adds it by TMA. Otherwise they
add it from their registers, which is slower. In a deterministic call, programs take turns at each tile, in
the order of their keys: `prog.turns` holds the first key of the program whose turn it is.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ringflash.kernels.hopper import pipeline
from ringflash.kernels.hopper.backward_scores import (
    Operands,
    Program,
    batch_head_of,
    head_and_row,
)
from ringflash.kernels.hopper.dialect import add_to_global
from ringflash.kernels.hopper.query_sums import in_register_order


@gluon.jit
def stage_dq(ops: Operands, dq: gl.tensor, n: gl.tensor, WG: gl.constexpr) -> None:
    """Put a warpgroup's half of iteration n's dQ in shared memory. For n < 0 it is never committed."""
    pipeline.wait_empty(ops.dq, 2 * n + WG, n >= 0)
    pipeline.tile(ops.dq, 2 * n + WG).store(in_register_order(dq).reshape([2 * dq.shape[1], 32]))


@gluon.jit
def commit_dq(ops: Operands, n: gl.tensor, WG: gl.constexpr) -> None:
    fence_async_shared()
    pipeline.mark_full(ops.dq, 2 * n + WG, n >= 0)


@gluon.jit
def add_dq(
    prog: Program,
    ops: Operands,
    total: gl.tensor,
    n: gl.tensor,
    dq: gl.tensor,
    COLUMN: gl.constexpr,
    DIM: gl.constexpr,
    IS_LAST: gl.constexpr = True,
) -> None:
    """Add iteration n's dQ from COLUMN on, from registers. A warpgroup's last columns end its turn."""
    if prog.turns is not None:
        pipeline.wait_full(ops.dq, n)
    if COLUMN < DIM:
        x = in_register_order(dq)
        at = gl.arange(0, x.shape[0], x.type.layout)
        exists = None if COLUMN + dq.shape[1] <= DIM else at < 64 * (DIM - COLUMN)
        gl.atomic_add(
            total + (_tile_of(prog, n).to(gl.int64) * DIM + COLUMN) * 64 + at, x, exists, sem="relaxed"
        )
    if prog.turns is not None and IS_LAST:
        pipeline.release(ops.dq, n)


@gluon.jit
def serve_dq(prog: Program, ops: Operands, DQ: tma.tensor_descriptor) -> None:
    """The dQ warp. It adds staged tiles to the sum, and takes and passes a deterministic call's turns."""
    if DQ is not None:
        _add_staged(prog, ops, DQ)
    elif prog.turns is not None:
        for n in range(prog.iterations):
            _wait_turn(prog, n)
            pipeline.mark_full(ops.dq, n)
            pipeline.wait_empty(ops.dq, n + 1)
            _pass_turn(prog, ops, n, "release")


@gluon.jit
def _add_staged(prog: Program, ops: Operands, DQ: tma.tensor_descriptor) -> None:
    """Add staged tiles by TMA. A turn is passed on one iteration late, so its additions have arrived."""
    for n in range(prog.iterations):
        head, row = head_and_row(prog, n)
        if prog.turns is not None:
            _wait_turn(prog, n)
        for half in gl.static_range(2):
            pipeline.wait_full(ops.dq, 2 * n + half)
            at = [batch_head_of(prog, head), row // 64, half * DQ.block_type.shape[2], 0]
            add_to_global(DQ, at, ops.dq.slots.index(pipeline.stage_of(ops.dq, 2 * n + half)))
            tma.store_wait(0)
            pipeline.release(ops.dq, 2 * n + half)
        if prog.turns is not None and n > 0:
            pipeline.wait_for_writes(2)
            _pass_turn(prog, ops, n - 1, "relaxed")
    if prog.turns is not None:
        pipeline.wait_for_writes(0)
        _pass_turn(prog, ops, prog.iterations - 1, "relaxed")


@gluon.jit
def _tile_of(prog: Program, n: gl.tensor) -> gl.tensor:
    head, row = head_and_row(prog, n)
    return batch_head_of(prog, head) * gl.cdiv(prog.n_queries, 64) + row // 64


@gluon.jit
def _wait_turn(prog: Program, n: gl.tensor) -> None:
    """Wait for the earlier keys' programs, which add to the tiles of queries below `shared_below`."""
    shared_below = gl.load(prog.spans + prog.n_keys + prog.work.first - 1, prog.work.first > 0, 0)
    ours = gl.where(head_and_row(prog, n)[1] < shared_below, prog.work.first, 0)
    while gl.load(prog.turns + 1 + _tile_of(prog, n), volatile=True) != ours:
        pass


@gluon.jit
def _pass_turn(prog: Program, ops: Operands, n: gl.tensor, ORDER: gl.constexpr) -> None:
    gl.atomic_xchg(prog.turns + 1 + _tile_of(prog, n), prog.work.first + ops.k.shape[3], sem=ORDER)
