"""Which tile a program owns, and which tiles it sweeps: shared by `hopper` and `portable`."""

from typing import NamedTuple

import triton
import triton.language as tl

from ringflash.kernels import contract

LARGEST_TILE = tl.constexpr(contract.LARGEST_TILE)


class Place(NamedTuple):
    """A program's batch row, its first query head, their key head, and its first token."""

    batch: tl.tensor
    head: tl.tensor
    kv_head: tl.tensor
    first: tl.tensor


class Sweep(NamedTuple):
    """`count` tiles from token `start` on. Those numbered full_from to full_to - 1 need no mask."""

    start: tl.tensor
    count: tl.tensor
    full_from: tl.tensor
    full_to: tl.tensor


@triton.jit
def query_place(n_queries: tl.tensor, heads: tl.tensor, group: tl.tensor, TILE: tl.constexpr) -> Place:
    """Late rows first: they see the most keys. The heads that share those keys run side by side."""
    program, tiles, kv_heads = tl.program_id(0), (n_queries + TILE - 1) // TILE, heads // group
    rest = program // (group * tiles)
    kv_head = rest % kv_heads
    first = (tiles - 1 - program // group % tiles) * TILE
    return Place(rest // kv_heads, kv_head * group + program % group, kv_head, first)


@triton.jit
def key_place(
    n_keys: tl.tensor, heads: tl.tensor, group: tl.tensor, own_heads: tl.tensor, TILE: tl.constexpr
) -> Place:
    """Early keys first: the most rows see them. A program takes `own_heads` query heads."""
    program, tiles = tl.program_id(0), (n_keys + TILE - 1) // TILE
    rest = program // tiles
    head = rest % (heads // own_heads) * own_heads
    return Place(rest // (heads // own_heads), head, head // group, program % tiles * TILE)


@triton.jit
def spans_of(table: tl.tensor, mask_rows: tl.tensor, batch: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """One batch row's part of a `BlockMask` table."""
    return table + (batch % mask_rows).to(tl.int64) * 2 * tokens


@triton.jit
def sweep_of(
    spans: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    ALIGN: tl.constexpr,
) -> Sweep:
    """What the TILE tokens from `first` on meet. Spans never decrease, so the two ends bound them all."""
    last = tl.minimum(first + TILE, tokens) - 1
    any_lo, all_lo = tl.load(spans + first), tl.load(spans + last)
    all_hi, any_hi = tl.load(spans + tokens + first), tl.load(spans + tokens + last)
    start = any_lo // ALIGN * ALIGN
    count = tl.where(any_hi > any_lo, (any_hi - start + STEP - 1) // STEP, 0)
    full_to = tl.minimum((all_hi - start) // STEP, count)
    full_from = tl.minimum((all_lo - start + STEP - 1) // STEP, full_to)
    # Tokens past the end read as zeros, whose weights could overflow: a short tile is always masked.
    return Sweep(start, count, tl.where(first + TILE > tokens, full_to, full_from), full_to)


@triton.jit
def load_spans(spans: tl.tensor, tokens: tl.tensor, own: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """lo and hi for the tokens `own`, empty past the end."""
    return tl.load(spans + own, own < tokens, 0), tl.load(spans + tokens + own, own < tokens, 0)


@triton.jit
def within(x: tl.tensor, lo: tl.tensor, hi: tl.tensor) -> tl.tensor:
    """lo <= x < hi in one comparison, given lo <= hi."""
    return (x - lo).to(tl.uint32) < (hi - lo).to(tl.uint32)


@triton.jit
def padded(n_queries: tl.tensor) -> tl.tensor:
    """The length of a row of stats or codes."""
    return (n_queries + LARGEST_TILE - 1) // LARGEST_TILE * LARGEST_TILE
