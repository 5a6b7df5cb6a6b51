"""The forward kernel's hot loop, and its two ways of choosing the score that weights are relative to.

TRACK keeps the running maximum. HOLD leaves it where it is, which spares a third of the instructions:
any real score will do while the sums stay in range.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ringflash.kernels.common.score_mod import Shaping, Token, dropped, key_tokens, logits, weights
from ringflash.kernels.common.tile_ranges import Sweep, within
from ringflash.kernels.hopper.pipeline import (
    Channel,
    by_row,
    column_numbers,
    in_spans,
    left_operand,
    meet,
    pass_by,
    release,
    start_product,
    tile,
    wait_filled,
)

TRACK, HOLD = gl.constexpr(0), gl.constexpr(1)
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


class Sums(NamedTuple):
    m: gl.tensor
    l: gl.tensor
    o: gl.tensor
    p: gl.tensor  # the weights that `o` still lacks. Carried as 16 bits, they would cost 64 instructions more


@gluon.jit
def first_key(sweep: Sweep, end: gl.tensor, n: gl.tensor, STEP: gl.constexpr) -> gl.tensor:
    return gl.multiple_of(sweep.start + (end - 1 - n) * STEP, 2)


@gluon.jit
def start_sweep(
    m: gl.tensor, l: gl.tensor, o: gl.tensor, rows: Rows, channels: Channels, shaping: Shaping
) -> Sums:
    n = rows.end - rows.sweep.count
    wait_filled(channels.k, n)
    s = start_scores(rows, channels, n)
    key = keys_of(rows, channels, shaping, n)
    s = warpgroup_mma_wait(0, deps=[s])
    release(channels.k, n)
    p, m, l, decay = _softmax(s, m, l, rows, key, shaping, n, TRACK)
    wait_filled(channels.k, n + 1, n + 1 < rows.end)
    return Sums(m, l, o * by_row(decay, o), p)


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
    m, l, o, p = sums
    for n in range(begin, end):
        v = tile(channels.v, n - 1)
        last_p = left_operand(p, v)
        meet(TURN + HALF)
        s = start_scores(rows, channels, n)
        wait_filled(channels.v, n - 1)
        pv = warpgroup_mma(last_p, v, o, is_async=True)
        pass_by(TURN + 1 - HALF)
        key = keys_of(rows, channels, shaping, n)
        s = warpgroup_mma_wait(1, deps=[s])
        release(channels.k, n)
        p, m, l, decay = _softmax(s, m, l, rows, key, shaping, n, WAY)
        wait_filled(channels.k, n + 1, n + 1 < rows.end)  # its branch keeps the next wait below the softmax
        o = warpgroup_mma_wait(0, deps=[pv])
        release(channels.v, n - 1)
        if WAY == TRACK:
            o *= by_row(decay, o)
    return Sums(m, l, o, p)


@gluon.jit
def end_sweep(sums: Sums, rows: Rows, channels: Channels, HALF: gl.constexpr) -> gl.tensor:
    """`sums.o` with the last tile added."""
    release(channels.q, HALF)
    v = tile(channels.v, rows.end - 1)
    p = left_operand(sums.p, v)
    wait_filled(channels.v, rows.end - 1)
    o = warpgroup_mma_wait(0, deps=[warpgroup_mma(p, v, sums.o, is_async=True)])
    release(channels.v, rows.end - 1)
    return o


@gluon.jit
def start_scores(rows: Rows, channels: Channels, n: gl.tensor) -> Any:
    return start_product(rows.q, tile(channels.k, n).permute((1, 0)))


@gluon.jit
def keys_of(rows: Rows, channels: Channels, shaping: Shaping, n: gl.tensor) -> Token:
    STEP: gl.constexpr = channels.k.slots.shape[3]
    return key_tokens(shaping, first_key(rows.sweep, rows.end, n, STEP) + column_numbers(STEP)[None, :])


@gluon.jit
def masked_logits(s: gl.tensor, rows: Rows, key: Token, shaping: Shaping, n: gl.tensor) -> gl.tensor:
    x = logits(s, shaping, rows.slope, rows.query, key, True)[0]
    if not within(rows.end - 1 - n, rows.sweep.full_from, rows.sweep.full_to):
        first = first_key(rows.sweep, rows.end, n, s.shape[1])
        x = gl.where(in_spans(rows.lo - first, rows.hi - first, s.shape[1]), x, float("-inf"))
    return x


@gluon.jit
def _softmax(
    s: gl.tensor,
    m: gl.tensor,
    l: gl.tensor,
    rows: Rows,
    key: Token,
    shaping: Shaping,
    n: gl.tensor,
    WAY: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """The weights of tile n, the new m and l, and the factor on `o` so far."""
    x, decay = masked_logits(s, rows, key, shaping, n), 1.0
    if WAY == TRACK:
        m_new = gl.maximum(m, gl.max(x, 1) * shaping.factor)
        m, decay = m_new, gl.exp2(m - m_new)
    p = weights(x, shaping, m[:, None])
    return dropped(p, shaping, rows.query, key), m, l * decay + gl.sum(p, 1), decay
