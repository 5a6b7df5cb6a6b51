"""The order in which a kernel takes a mask's tiles of queries: the longest first, and the empty ones last."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

TILE = 128
_SEGMENT = 256  # Only so many neighbouring tiles are sorted together, since they share the L2 cache.


class TileOrder(NamedTuple):
    """A tile's length is the number of keys that it spans."""

    tiles: Tensor  # int32: mask row * tiles in a row + tile
    is_busy: Tensor  # bool (tiles in a row,), on the host: whether its length is above 0 in any row
    busy: int  # how many of `tiles` are
    mean_length: float  # of those


def spanned_keys(lo: Tensor, hi: Tensor, keys: Tensor | int) -> Tensor:
    """Each tile's length, among `keys` or that many. Bounds never decrease, so its two ends give it."""
    keys = keys if isinstance(keys, Tensor) else torch.arange(keys, device="cpu")
    first = torch.arange(0, lo.shape[1], TILE, device="cpu")
    last = (first + TILE - 1).clamp_(max=lo.shape[1] - 1)
    return torch.searchsorted(keys, hi[:, last]) - torch.searchsorted(keys, lo[:, first])


def tile_order(lengths: Tensor) -> TileOrder:
    """From the lengths by (mask row, tile). The result is on the host."""
    is_busy = (lengths > 0).any(0)
    priority = ((lengths + 1) * is_busy).flatten()
    segments = pad(priority, (0, -len(priority) % _SEGMENT)).view(-1, _SEGMENT)
    places = segments.amax(1).argsort(stable=True).argsort()
    priority = ((segments + (places[:, None] << 32)) * (segments > 0)).flatten()[: len(priority)]
    busy = int(is_busy.sum()) * len(lengths)
    tiles = priority.argsort(descending=True, stable=True).int()
    return TileOrder(tiles, is_busy, busy, int(lengths.sum()) / max(busy, 1))
