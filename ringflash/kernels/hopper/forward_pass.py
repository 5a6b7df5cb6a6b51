"""The forward kernel: a producer warp loads by TMA, and two warpgroups ping-pong on the tensor cores.

A program takes one task after another: 128 queries of a head, whose keys it reads from the last tile to the
first. It ends after a few, so that NCCL's kernels find a free multiprocessor. `WG` is a warpgroup's number,
0 or 1. Each computes 64 of the queries.

bfloat16 has fp32's range, so the running maximum is frozen once every row has seen an unmasked score. If
a row's sum then grows too large, the row is not stored, and a second attempt tracks the maximum throughout.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ringflash.kernels import fp8
from ringflash.kernels.common import tile_shares
from ringflash.kernels.common.launcher import Launcher
from ringflash.kernels.common.operands import RUN_TIME_ARGUMENTS, early_tiles, state_and_result
from ringflash.kernels.common.score_mod import ScoreMod
from ringflash.kernels.contract import AttentionParams, Keys, Queries, Result, State
from ringflash.kernels.hopper import pipeline
from ringflash.kernels.hopper.forward_mainloop import consume
from ringflash.kernels.hopper.forward_softmax import Pipelines, first_key
from ringflash.kernels.hopper.forward_state import Outputs
from ringflash.kernels.hopper.forward_tasks import (
    Attempt,
    Launch,
    Queue,
    Task,
    new_task_list,
    read_task,
    schedule_tasks,
)
from ringflash.kernels.hopper.schedule import Schedule, schedule_of

_WIDEST = 256  # The widest output that fits in registers. A wider one takes a launch for each slice.


def forward(
    queries: Queries, keys: Keys, params: AttentionParams, before: State | None, after: State | Result
) -> None:
    q, k, v, scales = queries.q, keys.k, keys.v, None
    (_, n_queries, heads, _), (_, n_keys, kv_heads, _) = q.shape, k.shape
    (state, result), is_final = state_and_result(queries, before, after), isinstance(after, Result)
    all_tiles = before is None or (is_final and not queries.early)
    value_dim = after[0 if is_final else 2].shape[3]
    widest = max(q.shape[3] - params.fp8 * fp8.TAIL.value, value_dim)
    block_n = 64 if widest > 128 else 128
    if params.fp8:
        (q, k, scales), v = fp8.operands(q, k, block_n), fp8.dequantize(v, value_dim, torch.bfloat16, False)
    for column in range(0, value_dim, _WIDEST):
        schedule, programs = schedule_of(q, k, keys.mask, all_tiles, is_final)
        if not programs:
            return
        # Every slice starts from the same m and l, so only the last may update them.
        is_last_slice = column + _WIDEST >= value_dim
        sums = state[:2] if is_last_slice else (state.m.clone(), state.l.clone())
        _launch(
            programs,
            pipeline.tma_descriptor(q, 64),
            pipeline.tma_descriptor(k, block_n),
            pipeline.tma_descriptor(
                v[..., column:] if column else v, block_n, min(pipeline.width_of(v), _WIDEST)
            ),
            Outputs(*sums, state.o, *result, params.sinks, column if widest > _WIDEST else None),
            ScoreMod.of(params, queries, keys),
            scales,
            *tile_shares.arguments(keys.shares if is_last_slice else None),
            *schedule,
            *early_tiles(queries, keys),
            int(is_final),
            keys.mask.by_query,
            keys.mask.by_query.shape[0],
            n_queries,
            n_keys,
            heads,
            heads // kv_heads,
            int(before is not None),
            value_dim,
        )


@gluon.jit(do_not_specialize=RUN_TIME_ARGUMENTS)
def forward_kernel(
    Q: tma.tensor_descriptor,
    K: tma.tensor_descriptor,
    V: tma.tensor_descriptor,
    outputs: Outputs,
    mod: ScoreMod,
    scales: fp8.Scales,
    shares: gl.tensor,
    shares_stride: gl.tensor,
    counter: gl.tensor,
    order: gl.tensor,
    entries: gl.tensor,
    all_heads: gl.tensor,
    heads_per_wave: gl.tensor,
    tasks_per_program: gl.tensor,
    last_blocks: gl.tensor,
    block: gl.tensor,
    is_final: gl.tensor,
    by_query: gl.tensor,
    mask_rows: gl.tensor,
    n_queries: gl.tensor,
    n_keys: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    has_state: gl.tensor,
    VALUE_DIM: gl.constexpr,
) -> None:
    BLOCK_N: gl.constexpr = K.block_type.shape[2]
    MAY_FREEZE: gl.constexpr = V.dtype == gl.bfloat16 and mod.slopes is None  # ALiBi's scores may keep rising
    STAGES: gl.constexpr = 3 if scales is not None else 2 if K.block_type.nbytes <= 32768 else 1
    Q_SLOTS: gl.constexpr = 4 if Q.block_type.nbytes <= 16384 else 2
    ALIGN: gl.constexpr = 2 if scales is None else BLOCK_N
    call = Launch(by_query, mask_rows, n_queries, n_keys, heads, group, has_state, shares, shares_stride)
    schedule = Schedule(counter, order, entries, all_heads, heads_per_wave, tasks_per_program)
    queue = Queue(schedule, last_blocks, block, is_final)
    keys = pipeline.new_pipeline(pipeline.slots_for(K, STAGES), STAGES, 1, 2)
    values = pipeline.new_pipeline(pipeline.slots_for(V, STAGES), STAGES, 1, 2)
    pipes = Pipelines(
        pipeline.new_pipeline(pipeline.slots_for(Q, Q_SLOTS), Q_SLOTS, 1, 1), keys, values, new_task_list()
    )
    ROWS: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    none = gl.zeros([128], gl.int32, ROWS)  # For each row, one overflow bit a task.
    overflowed = gl.allocate_shared_memory(gl.int32, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]), none)
    fence_async_shared()
    number, first_task, first_tile = 0, 0, 0
    while number < 2:
        attempt = Attempt(number, first_task, first_tile)
        shared = (call, pipes, outputs, mod, scales, overflowed, attempt)
        first_task, first_tile = gl.warp_specialize(
            [
                (consume, (shared, gl.constexpr(MAY_FREEZE), VALUE_DIM, gl.constexpr(0))),
                (_consume_only, (shared, gl.constexpr(MAY_FREEZE), VALUE_DIM, gl.constexpr(1))),
                (_load, (call, pipes, attempt, Q, K, V)),
                (
                    schedule_tasks,
                    (call, queue, pipes.tasks, attempt, gl.constexpr(BLOCK_N), gl.constexpr(ALIGN)),
                ),
            ],
            [4, 1, 1],
            [240, 24, 24],
        )
        number += gl.where(gl.max(overflowed.load(ROWS), 0) > 0, 1, 2) if MAY_FREEZE else 2


_launch = Launcher(forward_kernel, num_warps=4, enable_fp_fusion=True)


@gluon.jit
def _consume_only(
    shared: gl.tuple, MAY_FREEZE: gl.constexpr, VALUE_DIM: gl.constexpr, WG: gl.constexpr
) -> None:
    """`consume` without its result, since only the first partition of the warps may return values."""
    consume(shared, MAY_FREEZE, VALUE_DIM, WG)


@gluon.jit
def _load(
    call: Launch,
    pipes: Pipelines,
    attempt: Attempt,
    Q: tma.tensor_descriptor,
    K: tma.tensor_descriptor,
    V: tma.tensor_descriptor,
) -> None:
    """The producer warp. It loads values one tile behind the keys, in the order of use, across tasks too."""
    Q_IS_FREE: gl.constexpr = pipes.q.slots.shape[0] == 4
    item, n, values_at = attempt.first_task, attempt.first_tile, (0, 0, 0)
    pipeline.wait_full(pipes.tasks, item)
    task = read_task(pipes.tasks, 0)
    while task.kv_range.count > 0:
        kv_head, begin, end = task.head // call.group, n, n + task.kv_range.count
        if Q_IS_FREE:
            _load_queries(pipes, Q, task, item)
        while n < end:
            pipeline.release(pipes.tasks, item, n == gl.maximum(end - 2, begin))
            key = first_key(task.kv_range, end, n, K.block_type.shape[2])
            pipeline.tma_load(pipes.k, n, K, [task.batch, kv_head, key, 0])
            _load_values(pipes, V, attempt, n - 1, values_at)
            if not Q_IS_FREE and n == begin:
                _load_queries(pipes, Q, task, item)
            n, values_at = n + 1, (task.batch, kv_head, key)
        item += 1
        pipeline.wait_full(pipes.tasks, item)
        task = read_task(pipes.tasks, item - attempt.first_task)
    pipeline.release(pipes.tasks, item)
    _load_values(pipes, V, attempt, n - 1, values_at)
    for half in gl.static_range(2):  # The consumers learn of each task, and of the end, from its queries.
        pipeline.wait_empty(pipes.q, 2 * item + half)
        pipeline.mark_full(pipes.q, 2 * item + half)


@gluon.jit
def _load_queries(pipes: Pipelines, Q: tma.tensor_descriptor, task: Task, item: gl.tensor) -> None:
    for half in gl.static_range(2):
        pipeline.tma_load(pipes.q, 2 * item + half, Q, [task.batch, task.head, task.first + 64 * half, 0])


@gluon.jit
def _load_values(
    pipes: Pipelines, V: tma.tensor_descriptor, attempt: Attempt, n: gl.tensor, at: gl.tuple
) -> None:
    batch, kv_head, key = at
    if n >= attempt.first_tile:
        pipeline.tma_load(pipes.v, n, V, [batch, kv_head, key, 0])
