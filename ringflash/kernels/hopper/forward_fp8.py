"""The forward kernel's consumers in FP8.

Matmuls take half as long, so the softmax is the bottleneck. Scores are computed one tile ahead, so that
a warpgroup never waits for them. FP8's range is small, so a tile's weights are relative to that tile's
own maximum. The tensor cores accumulate FP8 matmuls in only 14 bits, so each block of values is summed
by itself, and then added to an fp32 total in shared memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ringflash.kernels.common.score_mod import ScoreMod, TokenInfo, dropped
from ringflash.kernels.fp8 import TAIL, VALUE_BLOCK, Scales
from ringflash.kernels.hopper.forward_mainloop import (
    PINGPONG,
    LoopArgs,
    Pipelines,
    first_key,
    key_info_of,
    loop_args,
    masked_logits,
    start_scores,
)
from ringflash.kernels.hopper.forward_state import (
    Outputs,
    QueryTile,
    batch_head_of,
    load_output,
    load_sums,
    pointers,
    query_tile,
    store,
)
from ringflash.kernels.hopper.forward_tasks import Call, read_task
from ringflash.kernels.hopper.pipeline import (
    barrier_arrive,
    barrier_sync,
    by_row,
    left_operand,
    release,
    row_numbers,
    row_sums,
    thread_sums,
    tile,
    to_16bit_layout,
    wait_full,
    zeros,
)


@gluon.jit
def consume_fp8(
    call: Call,
    pipes: Pipelines,
    outputs: Outputs,
    mod: ScoreMod,
    scales: Scales,
    VALUE_DIM: gl.constexpr,
    WG: gl.constexpr,
) -> gl.tuple:
    BLOCK_N: gl.constexpr = pipes.k.slots.shape[3]
    nth, n = 0, 0
    if WG == 1:
        barrier_arrive(PINGPONG)
    wait_full(pipes.q, WG)
    task = read_task(pipes.tasks, 0)
    while task.kv_range.count > 0:
        q_tile = query_tile(call, task, WG)
        loop = loop_args(call, pipes, mod, q_tile, task, WG, n)
        m, l = load_sums(outputs, q_tile, call.has_state > 0, BLOCK_N)
        o = load_output(
            outputs, q_tile, call.has_state > 0, gl.full_like(m, 1), pipes.v.slots.shape[3], VALUE_DIM
        )
        m, l, o = _mainloop(m, l, o, loop, pipes, mod, _scales(call, pipes, scales, q_tile), WG)
        release(pipes.q, WG)
        store(outputs, q_tile, task.is_last, m, l, o, gl.full([64], True, gl.int1, l.type.layout), VALUE_DIM)
        nth, n = nth + 1, loop.end
        wait_full(pipes.q, 2 * nth + WG)
        task = read_task(pipes.tasks, nth)
    if WG == 0:
        barrier_sync(PINGPONG)
    return nth, n


@gluon.jit
def _scales(call: Call, pipes: Pipelines, scales: Scales, q_tile: QueryTile) -> Scales:
    """The FP8 scales of these queries, and pointers to those of their KV head's tiles."""
    BLOCK_N: gl.constexpr = pipes.k.slots.shape[3]
    at, exists = pointers(scales.q, q_tile, row_numbers(BLOCK_N), 0, (pipes.q.slots.shape[4] + TAIL) // 4)
    first = batch_head_of(q_tile) // call.group * (call.n_keys // BLOCK_N + 1)  # as `fp8._blocks` counts
    return Scales(gl.load(at, exists, 1.0), scales.k + first, scales.v + first)


@gluon.jit
def _mainloop(
    total_m: gl.tensor,
    total_l: gl.tensor,
    o: gl.tensor,
    loop: LoopArgs,
    pipes: Pipelines,
    mod: ScoreMod,
    scales: Scales,
    WG: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    BLOCK_N: gl.constexpr = pipes.k.slots.shape[3]
    total = gl.allocate_shared_memory(gl.float32, o.shape, gl.SwizzledSharedLayout(8, 1, 4, [1, 0]), o)
    begin = loop.end - loop.kv_range.count
    key, scale = _key_info_and_scale(loop, pipes, mod, scales, begin)
    wait_full(pipes.k, begin)
    s = warpgroup_mma_wait(0, deps=[start_scores(loop, pipes, begin)])
    release(pipes.k, begin)
    wait_full(pipes.k, begin + 1, begin + 1 < loop.end)
    x, m, unit = _exponents(s, total_m, loop, key, scale, mod, begin)
    l, block, decay = gl.zeros_like(thread_sums(x)), zeros(o.shape[1], 32), gl.zeros_like(m)

    for n in range(begin, loop.end):
        more = n + 1 < loop.end  # If not, the next scores are of a stale tile, and are all masked.
        next_key, scale = _key_info_and_scale(loop, pipes, mod, scales, n + more.to(gl.int32))
        s = start_scores(loop, pipes, n + 1)
        wait_full(pipes.v, n)
        barrier_sync(PINGPONG + WG)  # Here the warpgroups take turns on the exponentials.
        p, v = gl.exp2(x), tile(pipes.v, n).permute((1, 0))
        l = l * by_row(decay, l) + thread_sums(p)
        p = left_operand(dropped(p, mod, loop.query, key_info_of(loop, pipes, mod, n)), v)
        pv = warpgroup_mma(p, v, block * by_row(decay, block), is_async=True)
        barrier_arrive(PINGPONG + 1 - WG)
        s = warpgroup_mma_wait(1, deps=[s])
        x, m, next_unit = _exponents(s, m, loop, next_key, scale, mod, n + 1)
        # This wait is a branch, which stops the compiler from moving the next one above the maximum.
        wait_full(pipes.k, n + 2, n + 2 < loop.end)
        block = warpgroup_mma_wait(0, deps=[pv])
        release(pipes.k, n + 1, more)
        release(pipes.v, n)
        decay = gl.exp2(unit - next_unit)

        first = first_key(loop.kv_range, loop.end, n, BLOCK_N)
        if (first % VALUE_BLOCK == 0) | ~more:
            old, new = gl.exp2(total_m - m), gl.exp2(unit - m)
            share = block * by_row(new * gl.load(scales.v + first // BLOCK_N), block)
            total.store(total.load(block.type.layout) * by_row(old, block) + share)
            total_l = total_l * old + row_sums(l, BLOCK_N) * new
            total_m, l, block = m, gl.zeros_like(l), zeros(o.shape[1], 32)
        unit = next_unit
    return total_m, total_l, total.load(o.type.layout)


@gluon.jit
def _key_info_and_scale(
    loop: LoopArgs, pipes: Pipelines, mod: ScoreMod, scales: Scales, n: gl.tensor
) -> tuple[TokenInfo, gl.tensor]:
    """Tile n's `TokenInfo`, and the FP8 scale of each row's scores in that tile."""
    key_scale = gl.load(scales.k + loop.kv_range.start // pipes.k.slots.shape[3] + (loop.end - 1 - n))
    return key_info_of(loop, pipes, mod, n), scales.q * key_scale


@gluon.jit
def _exponents(
    s: gl.tensor, m: gl.tensor, loop: LoopArgs, key: TokenInfo, scale: gl.tensor, mod: ScoreMod, n: gl.tensor
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Tile n's log-weights, the running maximum, and the score that those weights are relative to."""
    if mod.prescale is None and mod.slopes is None:
        x, factor = masked_logits(to_16bit_layout(s), loop, key, mod, n), scale * mod.factor
    else:
        x = masked_logits(to_16bit_layout(s) * scale[:, None], loop, key, mod, n)
        factor = gl.full_like(m, mod.factor)
    top = gl.max(x, 1) * factor
    m = gl.maximum(m, top)
    unit = gl.maximum(top, m - 40) - 8  # Weights reach 256, and the sums stay within fp32.
    return x * factor[:, None] - unit[:, None], m, unit
