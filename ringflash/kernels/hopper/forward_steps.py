"""The forward kernel's hot loop, and its three ways of choosing the score that weights are relative to.

TRACK keeps the running maximum. HOLD leaves it where it is, which spares a third of the instructions:
any real score will do while the sums stay in range. FOLLOW is for FP8, whose range is small: each
tile's weights are relative to that tile's own maximum.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ringflash.kernels.hopper.pipeline import (
    Channel,
    by_row,
    column_numbers,
    in_spans,
    left_operand,
    meet,
    pass_by,
    plain,
    release,
    start_product,
    tile,
    wait_filled,
)
from ringflash.kernels.scores import Shaping, Token, dropped, key_tokens, logits
from ringflash.kernels.sweeps import Sweep, within

TRACK, HOLD, FOLLOW = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)
TURN = gl.constexpr(8)  # named barriers 8 and 9: whose turn it is to start products


class Channels(NamedTuple):
    q: Channel
    k: Channel
    v: Channel


class Rows(NamedTuple):
    """What stays the same along a warpgroup's sweep."""

    q: gl.shared_memory_descriptor
    sweep: Sweep
    end: gl.tensor  # the keys' tiles are the items end - count to end - 1, from the last key to the first
    lo: gl.tensor
    hi: gl.tensor
    slope: gl.tensor
    query: Token
    scale: gl.tensor  # of FP8 queries
    key_scales: gl.tensor  # where those of FP8 keys are, one a tile


class Sums(NamedTuple):
    m: gl.tensor
    l: gl.tensor
    o: gl.tensor
    unit: gl.tensor  # under FOLLOW, the score that `o` and `p` are relative to
    p: gl.tensor  # the weights that `o` still lacks. Carried as 16 bits, they would cost 64 instructions more


@gluon.jit
def first_key(sweep: Sweep, end: gl.tensor, n: gl.tensor, STEP: gl.constexpr) -> gl.tensor:
    return gl.multiple_of(sweep.start + (end - 1 - n) * STEP, 2)


@gluon.jit
def start_sweep(
    m: gl.tensor,
    l: gl.tensor,
    o: gl.tensor,
    rows: Rows,
    channels: Channels,
    shaping: Shaping,
    WAY: gl.constexpr,
) -> Sums:
    n = rows.end - rows.sweep.count
    wait_filled(channels.k, n)
    s = start_product(rows.q, tile(channels.k, n).permute((1, 0)))
    key, key_scale = _keys_of(rows, channels, shaping, n, WAY)
    s = plain(warpgroup_mma_wait(0, deps=[s]))
    release(channels.k, n)
    p, m, l, unit, decay = _softmax(s, m, l, m, rows, key, key_scale, shaping, n, WAY)
    wait_filled(channels.k, n + 1, n + 1 < rows.end)
    return Sums(m, l, o * by_row(decay, o), unit, p)


@gluon.jit
def continue_sweep(
    sums: Sums,
    rows: Rows,
    channels: Channels,
    shaping: Shaping,
    begin: gl.tensor,
    end: gl.tensor,
    WAY: gl.constexpr,
    HALF: gl.constexpr,
) -> Sums:
    """Tile n's scores and softmax overlap tile n - 1's product with the values."""
    m, l, o, unit, p = sums
    for n in range(begin, end):
        v = _values(channels, n - 1)
        last_p = left_operand(p, v)
        meet(TURN + HALF)
        s = start_product(rows.q, tile(channels.k, n).permute((1, 0)))
        wait_filled(channels.v, n - 1)
        pv = warpgroup_mma(last_p, v, o, is_async=True)
        pass_by(TURN + 1 - HALF)
        key, key_scale = _keys_of(rows, channels, shaping, n, WAY)
        s = plain(warpgroup_mma_wait(1, deps=[s]))
        release(channels.k, n)
        p, m, l, unit, decay = _softmax(s, m, l, unit, rows, key, key_scale, shaping, n, WAY)
        wait_filled(channels.k, n + 1, n + 1 < rows.end)  # its branch keeps the next wait below the softmax
        o = warpgroup_mma_wait(0, deps=[pv])
        release(channels.v, n - 1)
        if WAY != HOLD:
            o *= by_row(decay, o)
    return Sums(m, l, o, unit, p)


@gluon.jit
def end_sweep(sums: Sums, rows: Rows, channels: Channels, HALF: gl.constexpr) -> gl.tensor:
    """`sums.o` with the last tile added."""
    release(channels.q, HALF)
    v = _values(channels, rows.end - 1)
    p = left_operand(sums.p, v)
    wait_filled(channels.v, rows.end - 1)
    o = warpgroup_mma_wait(0, deps=[warpgroup_mma(p, v, sums.o, is_async=True)])
    release(channels.v, rows.end - 1)
    return o


@gluon.jit
def _values(channels: Channels, n: gl.tensor) -> gl.shared_memory_descriptor:
    """A (keys, dim) tile. In FP8 the tensor cores want it stored the other way round."""
    v = tile(channels.v, n)
    return v.permute((1, 0)) if v.dtype == gl.float8e4nv else v


@gluon.jit
def _keys_of(
    rows: Rows, channels: Channels, shaping: Shaping, n: gl.tensor, WAY: gl.constexpr
) -> tuple[Token, gl.tensor]:
    STEP: gl.constexpr = channels.k.slots.shape[3]
    first = first_key(rows.sweep, rows.end, n, STEP)
    scale = gl.load(rows.key_scales + first // STEP) if WAY == FOLLOW else 1.0
    return key_tokens(shaping, first + column_numbers(STEP)[None, :]), scale


@gluon.jit
def _softmax(
    s: gl.tensor,
    m: gl.tensor,
    l: gl.tensor,
    unit: gl.tensor,
    rows: Rows,
    key: Token,
    key_scale: gl.tensor,
    shaping: Shaping,
    n: gl.tensor,
    WAY: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """The weights of tile n, the new m, l and unit, and the factor on `o` so far."""
    STEP: gl.constexpr = s.shape[1]
    factor = gl.full_like(m, shaping.factor)
    if WAY == FOLLOW and shaping.inner is None and shaping.slopes is None:
        factor *= rows.scale * key_scale
    elif WAY == FOLLOW:
        s *= (rows.scale * key_scale)[:, None]
    x = logits(s, shaping, rows.slope, rows.query, key, True)[0]
    if not within(rows.end - 1 - n, rows.sweep.full_from, rows.sweep.full_to):
        first = first_key(rows.sweep, rows.end, n, STEP)
        x = gl.where(in_spans(rows.lo - first, rows.hi - first, STEP), x, float("-inf"))

    decay = 1.0
    if WAY == FOLLOW:
        top = gl.max(x, 1) * factor
        m_new = gl.maximum(m, top)
        unit_new = gl.maximum(top, m_new - 40) - 8  # weights reach 256, and `o` stays within fp32
        p = gl.exp2(x * factor[:, None] - unit_new[:, None])
        l = l * gl.exp2(m - m_new) + gl.sum(p, 1) * gl.exp2(unit_new - m_new)
        m, unit, decay = m_new, unit_new, gl.exp2(unit - unit_new)
    else:
        if WAY == TRACK:
            m_new = gl.maximum(m, gl.max(x, 1) * factor)
            m, decay = m_new, gl.exp2(m - m_new)
        p = gl.exp2(x * factor[:, None] - m[:, None])
        l = l * decay + gl.sum(p, 1)
    return dropped(p, shaping, rows.query, key), m, l, unit, decay
