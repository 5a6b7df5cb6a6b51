"""Which rank holds which tokens. Every rank keeps its own in ascending order."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Ranges(NamedTuple):
    """Ascending, disjoint ranges `start <= i < stop`, as int64 CPU tensors."""

    starts: Tensor
    stops: Tensor

    def numbers(self) -> Tensor:
        """Everything in the ranges."""
        if 0 < len(self.starts) <= 16:  # a quicker way for a few
            return torch.cat(
                [
                    torch.arange(a, b, device="cpu")
                    for a, b in zip(self.starts.tolist(), self.stops.tolist(), strict=True)
                ]
            )
        lengths = self.stops - self.starts
        shifts = (self.stops - lengths.cumsum(0)).repeat_interleave(lengths)
        return shifts.add_(torch.arange(len(shifts), device="cpu"))

    def below(self, limits: Tensor) -> Tensor:
        """How many of the numbers lie below each limit."""
        if not len(self.starts):
            return torch.zeros_like(limits)
        last = torch.searchsorted(self.stops, limits).clamp_(max=len(self.stops) - 1)
        start, stop = self.starts[last], self.stops[last]
        return (self.stops - self.starts).cumsum(0)[last] - stop + limits.clamp(start, stop)


class Deal(NamedTuple):
    """The sequence as runs of tokens, each with one owner."""

    runs: Ranges  # none empty, and no gaps between them
    owners: Tensor
    ranks: int

    @staticmethod
    def of_runs(lengths: Tensor, owners: Tensor, ranks: int) -> "Deal":
        """From the lengths and owners of consecutive runs, which may be empty or share an owner."""
        stops, owners = lengths.cumsum(0)[lengths > 0], owners[lengths > 0]
        owners, repeats = owners.unique_consecutive(return_counts=True)
        stops = stops[repeats.cumsum(0) - 1]
        return Deal(Ranges(torch.cat([stops.new_zeros(1), stops])[:-1], stops), owners, ranks)

    @staticmethod
    def of_owners(owners: Tensor, ranks: int) -> "Deal":
        """From the owner of every token."""
        return Deal.of_runs(torch.ones_like(owners, dtype=torch.int64), owners.long(), ranks)

    @property
    def tokens(self) -> int:
        return int(self.runs.stops[-1]) if len(self.owners) else 0

    @property
    def lengths(self) -> Tensor:
        return self.runs.stops - self.runs.starts

    def counts(self) -> list[int]:
        """How many tokens each rank holds."""
        return self.owners.new_zeros(self.ranks).index_add_(0, self.owners, self.lengths).tolist()

    def share(self, rank: int) -> Ranges:
        """The positions that `rank` holds."""
        owned = (self.owners == rank).nonzero()[:, 0]
        return Ranges(self.runs.starts[owned], self.runs.stops[owned])

    def padded(self, least: int) -> "Deal":
        """With as many more tokens at the end as give every rank `least`."""
        missing = integers(max(least - count, 0) for count in self.counts())
        owners = torch.cat([self.owners, integers(range(self.ranks))])
        return Deal.of_runs(torch.cat([self.lengths, missing]), owners, self.ranks)


def contiguous(tokens: int, ranks: int) -> Deal:
    return Deal.of_runs(integers(even_split(tokens, ranks)), integers(range(ranks)), ranks)


def zigzag(tokens: int, ranks: int) -> Deal:
    """Rank r holds chunks r and 2 * ranks - 1 - r."""
    owners = integers([*range(ranks), *reversed(range(ranks))])
    return Deal.of_runs(integers(even_split(tokens, 2 * ranks)), owners, ranks)


def striped(tokens: int, ranks: int) -> Deal:
    return Deal.of_owners(torch.arange(tokens, device="cpu") % ranks, ranks)


def even_split(total: int, parts: int) -> list[int]:
    """Sizes that differ by at most one, the larger first."""
    return [total // parts + (part < total % parts) for part in range(parts)]


def integers(values: Iterable[int]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int64, device="cpu")
