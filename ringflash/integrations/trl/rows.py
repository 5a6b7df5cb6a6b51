"""Dividing a batch's rows among ranks, and putting TRL's results for them together again.

A result is a list with an item for each row, a count, None, or a tuple of those.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil
from typing import Any

from ringflash.ring import Ring


def even_part(count: int, index: int, parts: int) -> slice:
    """One of `parts` nearly equal runs of `count` items. The first is never empty unless all are."""
    return slice(ceil(count * index / parts), ceil(count * (index + 1) / parts))


@dataclass(frozen=True)
class OwnRows:
    """The rows of a ring's batch for which this rank runs the user's code.

    Attributes:
        leaves_ranks_idle: whether some rank of the job may have no rows.
    """

    rows: slice
    leaves_ranks_idle: bool

    @classmethod
    def of(cls, ring: Ring, count: int, unit: int, offset: int = 0) -> "OwnRows":
        """Divide `count` rows between multiples of `unit`. Other rings hold the `offset` rows before them."""
        starts = [row for row in range(count) if row == 0 or (offset + row) % unit == 0]
        part, bounds = even_part(len(starts), ring.rank, ring.size), [*starts, count]
        return cls(slice(bounds[part.start], bounds[part.stop]), ceil(count / unit) < ring.size)

    def __bool__(self) -> bool:
        return self.rows.start < self.rows.stop

    def __contains__(self, row: int) -> bool:
        return self.rows.start <= row < self.rows.stop


def cut(result: Any, rows: slice) -> Any:
    """The part of a result that belongs to these rows. A count stays as it is."""
    if isinstance(result, tuple):
        return tuple(cut(field, rows) for field in result)
    return result[rows] if isinstance(result, list) else result


def joined(parts: Iterable[Any]) -> Any:
    """The result for all rows, from those of consecutive parts. A rank without rows gives None."""
    present = [part for part in parts if part is not None]
    if not present:
        return None
    if isinstance(present[0], tuple):
        return tuple(map(joined, zip(*present, strict=True)))
    return sum(present) if isinstance(present[0], int) else [row for part in present for row in part]
