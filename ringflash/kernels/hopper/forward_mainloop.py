"""The forward kernel's main loop in 16 bits, with two modes of online softmax.

TRACK_MAX updates the running maximum. FREEZE_MAX leaves it as it is, which saves a third of the
instructions. Softmax may subtract any value, as long as the sums stay in range.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ringflash.kernels.common.score_mod import ScoreMod, TokenInfo, dropped, key_info, logits, weights
from ringflash.kernels.common.tile_ranges import TileRange, within
from ringflash.kernels.hopper.pipeline import (
    Pipeline,
    barrier_arrive,
    barrier_sync,
    by_row,
    column_numbers,
    in_spans,
    left_operand,
    release,
    start_matmul,
    tile,
    wait_full,
)

TRACK_MAX, FREEZE_MAX = gl.constexpr(0), gl.constexpr(1)
PINGPONG = gl.constexpr(8)  # named barriers 8 and 9: whose turn it is to issue matmuls


class Pipelines(NamedTuple):
    q: Pipeline
    k: Pipeline
    v: Pipeline


class LoopArgs(NamedTuple):
    """What stays the same throughout a warpgroup's main loop."""

    q: gl.shared_memory_descriptor
    kv_range: TileRange
    end: gl.tensor  # The KV tiles are the pipeline's items end - count to end - 1, last keys first.
    lo: gl.tensor
    hi: gl.tensor
    slope: gl.tensor
    query: TokenInfo


class Accumulators(NamedTuple):
    m: gl.tensor
    l: gl.tensor
    o: gl.tensor
    p: gl.tensor  # Weights not yet in `o`. Carrying them in 16 bits would cost 64 more instructions.


@gluon.jit
def first_key(kv_range: TileRange, end: gl.tensor, n: gl.tensor, BLOCK_N: gl.constexpr) -> gl.tensor:
    return gl.multiple_of(kv_range.start + (end - 1 - n) * BLOCK_N, 2)


@gluon.jit
def prologue(
    m: gl.tensor, l: gl.tensor, o: gl.tensor, loop: LoopArgs, pipes: Pipelines, mod: ScoreMod
) -> Accumulators:
    n = loop.end - loop.kv_range.count
    wait_full(pipes.k, n)
    s = start_scores(loop, pipes, n)
    key = key_info_of(loop, pipes, mod, n)
    s = warpgroup_mma_wait(0, deps=[s])
    release(pipes.k, n)
    p, m, l, decay = _softmax(s, m, l, loop, key, mod, n, TRACK_MAX)
    wait_full(pipes.k, n + 1, n + 1 < loop.end)
    return Accumulators(m, l, o * by_row(decay, o), p)


@gluon.jit
def mainloop(
    acc: Accumulators,
    loop: LoopArgs,
    pipes: Pipelines,
    mod: ScoreMod,
    begin: gl.tensor,
    end: gl.tensor,
    MODE: gl.constexpr,
    WG: gl.constexpr,
) -> Accumulators:
    """Tile n's Q @ K.T and softmax overlap tile n - 1's P @ V."""
    m, l, o, p = acc
    for n in range(begin, end):
        v = tile(pipes.v, n - 1)
        last_p = left_operand(p, v)
        barrier_sync(PINGPONG + WG)
        s = start_scores(loop, pipes, n)
        wait_full(pipes.v, n - 1)
        pv = warpgroup_mma(last_p, v, o, is_async=True)
        barrier_arrive(PINGPONG + 1 - WG)
        key = key_info_of(loop, pipes, mod, n)
        s = warpgroup_mma_wait(1, deps=[s])
        release(pipes.k, n)
        p, m, l, decay = _softmax(s, m, l, loop, key, mod, n, MODE)
        # This wait is a branch, which stops the compiler from moving the next one above the softmax.
        wait_full(pipes.k, n + 1, n + 1 < loop.end)
        o = warpgroup_mma_wait(0, deps=[pv])
        release(pipes.v, n - 1)
        if MODE == TRACK_MAX:
            o *= by_row(decay, o)
    return Accumulators(m, l, o, p)


@gluon.jit
def epilogue(acc: Accumulators, loop: LoopArgs, pipes: Pipelines, WG: gl.constexpr) -> gl.tensor:
    """The output accumulator, with the last tile's P @ V added."""
    release(pipes.q, WG)
    v = tile(pipes.v, loop.end - 1)
    p = left_operand(acc.p, v)
    wait_full(pipes.v, loop.end - 1)
    o = warpgroup_mma_wait(0, deps=[warpgroup_mma(p, v, acc.o, is_async=True)])
    release(pipes.v, loop.end - 1)
    return o


@gluon.jit
def start_scores(loop: LoopArgs, pipes: Pipelines, n: gl.tensor) -> Any:
    return start_matmul(loop.q, tile(pipes.k, n).permute((1, 0)))


@gluon.jit
def key_info_of(loop: LoopArgs, pipes: Pipelines, mod: ScoreMod, n: gl.tensor) -> TokenInfo:
    BLOCK_N: gl.constexpr = pipes.k.slots.shape[3]
    return key_info(mod, first_key(loop.kv_range, loop.end, n, BLOCK_N) + column_numbers(BLOCK_N)[None, :])


@gluon.jit
def masked_logits(s: gl.tensor, loop: LoopArgs, key: TokenInfo, mod: ScoreMod, n: gl.tensor) -> gl.tensor:
    x = logits(s, mod, loop.slope, loop.query, key, True)[0]
    if not within(loop.end - 1 - n, loop.kv_range.full_from, loop.kv_range.full_to):
        first = first_key(loop.kv_range, loop.end, n, s.shape[1])
        x = gl.where(in_spans(loop.lo - first, loop.hi - first, s.shape[1]), x, float("-inf"))
    return x


@gluon.jit
def _softmax(
    s: gl.tensor,
    m: gl.tensor,
    l: gl.tensor,
    loop: LoopArgs,
    key: TokenInfo,
    mod: ScoreMod,
    n: gl.tensor,
    MODE: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """The weights of tile n, the new m and l, and the factor that rescales `o`."""
    x, decay = masked_logits(s, loop, key, mod, n), 1.0
    if MODE == TRACK_MAX:
        m_new = gl.maximum(m, gl.max(x, 1) * mod.factor)
        m, decay = m_new, gl.exp2(m - m_new)
    p = weights(x, mod, m[:, None])
    return dropped(p, mod, loop.query, key), m, l * decay + gl.sum(p, 1), decay
