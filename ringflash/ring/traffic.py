"""Which rows each rank needs from each other, and in which step they travel.

Every rank works this out for the whole ring, and so knows what to send without being asked.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ringflash.masks.spec import MaskPart
from ringflash.ring.deal import Deal, Ranges, integers

MOST_ROWS = 1 << 17  # A step's buffer holds one rank's keys or, where that spares waiting, up to so many.
_GOOD_FINISH = 1.05  # over the busiest rank's work


class Traffic:
    """`pairs`, the work by (receiver, owner), lets it merge steps so that ranks wait less.

    Attributes:
        rows: (receiver, owner): how many of the owner's keys the receiver sees; 0 for its own.
        step: (receiver, owner): the step that uses them, from 1; 0 where none travel.
        steps: how many steps there are after step 0, in which each rank uses its own keys.
    """

    def __init__(self, deal: Deal, parts: Sequence[MaskPart], pairs: Tensor | None = None) -> None:
        self.shares = [deal.share(rank) for rank in range(deal.ranks)]
        receivers, seen = _seen_keys(deal, parts)
        self._wanted = torch.stack([share.below(seen) for share in self.shares])  # (owner, 2, ranges) of rows
        self._first_range = torch.searchsorted(receivers, integers(range(deal.ranks + 1))).tolist()
        self.rows = receivers.new_zeros(deal.ranks, deal.ranks).index_add_(
            0, receivers, self._wanted.diff(dim=1)[:, 0].T
        )
        self.rows.fill_diagonal_(0)
        capacity = max(deal.counts())
        self.step = _schedule(self.rows, capacity)
        while (
            pairs is not None and capacity < MOST_ROWS and self.step.max() > 1 and self._keeps_waiting(pairs)
        ):
            capacity = min(2 * capacity, MOST_ROWS)
            self.step = _schedule(self.rows, capacity)
        self.steps = int(self.step.max())

    def wanted(self, receiver: int, owner: int) -> slice | Tensor:
        """The rows of the owner's shard that the receiver sees: a slice, if they lie together."""
        bounds = self._wanted[owner, :, self._first_range[receiver] : self._first_range[receiver + 1]]
        ranges = [(start, stop) for start, stop in zip(*bounds.tolist(), strict=True) if start < stop]
        if all(a[1] == b[0] for a, b in pairwise(ranges)):
            return slice(ranges[0][0], ranges[-1][1])
        return Ranges(*bounds).numbers()

    def mail(self, step: int) -> Tensor:
        """(receiver, owner): the rows that travel for this step."""
        return torch.where(self.step == step, self.rows, 0).double()

    def by_step(self, pairs: Tensor) -> Tensor:
        """(step, rank): the work."""
        return (
            pairs.new_zeros(len(pairs), int(self.step.max()) + 1).scatter_add_(1, self.step, pairs).T.double()
        )

    def _keeps_waiting(self, pairs: Tensor) -> bool:
        steps = [(work, self.mail(n + 1)) for n, work in enumerate(self.by_step(pairs))]
        return finish(steps) > _GOOD_FINISH * int(pairs.sum(1).max())


def finish(steps: Sequence[tuple[Tensor, Tensor]], row_seconds: Tensor | float = 0.0) -> float:
    """When the last rank is done, given each step's seconds of compute and its mail.

    A rank's transfers share its link, and start once it and all its peers have reached the step.
    """
    now = torch.zeros_like(steps[0][0])
    for computing, rows in steps:
        seconds = rows * row_seconds
        ready = torch.where((rows + rows.T) > 0, now, now[:, None]).amax(1)
        now = torch.maximum(now + computing, ready + torch.maximum(seconds.sum(0), seconds.sum(1)))
    return float(now.max())


def _seen_keys(deal: Deal, parts: Sequence[MaskPart]) -> tuple[Tensor, Tensor]:
    """Disjoint ranges of keys, (2, ranges), with the rank that sees each; ordered by rank."""
    found = [_seen_in_row(deal, part, row) for part in parts for row in range(len(part.lo))]
    receivers, lo, hi = (torch.cat(column) for column in zip(*found, strict=True))
    shift = receivers * (deal.tokens + 1)  # lays the ranks' ranges end to end, to merge them all at once
    lo, order = (lo + shift).sort()
    hi, receivers = (hi + shift)[order].cummax(0).values, receivers[order]
    begins = torch.ones_like(lo, dtype=torch.bool)
    begins[1:] = lo[1:] > hi[:-1]
    receivers = receivers[begins]
    return receivers, torch.stack([lo[begins], hi[begins.roll(-1)]]) - receivers * (deal.tokens + 1)


def _seen_in_row(deal: Deal, part: MaskPart, row: int) -> tuple[Tensor, Tensor, Tensor]:
    """Join the spans of neighbouring queries, where they touch and have the same owner."""
    lo, hi = part.lo[row], part.hi[row]
    live = lo < hi if part.holes is None else (lo < hi) & ~part.holes[row]
    begins = torch.empty_like(live)
    begins[1:] = (lo[1:] > hi[:-1]) | (live[1:] ^ live[:-1])
    begins[deal.runs.starts] = True
    first = begins.nonzero()[:, 0]
    last = (first.roll(-1) - 1)[live[first]]
    first = first[live[first]]
    return deal.owners[torch.searchsorted(deal.runs.stops, first, right=True)], lo[first], hi[last]


def _schedule(rows: Tensor, capacity: int) -> Tensor:
    """Few steps, in none of which a rank sends or receives more than `capacity` rows.

    Each rank takes its owners in ring order, spread evenly over the steps, so that ranks which
    share a document keep pace with each other.
    """
    ranks, table = len(rows), rows.tolist()
    fewest = math.ceil(int(torch.maximum(rows.sum(0), rows.sum(1)).max()) / max(capacity, 1))
    received, sent = ([[0] * ranks for _ in range(fewest)] for _ in range(2))
    owners, taken = (rows > 0).sum(1).tolist(), [0] * ranks
    steps, (receivers, senders) = torch.zeros_like(rows), rows.nonzero().T
    order = ((receivers - senders) % ranks).argsort(stable=True)
    receivers, senders, chosen = receivers[order], senders[order], []
    for receiver, owner in zip(receivers.tolist(), senders.tolist(), strict=True):
        count, turn = table[receiver][owner], taken[receiver] * fewest // owners[receiver]
        for later in range(len(sent)):
            step = (turn + later) % len(sent)
            if max(received[step][receiver], sent[step][owner]) + count <= capacity:
                break
        else:
            step = len(sent)
            received.append([0] * ranks)
            sent.append([0] * ranks)
        received[step][receiver] += count
        sent[step][owner] += count
        taken[receiver] += 1
        chosen.append(step + 1)
    return steps.index_put_((receivers, senders), integers(chosen))
