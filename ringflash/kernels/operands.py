"""Getting tensors, with any strides, into kernels."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ringflash.kernels.contract import Keys, Queries, Result, State


class Aligned(NamedTuple):
    """A tensor whose rows are contiguous and start at multiples of 16 bytes."""

    base: Tensor
    shape: tuple[int, ...]  # (batch, heads, tokens, dim)
    strides: tuple[int, ...]


def aligned(x: Tensor) -> Aligned:
    """`x` itself if it can be, or else a copy."""
    unit = 16 // x.element_size()
    if x.data_ptr() % 16 == 0 and (geometry := _heads_first(x.shape, x.stride(), unit)):
        return Aligned(x, *geometry)
    dim = x.shape[3]
    if x.shape[2] * (dim + unit) >= 2**23:
        raise ValueError(f"{x.shape[2]:,} heads of size {dim} are more than the kernels can address.")
    return aligned(x.new_empty(*x.shape[:3], dim + -dim % unit)[..., :dim].copy_(x))


@functools.lru_cache(maxsize=1024)
def _heads_first(
    shape: torch.Size, strides: tuple[int, ...], unit: int
) -> tuple[tuple[int, ...], ...] | None:
    """None unless the strides are whole units, and a tile's offsets fit in 32 bits."""
    # An axis of length 1 may carry any stride.
    batch, heads, tokens = (strides[axis] if shape[axis] > 1 else 16 for axis in (0, 2, 1))
    whole = all(step > 0 and step % unit == 0 for step in (batch, heads, tokens))
    if not whole or (strides[3] != 1 and shape[3] > 1) or tokens >= 2**23:
        return None
    return (shape[0], shape[2], shape[1], shape[3]), (batch, heads, tokens, 1)


@functools.cache
def tile_width(dim: int, least: int = 16) -> int:
    """Tiles are powers of two wide. The surplus reads as zeros."""
    return max(1 << (dim - 1).bit_length(), least)


def ends(queries: Queries, before: State | None, after: State | Result) -> tuple[State, Result]:
    """Pointers for both the state and the result, so that one compiled kernel serves every step.

    The pair that a launch does not touch is a stand-in of the right dtypes.
    """
    if isinstance(after, State):
        return after, queries.early.result if queries.early else Result(
            after.o.view(-1).view(queries.dtype), after.l
        )
    return before or State(after.lse, after.lse, after.lse), after


def early_tiles(queries: Queries, keys: Keys) -> tuple[Tensor, int]:
    """What `sweeps.is_early` takes: the table or a stand-in, and whether it is real."""
    return (queries.early.tiles, 1) if queries.early else (keys.mask.by_query, 0)
