"""`CommSchedule`: which rows of keys each rank needs from each other, and in which step they are sent.

Every rank works this out for the whole ring, and so knows what to send without being asked. With
`head_parallel`, read "Ulysses group" for "rank".
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ringflash.masks.spec import MaskPart
from ringflash.ring.partition.partition import Partition, Ranges, integers

MOST_ROWS = 1 << 17  # A step's buffer holds one rank's keys. It may grow to so many rows, to save waiting.
_ACCEPTED_DELAY = 1.05  # the simulated time of a pass, over the busiest rank's own work


class CommSchedule:
    """Given `pairs`, the work by (receiver, owner), it merges steps where ranks would wait for each other.

    Attributes:
        owned: the positions that each rank holds.
        rows: (receiver, owner): how many of the owner's keys the receiver sees; 0 for its own.
        step: (receiver, owner): the step that uses those keys, from 1; 0 where none are sent.
        steps: how many steps there are after step 0, in which each rank uses its own keys.
    """

    def __init__(self, partition: Partition, parts: Sequence[MaskPart], pairs: Tensor | None = None) -> None:
        size = partition.size
        self.owned = [partition.owned_by(rank) for rank in range(size)]
        receivers, seen = _seen_keys(partition, parts)
        self._needed = torch.stack([owned.count_below(seen) for owned in self.owned])  # (owner, 2, ranges)
        self._first_range = torch.searchsorted(receivers, integers(range(size + 1))).tolist()
        self.rows = receivers.new_zeros(size, size).index_add_(0, receivers, self._needed.diff(dim=1)[:, 0].T)
        self.rows.fill_diagonal_(0)
        capacity = max(partition.owner_counts)
        self.step = _assign_steps(self.rows, capacity)
        while pairs is not None and capacity < MOST_ROWS and self.step.max() > 1 and self._ranks_wait(pairs):
            capacity = min(2 * capacity, MOST_ROWS)
            self.step = _assign_steps(self.rows, capacity)
        self.steps = int(self.step.max())

    def needed_rows(self, receiver: int, owner: int) -> slice | Tensor:
        """The rows of the owner's shard that the receiver sees: a slice, if they are consecutive."""
        bounds = self._needed[owner, :, self._first_range[receiver] : self._first_range[receiver + 1]]
        ranges = [(start, stop) for start, stop in zip(*bounds.tolist(), strict=True) if start < stop]
        if all(a[1] == b[0] for a, b in pairwise(ranges)):
            return slice(ranges[0][0], ranges[-1][1])
        return Ranges(*bounds).numbers()

    def rows_for_step(self, step: int) -> Tensor:
        """(receiver, owner): how many rows are sent for this step."""
        return torch.where(self.step == step, self.rows, 0).double()

    def work_by_step(self, pairs: Tensor) -> Tensor:
        """From the work by (receiver, owner) to the work by (step, rank)."""
        steps = int(self.step.max()) + 1
        return pairs.new_zeros(len(pairs), steps).scatter_add_(1, self.step, pairs).T.double()

    def _ranks_wait(self, pairs: Tensor) -> bool:
        steps = [(work, self.rows_for_step(n + 1)) for n, work in enumerate(self.work_by_step(pairs))]
        return simulate_pass(steps) > _ACCEPTED_DELAY * int(pairs.sum(1).max())


def simulate_pass(steps: Sequence[tuple[Tensor, Tensor]], row_seconds: Tensor | float = 0.0) -> float:
    """When the last rank is done, given each step's seconds of compute and the rows that are sent during it.

    A rank's transfers share its link, and start once it and all its peers have reached the step.
    """
    now = torch.zeros_like(steps[0][0])
    for computing, rows in steps:
        seconds = rows * row_seconds
        ready = torch.where((rows + rows.T) > 0, now, now[:, None]).amax(1)
        now = torch.maximum(now + computing, ready + torch.maximum(seconds.sum(0), seconds.sum(1)))
    return float(now.max())


def _seen_keys(partition: Partition, parts: Sequence[MaskPart]) -> tuple[Tensor, Tensor]:
    """`receivers[i]` needs the keys `ranges[0, i]:ranges[1, i]`. Sorted by receiver; disjoint for each."""
    found = [_seen_in_row(partition, part, row) for part in parts for row in range(len(part.lo))]
    receivers, lo, hi = (torch.cat(column) for column in zip(*found, strict=True))
    stride = partition.tokens + 1  # Laying the ranks' ranges end to end lets one sort merge them all.
    lo, order = (lo + receivers * stride).sort()
    hi, receivers = (hi + receivers * stride)[order].cummax(0).values, receivers[order]
    begins = torch.ones_like(lo, dtype=torch.bool)
    begins[1:] = lo[1:] > hi[:-1]
    receivers = receivers[begins]
    return receivers, torch.stack([lo[begins], hi[begins.roll(-1)]]) - receivers * stride


def _seen_in_row(partition: Partition, part: MaskPart, row: int) -> tuple[Tensor, Tensor, Tensor]:
    """Join the spans of neighbouring queries, where they touch and have the same owner."""
    lo, hi = part.lo[row], part.hi[row]
    live = lo < hi if part.blind_queries is None else (lo < hi) & ~part.blind_queries[row]
    begins = torch.empty_like(live)
    begins[1:] = (lo[1:] > hi[:-1]) | (live[1:] ^ live[:-1])
    begins[partition.chunks.starts] = True
    first = begins.nonzero()[:, 0]
    last = (first.roll(-1) - 1)[live[first]]
    first = first[live[first]]
    chunks = torch.searchsorted(partition.chunks.stops, first, right=True)
    return partition.owners[chunks], lo[first], hi[last]


def _assign_steps(rows: Tensor, capacity: int) -> Tensor:
    """Each transfer's step. Steps are few, and in none does a rank send or receive over `capacity` rows.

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
