"""The tiles that each program of a sampled backward pass computes, as a list in place of a range.

A list is a count, and then an entry for each tile: its place in the program's `TileRange`, and its level.
The last place comes first. A program with several heads has a place for each head of each tile.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringflash.kernels import contract
from ringflash.kernels.common import tile_ranges
from ringflash.kernels.common.launcher import Launcher
from ringflash.kernels.contract import TILE_KEYS, TILE_QUERIES, Keys

_SKIPPED, _LEVELS, _AT_ONCE = tl.constexpr(contract.SKIPPED), tl.constexpr(16), tl.constexpr(512)


class TileLists(NamedTuple):
    """A kernel's arguments `lists` and `lists_stride`."""

    lists: Tensor | None = None  # int32 (batch and sets of heads, the programs' own tiles, stride)
    stride: int = 0


def by_query(keys: Keys, queries: int, streamed: int) -> TileLists:
    """The lists for programs that hold `queries` queries, and loop over keys `streamed` at a time."""
    if keys.levels is None:
        return TileLists()
    return _lists(keys.levels, keys.mask.by_query, 1, (queries, streamed), (TILE_QUERIES, TILE_KEYS))


def by_key(keys: Keys, held: int, streamed: int, heads: int = 1) -> TileLists:
    """The lists for programs that hold some keys, and loop over the queries of `heads` heads."""
    if keys.levels is None:
        return TileLists()
    return _lists(keys.levels.mT, keys.mask.by_key, heads, (held, streamed), (TILE_KEYS, TILE_QUERIES))


def _lists(
    levels: Tensor, spans: Tensor, heads_per_program: int, sizes: tuple[int, int], tile: tuple[int, int]
) -> TileLists:
    """`sizes` are a kernel's own and streamed tokens. They divide those of a `tile`, which has one level."""
    (batch, heads, _, others), (mask_rows, _, tokens) = levels.shape, spans.shape
    stride = 1 + others * (tile[1] // sizes[1]) * heads_per_program
    programs = batch * heads // heads_per_program * -(-tokens // sizes[0])
    lists = levels.new_empty(programs, stride, dtype=torch.int32)
    shapes = mask_rows, tokens, heads, heads_per_program, *sizes, *tile
    _launch(programs, lists, stride, levels, *levels.flatten(0, 1).stride(), spans, *shapes)
    return TileLists(lists, stride)


_SIZES = ["stride", "head_stride", "own_stride", "other_stride", "mask_rows", "tokens", "heads"]


@triton.jit(do_not_specialize=["levels", "heads_per_program", *_SIZES])
def listing_kernel(
    lists: tl.tensor,
    stride: tl.tensor,
    levels: tl.tensor,
    head_stride: tl.tensor,
    own_stride: tl.tensor,
    other_stride: tl.tensor,
    table: tl.tensor,
    mask_rows: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    heads_per_program: tl.tensor,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
    OWN_TILE: tl.constexpr,
    OTHER_TILE: tl.constexpr,
) -> None:
    head_set, first = tl.program_id(0) // tl.cdiv(tokens, OWN), tl.program_id(0) % tl.cdiv(tokens, OWN) * OWN
    batch_head = head_set.to(tl.int64) * heads_per_program
    spans = tile_ranges.spans_of(table, mask_rows, batch_head // heads, tokens)
    others = tile_ranges.tile_range_of(spans, tokens, first, OWN, OTHER, OTHER)
    own_list, places = list_of(lists, stride, head_set, tokens, first, OWN), others.count * heads_per_program
    levels += (first // OWN_TILE).to(tl.int64) * own_stride
    count = 0
    for done in range(0, places, _AT_ONCE):
        place = places - 1 - done - tl.arange(0, _AT_ONCE)
        head, token = place % heads_per_program, others.start + place // heads_per_program * OTHER
        at = (batch_head + head) * head_stride + (token // OTHER_TILE).to(tl.int64) * other_stride
        level = tl.load(levels + at, place >= 0, _SKIPPED).to(tl.int32)
        is_kept = (level != _SKIPPED).to(tl.int32)
        tl.store(own_list + count + tl.cumsum(is_kept, 0), place * _LEVELS + level, is_kept > 0)
        count += tl.sum(is_kept, 0)
    tl.store(own_list, count)


_launch = Launcher(listing_kernel)


@triton.jit
def list_of(
    lists: tl.tensor,
    stride: tl.tensor,
    head_set: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    OWN: tl.constexpr,
) -> tl.tensor:
    """Point to the list of the program that holds OWN tokens from `first` on."""
    return lists + (head_set.to(tl.int64) * ((tokens + OWN - 1) // OWN) + first // OWN) * stride


@triton.jit
def entry_of(own_list: tl.tensor, n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The place of the n-th tile, and its level. Subtracting that from a base-2 LSE reweights the tile."""
    entry = tl.load(own_list + 1 + n).to(tl.uint32)
    return (entry // _LEVELS).to(tl.int32), (entry % _LEVELS).to(tl.float32)
