"""Turning tensors with any strides into kernel arguments."""

import functools
from typing import NamedTuple

from torch import Tensor

from ringflash.kernels.contract import Keys, Queries, Result, State

# Triton must not specialise the attention kernels on these, or a new length would compile a new kernel.
RUN_TIME_ARGUMENTS = ["mask_rows", "n_queries", "n_keys", "heads", "group", "heads_per_program"]
RUN_TIME_ARGUMENTS += ["heads_per_wave", "block", "has_state", "is_final"]
RUN_TIME_ARGUMENTS += ["entries", "all_heads", "tasks_per_program", "first_tile"]
RUN_TIME_ARGUMENTS += ["shares", "shares_stride", "lists_stride"]


class Aligned(NamedTuple):
    """A tensor whose rows are contiguous and start at multiples of 16 bytes."""

    base: Tensor
    shape: tuple[int, ...]  # (batch, heads, tokens, dim)
    strides: tuple[int, ...]


def aligned(x: Tensor) -> Aligned:
    """`x` itself if it is aligned and a tile's offsets fit in 32 bits, or else an aligned copy."""
    (batch, tokens, heads, dim), (row, token, head, column) = x.shape, x.stride()
    # An axis of length 1 may carry any stride.
    row, token, head = row if batch > 1 else 16, token if tokens > 1 else 16, head if heads > 1 else 16
    unit = 16 // x.element_size()
    whole = row and head and token and (row | head | token) % unit == 0 and x.data_ptr() % 16 == 0
    if whole and (column == 1 or dim <= 1) and token < 2**23:
        return Aligned(x, (batch, heads, tokens, dim), (row, head, token, 1))
    if heads * (dim + unit) >= 2**23:
        raise ValueError(f"{heads:,} heads of size {dim} are more than the kernels can address.")
    return aligned(x.new_empty(batch, tokens, heads, dim + -dim % unit)[..., :dim].copy_(x))


@functools.cache
def tile_width(dim: int, least: int = 16) -> int:
    """A head size, rounded up to a power of two. Kernels read the extra columns as zeros."""
    return max(1 << (dim - 1).bit_length(), least)


def state_and_result(queries: Queries, before: State | None, after: State | Result) -> tuple[State, Result]:
    """Pointers for both the state and the result, so that one kernel serves every ring step.

    Whichever of the two the launch does not use is a placeholder with the right dtypes.
    """
    if isinstance(after, State):
        if queries.early:
            return after, queries.early.result
        return after, Result(after.o.view(-1).view(queries.dtype), after.l)
    return before or State(after.lse, after.lse, after.lse), after


def early_tiles(queries: Queries, keys: Keys) -> tuple[Tensor, int]:
    """The arguments of `tile_ranges.finishes`: the table and the block's number, or a placeholder and -1."""
    return queries.early[:2] if queries.early else (keys.mask.by_query, -1)
