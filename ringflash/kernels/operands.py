"""Getting tensors, with any strides, into kernels."""

import torch
from torch import Tensor

from ringflash.kernels.contract import Result, State


def aligned(x: Tensor) -> Tensor:
    """`x`, or a copy of it, whose rows are contiguous and start at multiples of 16 bytes.

    A tile's offsets also fit in 32 bits.
    """
    unit = 16 // x.element_size()
    *strides, last = x.stride()
    if (
        last == 1
        and x.data_ptr() % 16 == 0
        and all(n == 1 or (s > 0 and s % unit == 0) for n, s in zip(x.shape, strides, strict=False))
        and (x.shape[1] == 1 or strides[1] < 2**23)
    ):
        return x
    dim = x.shape[3]
    return x.new_empty(*x.shape[:3], dim + -dim % unit)[..., :dim].copy_(x)


def heads_first(x: Tensor) -> tuple[list[int], list[int]]:
    """The shape and strides of an aligned `x` as (batch, heads, tokens, dim)."""
    (batch, tokens, heads, dim), strides = x.shape, x.stride()
    # An axis of length 1 may carry any stride.
    steps = [strides[axis] if n > 1 else 16 for axis, n in ((0, batch), (2, heads), (1, tokens))]
    return [batch, heads, tokens, dim], [*steps, 1]


def tile_width(dim: int, least: int = 16) -> int:
    """Tiles are powers of two wide. The surplus reads as zeros."""
    return max(1 << (dim - 1).bit_length(), least)


def ends(dtype: torch.dtype, before: State | None, after: State | Result) -> tuple[State, Result]:
    """Pointers for both the state and the result, so that one compiled kernel serves every step.

    The pair that a launch does not touch is a stand-in of the right dtypes.
    """
    if isinstance(after, State):
        return after, Result(after.o.view(-1).view(dtype), after.l)
    return before or State(after.lse, after.lse, after.lse), after
