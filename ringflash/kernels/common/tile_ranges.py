"""Which tile a program owns, and which tiles it sweeps: shared by `hopper` and `portable`."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ringflash.kernels import contract
from ringflash.kernels.common.target import current_target
from ringflash.kernels.contract import Keys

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


class Grid(NamedTuple):
    """Programs, each with one tile of tokens and `own_heads` query heads.

    They start longest first, `abreast` sets of heads at a time. Few sets keep what they sweep in the
    L2 cache; too few leave most of the GPU waiting for the last set's longest program.
    """

    programs: int
    own_heads: int
    abreast: int


def query_grid(q: Tensor, k: Tensor, tile: int, own_heads: int = 1) -> Grid:
    """Heads that share their keys always run side by side."""
    batch, tokens, heads, _ = q.shape
    return _grid(batch * heads, -(-tokens // tile), own_heads, max(heads // k.shape[2] // own_heads, 1))


def key_grid(q: Tensor, keys: Keys, tile: int, deterministic: bool) -> Grid:
    """Sums over the heads that share a key head have a fixed order only within one program."""
    (batch, _, heads, _), (_, tokens, kv_heads, _) = q.shape, keys.k.shape
    group, tiles = heads // kv_heads, -(-tokens // tile)
    own_heads = group if deterministic else heads_per_program(group, batch * heads * tiles)
    return _grid(batch * heads, tiles, own_heads, 1)


def heads_per_program(heads: int, tasks: int) -> int:
    """Two heads share a program's start and end, if tasks abound. More would crowd the L2 cache."""
    return 2 if heads % 2 == 0 and tasks >= 10 * current_target().processors else 1


def _grid(heads: int, tiles: int, own_heads: int, unit: int) -> Grid:
    abreast = unit * max(round(2 * current_target().processors / (tiles * unit)), 1)
    return Grid(heads // own_heads * tiles, own_heads, abreast)


@triton.jit
def place_of(
    tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    own_heads: tl.tensor,
    abreast: tl.tensor,
    TILE: tl.constexpr,
    LATE_FIRST: tl.constexpr,
) -> Place:
    """This program's place in its `Grid`. Late queries see the most, and early keys are seen the most."""
    tiles = (tokens + TILE - 1) // TILE
    left = tl.num_programs(0) - 1 - tl.program_id(0)  # counted from the end, so that the last set is whole
    first_set, left = left // (abreast * tiles) * abreast, left % (abreast * tiles)
    abreast = tl.minimum(abreast, tl.num_programs(0) // tiles - first_set)
    batch_head = (first_set + left % abreast) * own_heads
    tile = left // abreast if LATE_FIRST else tiles - 1 - left // abreast
    return Place(batch_head // heads, batch_head % heads, batch_head % heads // group, tile * TILE)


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
def is_early(table: tl.tensor, has_table: tl.tensor, first: tl.tensor) -> tl.tensor:
    """1 if the queries from `first` on are `contract.Early`, or else 0."""
    return tl.load(table + first // LARGEST_TILE, has_table > 0, 0)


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
