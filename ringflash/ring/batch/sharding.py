"""`ring.shard`: a rank's part of a batch, and the count that makes the ranks' mean loss the true one."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ringflash.base.handles import lookup, uncompiled
from ringflash.base.masks.spec import upload
from ringflash.distributed.errors import RingMismatchError
from ringflash.distributed.signatures import MessageTag, checksum, differences, signature_of
from ringflash.distributed.transport import Communicator
from ringflash.ring.batch.packing import IGNORED, Packed, pack
from ringflash.ring.batch.prefixes import SharedPrefixes, copies_of
from ringflash.ring.group import RingGroup
from ringflash.ring.layout import Layout
from ringflash.ring.partition import partition_tokens
from ringflash.ring.plan.cache import PlanCache

Batch = Mapping[str, Any]
Shard = dict[str, Any]
_OPTIONS = {"strategy": "balanced", "causal": True, "window": None}


class BatchLayout(Layout):
    """The layout of a packed batch.

    Attributes:
        documents: the lengths of the batch's documents or, if they share prefixes, of the tree's branches.
        entries: the names of the tensors that were split.
        real_tokens: their sum. Any tokens after them are padding, so that no rank is empty.
        origins: where each token of the packed batch stood in the flattened one, which has padding.
        largest_position: the largest of all ranks' position_ids.
        shared: the tree, if there is one. `attention` then takes only `causal=True` as its mask.
    """

    def __init__(
        self,
        ring: RingGroup,
        packed: Packed,
        options: Mapping[str, Any],
        shared: SharedPrefixes | None = None,
        **arguments: Any,
    ) -> None:
        if unknown := sorted(options.keys() - _OPTIONS):
            raise TypeError(f"ring.shard has no option {unknown[0]!r}. It takes {', '.join(_OPTIONS)}.")
        tree = None if shared is None else shared.tree
        self.documents = packed.documents if tree is None else (tree.stops - tree.starts).tolist()
        self.real_tokens, self._shape = sum(self.documents), packed.kept.shape
        self.origins = packed.kept.flatten().nonzero()[:, 0]
        self.shared, self.entries = shared, set(packed.columns)
        self.largest_position = int(packed.columns["position_ids"].max()) if self.real_tokens else 0
        strategy, causal, window = (_OPTIONS | dict(options)).values()
        partition = partition_tokens(
            self.real_tokens,
            ring.size,
            self.documents,
            head_parallel=ring.head_parallel,
            tree=tree,
            **options,
        )
        compared = packed.columns.items() if ring.size > 1 else ()
        arguments |= {f"the batch's {name}": checksum(x) for name, x in compared if not x.is_floating_point()}
        super().__init__(
            ring,
            partition.without_empty_ranks(),
            strategy=strategy,
            causal_hint=causal,
            window_hint=window,
            **arguments,
        )
        positions = lookup(self.handle).positions  # on the host
        self._own = positions[positions < self.real_tokens]  # among the batch's tokens
        if shared is not None:
            self._own = shared.stored[self._own]

    @property
    def copies(self) -> Tensor:
        """How many of the batch's tokens each of this rank's stands for: 0 for padding, more in a prefix."""
        if self.shared is None:
            return (self.positions < self.real_tokens).long()
        return self.shard(self.shared.places.bincount(minlength=self.tokens).to(self.positions.device), dim=0)

    def take(self, column: Tensor, filler: int = 0) -> Tensor:
        """This rank's part of a packed column, as (1, shard, ...) on the ring's device."""
        padding = column.new_full((len(self.positions) - len(self._own), *column.shape[1:]), filler)
        return torch.cat([column[self._own], padding])[None].to(self.ring.device)

    def restore(self, x: Tensor) -> Tensor:
        """Gather (1, shard, ...) into the batch's own (rows, tokens, ...), with zeros for its padding."""
        places = slice(self.real_tokens) if self.shared is None else self.shared.places
        return restored(self, places, self.origins, self._shape, x)


@uncompiled
def restored(layout: Layout, places: Tensor | slice, origins: Tensor, shape: torch.Size, x: Tensor) -> Tensor:
    """Gather `x`, and put its values at `places` where `origins` says in a flattened batch of zeros."""
    whole = layout.gather(x)[0]
    whole = whole[places] if isinstance(places, slice) else copies_of(whole, upload(places, x.device))
    batch = whole.new_zeros(shape.numel(), *x.shape[2:]).index_put((upload(origins, x.device),), whole)
    return batch.unflatten(0, shape)


class NoCache:
    """A shard's `use_cache`. An enabled model takes it for False.

    Stock Transformers ignores `layout`, and would train on each rank's tokens as if they were the whole
    text. The one thing that every stock decoder does first is to test `use_cache`, so that raises.
    """

    def __bool__(self) -> bool:
        raise ValueError(
            "A shard from ring.shard has reached a model that does not read its layout, and would see only "
            "this rank's tokens. Call hf.enable(model) first, and pass the whole shard. If the model's own "
            'code passes the layout to attention, set shard["use_cache"] = False.'
        )


class UnusedShards:
    """Notices a model of the user's own that ignores `layout`, and so attends within each shard."""

    WARNING = (
        "Shards from ring.shard have been dropped, and no attention call has used their layout. A model that "
        "ignores it sees only its own rank's tokens. Call hf.enable(model), or pass layout= to attention."
    )

    def __init__(self) -> None:
        self._first: tuple[weakref.ref[Layout], PlanCache] | None = None
        self._settled = False

    def notice(self, layout: Layout) -> bool:
        """Call it for each new shard. It returns True, at most once, if the first was dropped unused."""
        if self._settled:
            return False
        first, plans = self._first = self._first or (weakref.ref(layout), lookup(layout.handle))
        if not (plans.used or first() is None):
            return False
        self._first, self._settled = None, True
        return not plans.used


def shard_uncounted(ring: RingGroup, batch: Batch, **options: Any) -> Shard:
    """Make a shard without `num_items_in_batch`, for which no other rank is needed."""
    return _shard(ring, pack(batch), options)


def shard_counted(
    ring: RingGroup, counters: Communicator, batches: Sequence[Any], options: Mapping[str, Any]
) -> list[Shard]:
    """Shard a step's micro-batches. Their targets are summed over `counters`, which spans all rings."""
    try:
        if not batches:
            raise ValueError("ring.shard got an empty list. Pass one batch, or a step's micro-batches.")
        packs = [pack(batch) for batch in batches]
        shards = [_shard(ring, packed, options, micro_batches=len(packs)) for packed in packs]
    except (TypeError, ValueError) as error:
        _reports(counters, {"error": str(error)})  # so that the other rings do not wait for this one
        raise
    reports = _reports(counters, {"targets": sum(packed.targets for packed in packs), "length": len(packs)})
    for rank, report in reports.items():
        if "error" in report:
            raise ValueError(f"rank {rank} could not shard its batch: {report['error']}")
    if sentences := differences(
        {rank: signature_of(micro_batches=r["length"]) for rank, r in reports.items()}
    ):
        raise RingMismatchError(f"{sentences[0]} Every rank must pass ring.shard equally many.")
    count = sum(report["targets"] for report in reports.values()) / (len(reports) * ring.size * len(packs))
    return [shard | {"num_items_in_batch": count or 1.0} for shard in shards]


def _reports(counters: Communicator, ours: dict[str, Any]) -> dict[int, Any]:
    return counters.gather_values(ours, MessageTag.of("count the targets in ring.shard"))


def _shard(ring: RingGroup, packed: Packed, options: Mapping[str, Any], **arguments: Any) -> Shard:
    layout = BatchLayout(ring, packed, options, **arguments)
    shard: Shard = {
        name: layout.take(x, IGNORED if name == "shift_labels" else 0) for name, x in packed.columns.items()
    }
    # A model computes its loss only if it is given labels, and reads shift_labels in their place.
    return shard | {"labels": shard["shift_labels"], "use_cache": NoCache(), "layout": layout}
