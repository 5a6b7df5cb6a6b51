"""`Partition`: a sequence cut into chunks, each with one owner, who keeps its tokens in ascending order."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ringflash.ring.partition.tree import Tree


class Ranges(NamedTuple):
    """Ranges `start <= i < stop`, as int64 CPU tensors."""

    starts: Tensor
    stops: Tensor

    @property
    def lengths(self) -> Tensor:
        return self.stops - self.starts

    def numbers(self) -> Tensor:
        """Every number in the ranges."""
        if 0 < len(self.starts) <= 16:  # This is quicker for a few ranges.
            bounds = zip(self.starts.tolist(), self.stops.tolist(), strict=True)
            return torch.cat([torch.arange(start, stop, device="cpu") for start, stop in bounds])
        lengths = self.lengths
        shifts = (self.stops - lengths.cumsum(0)).repeat_interleave(lengths)
        return shifts.add_(torch.arange(len(shifts), device="cpu"))

    def count_below(self, limits: Tensor) -> Tensor:
        """How many of the numbers lie below each limit. The ranges must be ascending and disjoint."""
        if not len(self.starts):
            return torch.zeros_like(limits)
        starts, stops, bounds = self.starts.numpy(), self.stops.numpy(), limits.numpy()
        last = stops[:-1].searchsorted(bounds)
        start, stop = starts[last], stops[last]
        return torch.from_numpy((stops - starts).cumsum()[last] - stop + bounds.clip(start, stop))


@dataclass(frozen=True, eq=False)
class Partition:
    """A sequence's chunks and their owners. An owner is a rank or, with `head_parallel`, a Ulysses group.

    A group has that many consecutive ranks, and splits its tokens contiguously among them.
    """

    chunks: Ranges  # none empty, and no gaps between them
    owners: Tensor  # of each chunk
    size: int  # the number of owners
    documents: tuple[int, ...] | None = None  # their lengths. Tokens past their sum are padding
    head_parallel: int = 1
    tree: Tree | None = None  # If documents share prefixes, `documents` holds the lengths of its branches.

    @staticmethod
    def of_chunks(lengths: Tensor, owners: Tensor, size: int) -> "Partition":
        """Build a partition from consecutive chunks, which may be empty or share an owner."""
        stops, owners = lengths.cumsum(0)[lengths > 0], owners[lengths > 0]
        owners, repeats = owners.unique_consecutive(return_counts=True)
        stops = stops[repeats.cumsum(0) - 1]
        return Partition(Ranges(torch.cat([stops.new_zeros(1), stops])[:-1], stops), owners, size)

    @cached_property
    def tokens(self) -> int:
        return int(self.chunks.stops[-1]) if len(self.owners) else 0

    @property
    def document_lengths(self) -> tuple[int, ...]:
        return (self.tokens,) if self.documents is None else self.documents

    @cached_property
    def owner_counts(self) -> list[int]:
        """How many tokens each owner holds."""
        return self.owners.new_zeros(self.size).index_add_(0, self.owners, self.chunks.lengths).tolist()

    @cached_property
    def counts(self) -> list[int]:
        """How many tokens each rank holds."""
        return [count for total in self.owner_counts for count in even_split(total, self.head_parallel)]

    def owned_by(self, owner: int) -> Ranges:
        owned = (self.owners == owner).nonzero()[:, 0]
        return Ranges(self.chunks.starts[owned], self.chunks.stops[owned])

    def rows_in_group(self, rank: int) -> slice:
        """Which of its owner's tokens `rank` holds."""
        start = sum(self.counts[rank - rank % self.head_parallel : rank])
        return slice(start, start + self.counts[rank])

    def positions(self, rank: int) -> Tensor:
        """The global positions of the tokens that `rank` holds."""
        return self.owned_by(rank // self.head_parallel).numbers()[self.rows_in_group(rank)]

    def ranks(self) -> Tensor:
        """The rank that holds each token."""
        ranks = self.owners.new_empty(self.tokens)
        for rank in range(len(self.counts)):
            ranks[self.positions(rank)] = rank
        return ranks

    @cached_property
    def gathered_rows(self) -> Tensor:
        """Each token's row, when the ranks' shards are padded to one length and laid end to end."""
        rows, longest = self.owners.new_empty(self.tokens), max(self.counts)
        for rank, count in enumerate(self.counts):
            rows.index_copy_(0, self.positions(rank), rank * longest + torch.arange(count, device="cpu"))
        return rows

    def runs(self) -> tuple[Ranges, Tensor, Ranges]:
        """Cut the chunks at document ends, without padding. Returns the pieces, owners and documents."""
        bounds = integers([0, *self.document_lengths]).cumsum(0)
        cuts = torch.cat([self.chunks.starts, bounds]).clamp_(max=int(bounds[-1])).unique()
        owners = self.owners[torch.searchsorted(self.chunks.stops, cuts[:-1], right=True)]
        following = torch.searchsorted(bounds, cuts[:-1], right=True)
        return Ranges(cuts[:-1], cuts[1:]), owners, Ranges(bounds[following - 1], bounds[following])

    def ancestors(self) -> tuple[Tensor, Tensor, Tensor]:
        """What a tree's runs see outside their own branches, with an entry for each run and level above it.

        Returns the run's owner and length, and (2, entries): the start and stop of the keys that it sees.
        """
        assert self.tree is not None
        runs, owners, _ = self.runs()
        seen = self.tree.ancestors[..., self.tree.branch_of(runs.starts)]
        levels, numbers = seen[:, 1].nonzero().T
        return owners[numbers], runs.lengths[numbers], seen[levels, :, numbers].T.contiguous()

    def without_empty_ranks(self) -> "Partition":
        """Append padding, so that every rank holds at least one token."""
        if min(self.counts):
            return self
        missing = integers(max(self.head_parallel - count, 0) for count in self.owner_counts)
        owners = torch.cat([self.owners, integers(range(self.size))])
        padded = Partition.of_chunks(torch.cat([self.chunks.lengths, missing]), owners, self.size)
        return replace(self, chunks=padded.chunks, owners=padded.owners, documents=self.document_lengths)


def even_split(total: int, parts: int) -> list[int]:
    """Sizes that differ by at most one, the larger first."""
    return [total // parts + (part < total % parts) for part in range(parts)]


def integers(values: Iterable[int]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int64, device="cpu")
