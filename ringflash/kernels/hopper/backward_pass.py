"""The backward kernel: a program holds BLOCK_N keys, and accumulates their dK and dV in registers.

A producer warp loads tiles of 64 queries by TMA, and two warpgroups (`WG` 0 and 1) compute, in one of the
loops of `backward_narrow` and `backward_wide`. `backward_dq` adds each tile's dQ to global memory.
"""

import math

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ringflash.base.masks.spec import BlockMask
from ringflash.kernels.common import tile_lists, tile_ranges
from ringflash.kernels.common.launcher import Launcher
from ringflash.kernels.common.operands import RUN_TIME_ARGUMENTS
from ringflash.kernels.common.score_mod import ScoreMod
from ringflash.kernels.common.target import current_target
from ringflash.kernels.common.tile_ranges import TileRange, WorkTile
from ringflash.kernels.contract import AttentionParams, Gradients, Keys, Queries
from ringflash.kernels.hopper import pipeline
from ringflash.kernels.hopper.backward_dq import serve_dq
from ringflash.kernels.hopper.backward_narrow import narrow_mainloop
from ringflash.kernels.hopper.backward_scores import (
    Operands,
    Program,
    batch_head_of,
    head_and_row,
)
from ringflash.kernels.hopper.backward_wide import dk_mainloop, dv_mainloop, half_mainloop
from ringflash.kernels.hopper.dialect import copy_to_shared, unchecked_descriptor
from ringflash.kernels.hopper.fragments import add_rows, store_rows
from ringflash.kernels.hopper.pipeline import Pipeline
from ringflash.kernels.hopper.query_sums import sums_descriptor

_ENOUGH_PROGRAMS = 5  # for each multiprocessor, so that the last ones leave little of the GPU idle


def writes_key_gradients(q: Tensor, k: Tensor, mask: BlockMask, params: AttentionParams) -> bool:
    """The kernel can write dK and dV directly if one program takes all the query heads of its keys.

    Over long spans, more than two heads at a time miss the L2 cache. That comes sooner under a window, where
    neighbouring programs never read the same queries at once.
    """
    batch, n_keys, kv_heads, dim = k.shape
    is_enough = batch * kv_heads * n_keys >= _ENOUGH_PROGRAMS * current_target().processors * 128
    longest = 1024 if mask.order.slides else 4096 if dim <= 128 else math.inf
    pays = mask.order.mean_length <= longest or q.shape[2] == 2 * kv_heads
    return (is_enough and pays) or params.deterministic or q.shape[2] == kv_heads


def backward(
    queries: Queries, keys: Keys, params: AttentionParams, dout: Tensor, stats: Tensor, sums: Gradients
) -> None:
    q, (_, n_keys, kv_heads, value_dim) = queries.q, keys.v.shape
    _, n_queries, heads, dim = q.shape
    width = max(pipeline.width_of(q), pipeline.width_of(keys.v))
    block_n = 128 if width <= 256 else 64
    grid = tile_ranges.key_grid(q, keys, block_n, params.deterministic or sums.dk.dtype != torch.float32)
    lists = tile_lists.by_key(keys, block_n, 64, grid.heads_per_program)
    for part in range(1 if width <= 128 else 2):
        turns = None  # How many programs have started; then for each tile of dQ, the next keys to add to it.
        if params.deterministic and (width != 256 or part):  # The launch for dV alone adds nothing to dQ.
            turns = torch.zeros(1 + sums.dq.shape[:3].numel(), dtype=torch.int32, device=q.device)
        _launch(
            grid.programs,
            pipeline.tma_descriptor(q, 64, min(width, 256)),
            pipeline.tma_descriptor(dout, 64, min(width, 256)),
            pipeline.tma_descriptor(keys.k, block_n, width if width > 128 else None),
            pipeline.tma_descriptor(keys.v, block_n, width if width > 256 else None),
            unchecked_descriptor(stats, (stats.numel(),), (1,), (64,)),
            sums_descriptor(sums.dq, pipeline.width_of(q) // 2) if width <= 128 else None,
            sums,
            ScoreMod.of(params, queries, keys),
            params.scale,
            keys.mask.by_key,
            keys.mask.by_key.shape[0],
            n_queries,
            n_keys,
            heads,
            heads // kv_heads,
            grid.heads_per_program,
            grid.heads_per_wave,
            0 if params.deterministic else keys.mask.order.busiest_key // block_n,
            turns,
            *lists,
            dim,
            value_dim,
            sums.joint_width,
            part,
        )


@gluon.jit(do_not_specialize=RUN_TIME_ARGUMENTS)
def backward_kernel(
    Q: tma.tensor_descriptor,
    DOut: tma.tensor_descriptor,
    K: tma.tensor_descriptor,
    V: tma.tensor_descriptor,
    Stats: tma.tensor_descriptor,
    DQ: tma.tensor_descriptor,
    sums: gl.tuple,  # `Gradients`
    mod: ScoreMod,
    scale: gl.tensor,
    by_key: gl.tensor,
    mask_rows: gl.tensor,
    n_queries: gl.tensor,
    n_keys: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    heads_per_program: gl.tensor,
    heads_per_wave: gl.tensor,
    first_tile: gl.tensor,
    turns: gl.tensor,
    lists: gl.tensor,
    lists_stride: gl.tensor,
    DIM: gl.constexpr,
    VALUE_DIM: gl.constexpr,
    JOINT_WIDTH: gl.constexpr,
    PART: gl.constexpr,
) -> None:
    BLOCK_N: gl.constexpr = K.block_type.shape[2]
    # A program that waits its turn must only wait for programs that have started.
    index = gl.program_id(0) if turns is None else gl.atomic_add(turns, 1, sem="relaxed")
    # Keys are taken in a circle, from the busiest on. Sorted by their work, they would miss the L2 cache.
    work = tile_ranges.work_tile_of(
        n_keys, heads, group, heads_per_program, heads_per_wave, BLOCK_N, False, index
    )
    first = (work.first // BLOCK_N + first_tile) % gl.cdiv(n_keys, BLOCK_N) * BLOCK_N
    work = WorkTile(work.batch, work.head, work.kv_head, first)
    spans = tile_ranges.spans_of(by_key, mask_rows, work.batch, n_keys)
    q_range = tile_ranges.tile_range_of(spans, n_keys, first, BLOCK_N, 64, 64)
    if turns is not None:  # Keys that no query sees must still pass the turn on, within a tile of queries.
        is_inside = gl.load(spans + first) > q_range.start
        count = gl.maximum(q_range.count, is_inside.to(gl.int32))
        q_range = TileRange(q_range.start, count, q_range.full_from, q_range.full_to)
    own_list, iterations = None, q_range.count * heads_per_program
    if lists is not None:
        head_set = (work.batch * heads + work.head) // heads_per_program
        own_list = tile_lists.list_of(lists, lists_stride, head_set, n_keys, first, BLOCK_N)
        iterations = gl.load(own_list)
    if iterations == 0:
        return

    IS_NARROW: gl.constexpr = DQ is not None
    ONLY_DV: gl.constexpr = K.block_type.shape[3] == 256 and PART == 0
    # From the last queries on, a document's programs read the same tiles at once, and turns come in order.
    # But for a pair of narrow heads, starting at the diagonal is 2% faster.
    IS_REVERSED: gl.constexpr = turns is not None or sums.dk.dtype.element_ty != gl.float32 or not IS_NARROW
    prog = Program(
        work,
        q_range,
        spans,
        n_queries,
        n_keys,
        heads,
        heads // group,
        heads_per_program,
        scale,
        gl.constexpr(IS_REVERSED),
        gl.constexpr(JOINT_WIDTH),
        turns,
        own_list,
        iterations,
    )
    # No barrier may go unused: Triton would reuse its memory without invalidating it.
    exchange = 0 if ONLY_DV else _exchange(Q, 1 if BLOCK_N == 128 and not IS_NARROW else 2, BLOCK_N)
    if IS_NARROW:
        exchange = Pipeline(exchange, pipeline.barriers(2, 2), None)
        dq = pipeline.new_pipeline(pipeline.slots_for(DQ, 4), 4, 1, 1)
    else:
        dq = 0 if turns is None else Pipeline(None, pipeline.barriers(1, 1), pipeline.barriers(1, 2))
    SLOTS: gl.constexpr = 4 if IS_NARROW or ONLY_DV else 2
    queries = pipeline.new_pipeline(pipeline.slots_for(Q, SLOTS), 4 if ONLY_DV else 2, 1, 2)
    stats = gl.allocate_shared_memory(gl.float32, [SLOTS, 64], Stats.layout)
    ops = Operands(
        pipeline.slots_for(K, 1),
        None if ONLY_DV else pipeline.slots_for(V, 1),
        pipeline.barriers(1, 1),
        queries,
        stats,
        dq,
    )
    fence_async_shared()
    shared = (prog, ops, exchange, sums, mod)
    gl.warp_specialize(
        [
            (_compute, (shared, DIM, VALUE_DIM, PART, gl.constexpr(0))),
            (_compute, (shared, DIM, VALUE_DIM, PART, gl.constexpr(1))),
            (_load, (prog, ops, (Q, DOut, K, V, Stats), PART)),
            (serve_dq, (prog, ops, DQ)),
        ],
        [4, 1, 1],
        [240, 24, 24],
    )


_launch = Launcher(backward_kernel, num_warps=4, enable_fp_fusion=True)


@gluon.jit
def _exchange(
    Q: tma.tensor_descriptor, COUNT: gl.constexpr, KEYS: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Allocate the shared memory in which the warpgroups put their shares of P or dS together."""
    return gl.allocate_shared_memory(Q.dtype, [COUNT, KEYS, 64], gl.NVMMASharedLayout(KEYS, 16, rank=2))


@gluon.jit
def _load(prog: Program, ops: Operands, sources: gl.tuple, PART: gl.constexpr) -> None:
    Q, DOut, K, V, Stats = sources
    batch, _, kv_head, first = prog.work
    mbarrier.expect(ops.loaded.index(0), K.block_type.nbytes + (0 if ops.v is None else V.block_type.nbytes))
    copy_to_shared(K, [batch, kv_head, first, 0], ops.loaded.index(0), ops.k.index(0))
    if ops.v is not None:
        copy_to_shared(V, [batch, kv_head, first, 0], ops.loaded.index(0), ops.v.index(0))
    PER_ITEM: gl.constexpr = ops.stats.shape[0] // ops.queries.full.shape[0]
    TILES: gl.constexpr = 4 if ops.k.shape[4] > 256 else 2  # of an iteration; see `half_mainloop`
    for n in range(prog.iterations):
        head, row = head_and_row(prog, n)
        for i in gl.static_range(TILES):
            item = TILES // PER_ITEM * n + i // PER_ITEM
            if i % PER_ITEM == 0:
                full = pipeline.acquire(
                    ops.queries, item, PER_ITEM * (Q.block_type.nbytes + Stats.block_type.nbytes)
                )
            slot = PER_ITEM * pipeline.stage_of(ops.queries, item) + i % PER_ITEM
            at = [batch, head, row, 256 if TILES == 4 and i // 2 == PART else 0]
            copy_to_shared(DOut if i % 2 else Q, at, full, ops.queries.slots.index(slot))
            stats_row = (2 * batch_head_of(prog, head) + i % 2) * tile_ranges.padded(prog.n_queries)
            copy_to_shared(Stats, [stats_row + row], full, ops.stats.index(slot))


@gluon.jit
def _compute(
    shared: gl.tuple, DIM: gl.constexpr, VALUE_DIM: gl.constexpr, PART: gl.constexpr, WG: gl.constexpr
) -> None:
    prog, ops, exchange, sums, mod = shared
    mbarrier.wait(ops.loaded.index(0), 0)
    if ops.k.shape[4] <= 128:
        dk, dv = narrow_mainloop(prog, ops, exchange, mod, WG)
        _write(sums.dk, dk * prog.scale, prog, 64 * WG, 0, DIM)
        _write(sums.dv, dv, prog, 64 * WG, 0, VALUE_DIM)
    elif ops.k.shape[4] > 256:
        dk, dv = half_mainloop(prog, ops, exchange, mod, sums.dq, DIM, PART, WG)
        _write(sums.dk, dk * prog.scale, prog, 0, 256 * PART + 128 * WG, DIM)
        _write(sums.dv, dv, prog, 0, 256 * PART + 128 * WG, VALUE_DIM)
    elif PART == 0:
        dv = dv_mainloop(prog, ops, mod, 256 if VALUE_DIM > 128 else 128, WG)
        _write(sums.dv, dv, prog, 64 * WG, 0, VALUE_DIM)
    else:
        dk = dk_mainloop(prog, ops, exchange, mod, sums.dq, DIM, WG)
        _write(sums.dk, dk * prog.scale, prog, 64 * WG, 0, DIM)


@gluon.jit
def _write(
    total: gl.tensor, x: gl.tensor, prog: Program, ROW: gl.constexpr, COLUMN: gl.constexpr, DIM: gl.constexpr
) -> None:
    """Write this program's tile of dK or dV from (ROW, COLUMN) on, or add it if `total` is fp32."""
    WIDTH: gl.constexpr = prog.joint_width if prog.joint_width else DIM
    first, stride = prog.work.first + ROW, prog.kv_heads * WIDTH
    total += (
        (prog.work.batch.to(gl.int64) * prog.n_keys + first) * stride + prog.work.kv_head * WIDTH + COLUMN
    )
    if total.dtype.element_ty == gl.float32:
        add_rows(total, x, prog.n_keys - first, stride, DIM - COLUMN)
    else:
        store_rows(total, x, prog.n_keys - first, stride, DIM - COLUMN)
