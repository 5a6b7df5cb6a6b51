"""How a forward kernel adds to `contract.Keys.shares`."""

import triton
import triton.language as tl
from torch import Tensor

from ringflash.kernels import contract
from ringflash.kernels.common.tile_ranges import padded

_QUERIES, _KEYS = tl.constexpr(contract.TILE_QUERIES), tl.constexpr(contract.TILE_KEYS)
_GROUP, _UNIT = tl.constexpr(contract.SHARE_GROUP), tl.constexpr(contract.SHARE_UNIT)


def arguments(shares: Tensor | None) -> tuple[Tensor | None, int]:
    """A kernel's arguments `shares` and `shares_stride`."""
    return shares, 0 if shares is None else shares.stride(2)


@triton.jit
def rows_of(
    shares: tl.tensor, stride: tl.tensor, batch_head: tl.tensor, n_queries: tl.tensor, queries: tl.tensor
) -> tl.tensor:
    """Point to the row of tiles that each group of `queries` adds to."""
    tiles = tl.min(queries.reshape(queries.shape[0] // _GROUP, _GROUP), 1) // _QUERIES
    return shares + (batch_head * (padded(n_queries) // _QUERIES) + tiles) * stride


@triton.jit
def norms(weight: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The norm of each group's shares. A query gave some keys `weight`, of the `total` of its keys so far."""
    root = tl.rsqrt(tl.maximum(total, 1e-30))  # This takes half the instructions of a division.
    share = tl.minimum(weight * root * root, 1.0)  # A sum that overflowed gives 1, not NaN.
    return tl.sqrt(tl.sum((share * share).reshape(share.shape[0] // _GROUP, _GROUP), 1))


@triton.jit
def add(
    rows: tl.tensor,
    shares: tl.tensor,
    first: tl.tensor,
    n_keys: tl.tensor,
    KEYS: tl.constexpr,
    exists: tl.tensor = True,
) -> None:
    """Add the `norms` of KEYS keys from `first` on. If they straddle two tiles, each gets half the square."""
    low = tl.minimum(first, n_keys - 1).to(tl.uint32) // _KEYS
    high = (tl.minimum(first + KEYS, n_keys) - 1).to(tl.uint32) // _KEYS
    amounts = (shares * tl.where(low == high, _UNIT, _UNIT * 0.5**0.5)).to(tl.int32) + 2
    wanted = exists & (amounts > 0)  # Gluon does not broadcast a scalar mask.
    tl.atomic_add(rows + low, amounts, wanted, sem="relaxed")
    if low != high:
        tl.atomic_add(rows + high, amounts, wanted, sem="relaxed")
