"""The forward kernel's hot loop in FP8.

Products take half as long, so the softmax bounds it: each tile's scores are computed a tile ahead,
and a warpgroup never waits for them. FP8's range is small, so a tile's weights are relative to that
tile's own maximum. The tensor cores keep only 14 bits of an FP8 sum, so each block of values is
summed by itself, and then added to a total in shared memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ringflash.kernels.common.score_mod import Shaping, Token, dropped
from ringflash.kernels.fp8 import VALUE_BLOCK, Scales
from ringflash.kernels.hopper.forward_steps import (
    TURN,
    Channels,
    Rows,
    first_key,
    keys_of,
    masked_logits,
    start_scores,
)
from ringflash.kernels.hopper.pipeline import (
    by_row,
    left_operand,
    meet,
    pass_by,
    plain,
    release,
    tile,
    wait_filled,
    zeros,
)


@gluon.jit
def sweep_fp8(
    total_m: gl.tensor,
    total_l: gl.tensor,
    o: gl.tensor,
    rows: Rows,
    channels: Channels,
    shaping: Shaping,
    scales: Scales,
    HALF: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    STEP: gl.constexpr = channels.k.slots.shape[3]
    total = gl.allocate_shared_memory(gl.float32, o.shape, gl.SwizzledSharedLayout(8, 1, 4, [1, 0]), o)
    begin = rows.end - rows.sweep.count
    key, scale = _tile_facts(rows, channels, shaping, scales, begin)
    wait_filled(channels.k, begin)
    s = warpgroup_mma_wait(0, deps=[start_scores(rows, channels, begin)])
    release(channels.k, begin)
    wait_filled(channels.k, begin + 1, begin + 1 < rows.end)
    x, m, unit = _exponents(s, total_m, rows, key, scale, shaping, begin)
    l, block, decay = gl.zeros_like(_thread_sums(x)), zeros(o.shape[1], 32), gl.zeros_like(m)

    for n in range(begin, rows.end):
        more = n + 1 < rows.end  # If not, the next scores are of a stale tile, and are all masked.
        next_key, scale = _tile_facts(rows, channels, shaping, scales, n + more.to(gl.int32))
        s = start_scores(rows, channels, n + 1)
        wait_filled(channels.v, n)
        meet(TURN + HALF)  # Here the warpgroups take turns on the exponentials.
        p, v = gl.exp2(x), tile(channels.v, n).permute((1, 0))
        l = l * by_row(decay, l) + _thread_sums(p)
        p = left_operand(dropped(p, shaping, rows.query, keys_of(rows, channels, shaping, n)), v)
        pv = warpgroup_mma(p, v, block * by_row(decay, block), is_async=True)
        pass_by(TURN + 1 - HALF)
        s = warpgroup_mma_wait(1, deps=[s])
        x, m, next_unit = _exponents(s, m, rows, next_key, scale, shaping, n + 1)
        wait_filled(channels.k, n + 2, n + 2 < rows.end)  # Its branch keeps the next wait below the maximum.
        block = warpgroup_mma_wait(0, deps=[pv])
        release(channels.k, n + 1, more)
        release(channels.v, n)
        decay = gl.exp2(unit - next_unit)

        first = first_key(rows.sweep, rows.end, n, STEP)
        if (first % VALUE_BLOCK == 0) | ~more:
            old, new = gl.exp2(total_m - m), gl.exp2(unit - m)
            share = block * by_row(new * gl.load(scales.v + first // STEP), block)
            total.store(total.load(block.type.layout) * by_row(old, block) + share)
            total_l = total_l * old + gl.convert_layout(gl.sum(l, 1), m.type.layout) * new
            total_m, l, block = m, gl.zeros_like(l), zeros(o.shape[1], 32)
        unit = next_unit
    release(channels.q, HALF)
    return total_m, total_l, total.load(o.type.layout)


@gluon.jit
def _thread_sums(p: gl.tensor) -> gl.tensor:
    """(64, 4): the share of a row's sum that each of its four threads holds. No data moves."""
    return gl.sum(gl.sum(p.reshape([64, p.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def _tile_facts(
    rows: Rows, channels: Channels, shaping: Shaping, scales: Scales, n: gl.tensor
) -> tuple[Token, gl.tensor]:
    """Tile n's keys, and the scale of each row's products with them."""
    key_scale = gl.load(scales.k + rows.sweep.start // channels.k.slots.shape[3] + (rows.end - 1 - n))
    return keys_of(rows, channels, shaping, n), scales.q * key_scale


@gluon.jit
def _exponents(
    s: gl.tensor, m: gl.tensor, rows: Rows, key: Token, scale: gl.tensor, shaping: Shaping, n: gl.tensor
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Tile n's log-weights, the running maximum, and the score that those weights are relative to."""
    if shaping.inner is None and shaping.slopes is None:
        x, factor = masked_logits(plain(s), rows, key, shaping, n), scale * shaping.factor
    else:
        x = masked_logits(plain(s) * scale[:, None], rows, key, shaping, n)
        factor = gl.full_like(m, shaping.factor)
    top = gl.max(x, 1) * factor
    m = gl.maximum(m, top)
    unit = gl.maximum(top, m - 40) - 8  # Weights reach 256, and the sums stay within fp32.
    return x * factor[:, None] - unit[:, None], m, unit
