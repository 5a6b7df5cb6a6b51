"""`CommSchedule`: which rows of keys each rank needs from each other, and in which step they are sent.

Every rank works this out for the whole ring, and so knows what to send without being asked. With
`head_parallel`, read "Ulysses group" for "rank".
"""

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise, starmap

import numpy as np
import torch
from torch import Tensor

from ringflash.base.masks.spec import MaskPart
from ringflash.ring.partition.partition import Partition, Ranges, integers
from ringflash.ring.plan.steps import Transfers, assign_steps, simulate_pass

_ACCEPTED_DELAY = 1.05  # the simulated time of a pass, over the busiest rank's own work
_STEP_COST = 600  # On an H200, a further step costs each query up to as much as this many more keys.
_MOST_RUNS = 6  # A pair of ranks with more runs of keys gathers them into one message.


class CommSchedule:
    """The transfers of the whole ring. A step's buffer holds one rank's keys.

    With `pairs`, the work by (receiver, owner), steps in which ranks would wait are merged, to `most_rows`.
    With `fast_links`, so are short ones. On slower links, they must stay short to overlap their transfers.

    Attributes:
        owned: the positions that each rank holds.
        rows: (receiver, owner): how many of the owner's keys the receiver sees; 0 for its own.
        step: (receiver, owner): the step that uses those keys, from 1; 0 where none are sent.
        steps: how many steps there are after step 0, in which each rank uses its own keys.
    """

    def __init__(
        self,
        partition: Partition,
        parts: Sequence[MaskPart],
        pairs: Tensor | None = None,
        most_rows: int = 0,
        fast_links: bool = False,
    ) -> None:
        size = partition.size
        self.owned = [partition.owned_by(rank) for rank in range(size)]
        self._chunk_ends = [owned.lengths.cumsum(0).numpy() for owned in self.owned]
        receivers, seen = _seen_keys(partition, parts)
        needed = torch.stack([owned.count_below(seen) for owned in self.owned])  # (owner, 2, ranges)
        self._needed = needed.numpy()
        self._first_range = torch.searchsorted(receivers, integers(range(size + 1))).tolist()
        self.rows = receivers.new_zeros(size, size).index_add_(0, receivers, needed.diff(dim=1)[:, 0].T)
        self.rows.fill_diagonal_(0)
        least = max(partition.owner_counts)
        if pairs is None:
            self.step = assign_steps(self.rows, least)
        else:
            step_cost = _STEP_COST * least if fast_links else 0
            self.step = _merged_steps(self.rows, pairs, least, min(most_rows, partition.tokens), step_cost)
        self.steps = int(self.step.max())

    def peers(self, rank: int, number: int) -> tuple[list[int], list[int]]:
        """The ranks that use this rank's keys in step `number`, and those whose keys it uses in that step."""
        step = self.step.numpy()
        return np.flatnonzero(step[:, rank] == number).tolist(), np.flatnonzero(step[rank] == number).tolist()

    def messages(self, receiver: int, owner: int) -> Sequence[slice | Tensor]:
        """The rows of the owner's shard that the receiver sees, message by message.

        A run of rows within one chunk needs no copy on either side: it is sent from where it lies, and
        arrives in its place among the block's other keys.
        """
        bounds = self._needed[owner, :, self._first_range[receiver] : self._first_range[receiver + 1]]
        whole, ends, runs = _joined(bounds), self._chunk_ends[owner], list[slice]()
        for rows in whole:
            cuts = ends[bisect_right(ends, rows.start) : bisect_left(ends, rows.stop)]
            if len(runs) + len(cuts) >= _MOST_RUNS:
                return whole if len(whole) == 1 else [Ranges(*torch.from_numpy(bounds)).numbers()]
            runs += starmap(slice, pairwise([rows.start, *cuts.tolist(), rows.stop]))
        return runs


def _joined(bounds: np.ndarray) -> list[slice]:
    """Ascending ranges, given as (2, ranges), without the empty ones, and joined where they touch."""
    joined: list[slice] = []
    for start, stop in zip(*bounds.tolist(), strict=True):
        if joined and joined[-1].stop == start:
            joined[-1] = slice(joined[-1].start, stop)
        elif start < stop:
            joined.append(slice(start, stop))
    return joined


def work_by_step(pairs: Tensor, step: Tensor) -> Tensor:
    """Sum the work by (step, rank). `pairs` and `step` are indexed by (receiver, owner)."""
    return pairs.new_zeros(int(step.max()) + 1, len(pairs)).scatter_add_(0, step.T, pairs.T).double()


def _merged_steps(rows: Tensor, pairs: Tensor, least: int, most: int, step_cost: int) -> Tensor:
    """Double the buffer from `least` rows up to `most` until little time is lost, and return its steps."""
    steps_for = functools.cache(functools.partial(assign_steps, rows))
    receivers, owners = rows.nonzero().T

    def is_enough(capacity: int) -> bool:
        step = steps_for(capacity)
        if step.max() <= 1:
            return True
        instant = Transfers(step[receivers, owners] - 1, receivers, owners, torch.zeros_like(owners))
        finish = simulate_pass(work_by_step(pairs, step), instant) + step_cost * int(step.max() - 1)
        return finish <= _ACCEPTED_DELAY * int(pairs.sum(1).max())

    if most <= least or is_enough(least):
        return steps_for(least)
    if not is_enough(most):  # This is usual in a large ring, where it saves the slow search below.
        return steps_for(most)
    larger = [*(least << n for n in range(1, most.bit_length()) if least << n < most), most]
    return steps_for(larger[bisect_left(larger, True, hi=len(larger) - 1, key=is_enough)])


def _seen_keys(partition: Partition, parts: Sequence[MaskPart]) -> tuple[Tensor, Tensor]:
    """Return `receivers`, sorted, and disjoint `ranges`: `receivers[i]` sees the keys in `ranges[:, i]`."""
    found = [_seen_in_row(partition, part, row) for part in parts for row in range(len(part.lo))]
    if partition.tree is not None:
        owners, _, (starts, stops) = partition.ancestors()
        found.append((owners, starts, stops))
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
