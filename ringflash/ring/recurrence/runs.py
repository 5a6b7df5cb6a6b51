"""`Runs`: a sequence cut into runs. A run is one rank's consecutive tokens of one document.

In a tree, a run also ends at each fork, so that other runs continue only from a run's last token.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringflash.distributed.consistency import in_same_call
from ringflash.distributed.signatures import CallSignature, MessageTag
from ringflash.distributed.transport import Communicator
from ringflash.ring.partition import Partition
from ringflash.ring.partition.partition import Ranges, integers
from ringflash.ring.partition.tree import Tree
from ringflash.ring.plan.cache import PlanCache
from ringflash.ring.recurrence.transfer import Addresses

Plan = TypeVar("Plan")


class Runs:
    """The runs of all ranks, in the sequence's order. Padding has runs too, each like a document of its own.

    Attributes:
        positions: each run's tokens in the whole sequence.
        homes: each run's rank, and its first row in that rank's shard.
        tree: the documents, which are all roots unless they share prefixes.
        depths: how many tokens of its document come before each run.
        parents: the run that each one continues, or -1.
        own: the numbers of this rank's runs.
        cuts_a_document: whether any document has more than one run.
    """

    def __init__(self, comm: Communicator, partition: Partition, device: torch.device) -> None:
        self.comm, self.device = comm, device
        chunks, lengths = partition.chunks, partition.chunks.lengths
        # Lay the ranks' shards end to end. A token's place there gives its rank and its row.
        by_owner = partition.owners.argsort(stable=True)
        place_stops = lengths[by_owner].cumsum(0)
        shifts = (place_stops - chunks.stops[by_owner])[by_owner.argsort()]  # place - position, by chunk
        shard_starts = pad(integers(partition.counts).cumsum(0), (1, 0))
        inner = shard_starts[shard_starts < partition.tokens]  # Inside a Ulysses group, these cut a chunk.
        shard_cuts = inner - shifts[by_owner[torch.searchsorted(place_stops, inner, right=True)]]

        tree = self.tree = partition.tree or Tree(integers(partition.document_lengths))
        cuts = torch.cat([integers([0]), chunks.stops, shard_cuts, tree.stops, tree.forks + 1]).unique()
        starts = cuts[:-1]
        places = starts + shifts[torch.searchsorted(chunks.stops, starts, right=True)]
        ranks = torch.searchsorted(shard_starts, places, right=True) - 1
        self.positions, self.homes = Ranges(starts, cuts[1:]), Addresses(ranks, places - shard_starts[ranks])

        self.depths = tree.depth_of(starts)
        previous = tree.earlier(starts, self.depths.clamp(max=1))
        self.parents = torch.where(self.depths > 0, self._run_of(previous), -1)
        self.own = (ranks == comm.rank).nonzero()[:, 0]
        self.cuts_a_document = bool(self.depths.any())

    def addresses(self, positions: Tensor) -> Addresses:
        """Where the ranks hold the tokens at these positions."""
        runs = self._run_of(positions)
        return Addresses(self.homes.ranks[runs], positions + (self.homes.rows - self.positions.starts)[runs])

    @contextmanager
    def exchanging(self, purpose: str, signature: CallSignature) -> Iterator[MessageTag]:
        """Yield the tag for transfers between runs. If any may cross ranks, all must be in one call."""
        same_call = partial(in_same_call, self.comm, self.device, f"begin to {purpose}", signature)
        with same_call() if self.cuts_a_document else nullcontext():
            yield MessageTag.of(purpose, signature)

    def _run_of(self, positions: Tensor) -> Tensor:
        return torch.searchsorted(self.positions.stops, positions, right=True)


def plan_on_runs(
    plans: PlanCache, x: Tensor, call: CallSignature, kind: Callable[..., Plan], *options: int | None
) -> tuple[Plan, CallSignature]:
    """Return the layout's cached `kind(runs, *options)` for `x`, and the signature that the ranks compare."""

    @torch.inference_mode(False)  # Later calls may save its indices for backward.
    def make() -> Plan:
        return kind(Runs(plans.comm, plans.partition, x.device), *options)

    return plans.get_other((kind, x.device, *options), make, call, x.shape[1])
