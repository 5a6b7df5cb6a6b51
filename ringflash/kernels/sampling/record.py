"""What forward keeps for a sampled backward pass: one byte for each tile's share of its queries' weight.

The tiles form a table of (batch, heads, tiles of queries, tiles of keys). In a ring, the KV blocks of all
steps stand side by side in it.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ringflash.base.masks.spec import MaskPart
from ringflash.kernels.contract import LARGEST_TILE, TILE_KEYS, TILE_QUERIES, WHOLE_SHARE

CODES_PER_OCTAVE = 8  # A code is this times a base-2 logarithm. A share's code is 0 where the mask hides it.
WHOLE_CODE = CODES_PER_OCTAVE * round(math.log2(WHOLE_SHARE))

# Choosing the tiles has a fixed cost, and the keys near a query are always needed. So by device type, a call
# is sampled only if its mean query sees this many keys, and if q . k takes this many multiplications.
SMALLEST_CALL = {"cuda": (4096, 2e11), "cpu": (256, 0)}


def mean_span(parts: Sequence[MaskPart]) -> float:
    """About how many keys a query sees."""
    return sum(float((part.hi[:, ::61] - part.lo[:, ::61]).double().mean()) for part in parts)


def is_worth_sampling(q: Tensor, tokens: float, span: float) -> bool:
    """Whether a call gains by it, given the mean rank's `tokens` and the `mean_span` of the whole mask."""
    (batch, _, heads, dim), (least_span, least_work) = q.shape, SMALLEST_CALL.get(q.device.type, (0, 0))
    return span >= least_span and batch * tokens * heads * dim * span > least_work


def record_size(q: Tensor, v: Tensor, ranks: int) -> int:
    """The bytes of the record: enough for every tile, up to a quarter of the output's size.

    It follows from the shapes alone, as torch.compile needs. Other ranks may hold one token more.
    """
    (batch, queries, heads, _), (_, keys, _, dim) = q.shape, v.shape
    rows, columns = _rows(queries + 1), ranks * (keys // TILE_KEYS + 2)
    return batch * heads * rows * max(min(columns, queries * dim * q.element_size() // 4 // rows), 1)


class Table:
    """Where each tile stands in a record. If that is too small, `pool` neighbouring tiles share a byte."""

    def __init__(self, record: Tensor, q: Tensor, block_lengths: Sequence[int]) -> None:
        batch, queries, heads, _ = q.shape
        self.widths = [-(-length // TILE_KEYS) for length in block_lengths]
        self._rows, self._columns = (batch, heads, _rows(queries)), sum(self.widths)
        room = len(record) // max(math.prod(self._rows), 1)
        self._pool = max(-(-self._columns // room), 1)
        shape = *self._rows, -(-self._columns // self._pool)
        self._codes = record[: math.prod(shape)].view(shape)

    @contextmanager
    def writing(self) -> Iterator[Sequence[Tensor]]:
        """Yield each block's `Keys.shares` for the kernels to add to, and then store them as codes."""
        sums = self._codes.new_zeros(*self._rows, self._codes.shape[3] * self._pool, dtype=torch.int32)
        yield sums[..., : self._columns].split(self.widths, 3)
        if self._pool > 1:
            sums = sums.float()
            sums = sums.unflatten(3, (-1, self._pool)).norm(dim=4).mul_(self._pool**-0.5)
        self._codes.copy_(sums.log2().mul_(CODES_PER_OCTAVE).clamp_(min=0))

    def read(self) -> Tensor:
        """The code of each tile's share."""
        codes = self._codes if self._pool == 1 else self._codes.repeat_interleave(self._pool, 3)
        return codes[..., : self._columns]


@contextmanager
def recording(record: Tensor | None, q: Tensor, lengths: Sequence[int]) -> Iterator[Sequence[Tensor | None]]:
    """`Table.writing` for blocks of these lengths. Without a record, no block's shares are asked for."""
    if record is None:
        yield [None] * len(lengths)
    else:
        with Table(record, q, lengths).writing() as shares:
            yield shares


def _rows(queries: int) -> int:
    return -(-queries // LARGEST_TILE) * (LARGEST_TILE // TILE_QUERIES)
