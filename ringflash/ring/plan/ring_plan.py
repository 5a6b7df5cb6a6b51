"""`RingPlan`: one rank's steps. Each says which keys to send and receive, and masks the block they make."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringflash.base.masks.spec import BlockMask, LiveTokens, MaskPart, MaskSpec, live_tokens, upload
from ringflash.base.masks.tile_order import spanned_keys
from ringflash.kernels.contract import LARGEST_TILE
from ringflash.kernels.sampling.record import mean_span
from ringflash.ring.partition.cost import pairs_between, sampled_pairs_between
from ringflash.ring.partition.partition import Partition, integers
from ringflash.ring.partition.tree import Tree
from ringflash.ring.plan.comm_schedule import CommSchedule

_MOST_CHUNKS = 4096  # With more, counting the work between ranks is too slow, and steps are not merged.


class PeerSlice(NamedTuple):
    """The rows of one message, which this rank sends to a peer or receives from it."""

    peer: int  # its rank in the ring
    in_buffer: slice  # where they lie in the step's send or receive buffer
    in_shard: slice | Tensor  # which rows of their owner's shard they are


class Step(NamedTuple):
    """The KV block that this rank computes on, and what it sends and receives in the step before."""

    positions: Tensor  # of the block's keys, ascending
    masks: Sequence[BlockMask]  # none if the block is empty
    sends: Sequence[PeerSlice] = ()
    receives: Sequence[PeerSlice] = ()
    order: Tensor | None = None  # sorts the received rows by position; None if they arrive sorted
    inverse_order: Tensor | None = None


class RingPlan:
    """One rank's steps for a partition and a mask. Its tensors are on the device, so a call uploads none.

    With `head_parallel`, it covers all tokens of this rank's Ulysses group.

    Attributes:
        steps: step 0 has the rank's own keys, and the later ones those of other ranks.
        last_block: the last step whose block is not empty.
        last_blocks: for each tile of queries, the last step in which it sees keys; see `contract.Early`.
        live: the tokens that are not padding.
        pairs: the unmasked pairs of this rank's queries, for each batch entry of the mask.
        mean_span: how many keys the mean query of the whole ring sees.
        most_sent, most_received: the most keys that any step sends and receives, which size the buffers.
    """

    def __init__(
        self,
        partition: Partition,
        mask: MaskSpec,
        rank: int,
        device: torch.device,
        most_rows: int = 0,
        fast_links: bool = False,
    ) -> None:
        self.partition, self.rank, self._device = partition, rank, device
        assert partition.tree is None or mask == MaskSpec(causal=True), "see recurrence/window.py"
        if partition.documents is not None:
            mask = mask._replace(documents=(partition.documents,))
        parts = mask.parts(partition.tokens, partition.tokens)
        self._schedule = CommSchedule(partition, parts, _work(partition, mask, parts), most_rows, fast_links)
        self._owner, self._member = divmod(rank, partition.head_parallel)
        self._own = self._schedule.owned[self._owner].numbers()
        self._parts = [_of_queries(part, self._own) for part in parts]
        if partition.tree is not None:
            self._parts += _ancestor_parts(partition.tree, self._own, partition.tokens)
        self.steps = [self._block(self._own), *map(self._step, range(1, self._schedule.steps + 1))]
        self.last_block = max(number for number, step in enumerate(self.steps) if step.masks or not number)
        self.last_blocks = self._last_blocks()
        self.live = self._live(mask, parts)
        self.pairs = torch.stack(torch.broadcast_tensors(*(p.lengths().sum(1) for p in self._parts))).sum(0)
        self.mean_span = mean_span(parts) + _mean_ancestors(partition)
        self.most_sent = max((step.sends[-1].in_buffer.stop for step in self.steps if step.sends), default=0)
        self.most_received = max((len(step.positions) for step in self.steps[1:]), default=0)

    def is_remote(self, number: int) -> bool:
        """Whether there is a step of this number, and it uses other ranks' keys."""
        return 0 < number < len(self.steps)

    @cached_property
    def backward_steps(self) -> list[Step]:
        """The same steps, but the rank's own keys are split 1 : 2 between the first and an extra last one.

        The first third hides the first KV transfer. The rest hides the last transfer of dK and dV, which
        are fp32 and so twice as large.
        """
        own, *others = self.steps
        if not others:
            return [own]
        cut = len(self._own) // 3 // LARGEST_TILE * LARGEST_TILE
        first, last = zip(*(_split(mask, cut) for mask in own.masks), strict=True) if cut else ((), own.masks)
        return [own._replace(masks=first), *others, own._replace(masks=last)]

    def _block(self, keys: Tensor) -> Step:
        parts = self._parts if len(keys) else []
        if len(parts) > 1:  # Each costs a launch, and a block often holds no key of some.
            busy = [part for part in parts if spanned_keys(part.lo, part.hi, keys).diff(dim=0).any()]
            parts = busy or parts[:1]
        return Step(upload(keys, self._device), [part.block(None, keys, self._device) for part in parts])

    def _step(self, number: int) -> Step:
        schedule, us = self._schedule, self._owner
        receivers, owners = schedule.peers(us, number)
        sent = [(peer, rows) for peer in receivers for rows in schedule.messages(peer, us)]
        held = {peer: schedule.owned[peer].numbers() for peer in owners}
        needed = [(peer, rows) for peer in owners for rows in schedule.messages(us, peer)]
        needed.sort(key=lambda message: int(held[message[0]][message[1]][0]))
        positions = torch.cat([integers([]), *(held[peer][rows] for peer, rows in needed)])
        order = inverse = None
        if len(owners) > 1 and (positions[1:] < positions[:-1]).any():
            positions, order = positions.sort()
            order = upload(order, self._device)
            inverse = order.argsort()
        return Step(*self._block(positions)[:2], self._slices(sent), self._slices(needed), order, inverse)

    def _slices(self, messages: Sequence[tuple[int, slice | Tensor]]) -> list[PeerSlice]:
        """Lay the rows end to end. In another Ulysses group, the peer is the rank that has our heads."""
        slices, start = [], 0
        for owner, rows in messages:
            stop = start + (rows.stop - rows.start if isinstance(rows, slice) else len(rows))
            rows = rows if isinstance(rows, slice) else upload(rows, self._device)
            peer = owner * self.partition.head_parallel + self._member
            slices.append(PeerSlice(peer, slice(start, stop), rows))
            start = stop
        return slices

    def _last_blocks(self) -> Tensor | None:
        if not self.last_block or len(self._parts) > 1 or self._parts[0].blind_queries is not None:
            return None
        busy = [n * mask.order.is_busy for n, step in enumerate(self.steps) for mask in step.masks]
        return upload(torch.stack(busy).amax(0).int(), self._device)

    def _live(self, mask: MaskSpec, parts: Sequence[MaskPart]) -> LiveTokens:
        if mask.spans is not None:
            return live_tokens(parts, self.partition.tokens).on(self._device, self._own)
        real = self._own[None] < sum(self.partition.document_lengths)
        return LiveTokens(real, real).on(self._device)


def _work(partition: Partition, mask: MaskSpec, parts: Sequence[MaskPart]) -> Tensor | None:
    if len(partition.owners) > _MOST_CHUNKS:
        return None
    return pairs_between(partition, mask) if mask.spans is None else sampled_pairs_between(partition, parts)


def _of_queries(part: MaskPart, queries: Tensor) -> MaskPart:
    blind = None if part.blind_queries is None else part.blind_queries[:, queries]
    if blind is not None and not blind.any():
        blind = None
    return MaskPart(part.lo[:, queries], part.hi[:, queries], blind)


def _mean_ancestors(partition: Partition) -> float:
    """How many keys the mean query of a tree sees outside its own branch."""
    tree = partition.tree
    return 0.0 if tree is None else float(tree.depths @ (tree.stops - tree.starts)) / partition.tokens


def _ancestor_parts(tree: Tree, queries: Tensor, tokens: int) -> list[MaskPart]:
    """What these queries see outside their own branches: one part for each level of the tree.

    A kernel reads all keys between the bounds of a tile's first and last query. So queries with no ancestor
    at a level stay at the last span's end until their tile is over, and then jump to the next span's start.
    """
    stops = torch.searchsorted(queries, pad(tree.stops, (0, 1), value=tokens))  # The last branch is padding.
    lengths, parts = stops.diff(prepend=integers([0])), []
    for lo, hi in pad(tree.ancestors, (0, 1)):
        is_live = (lo < hi) & (lengths > 0)
        if not is_live.any():
            continue
        last_hi = (hi * is_live).cummax(0).values
        next_lo = torch.where(is_live, lo, tokens).flip(0).cummin(0).values.flip(0)
        live_stop = (stops * is_live).cummax(0).values
        staying = (live_stop + -live_stop % LARGEST_TILE - stops + lengths).clamp(min=0).minimum(lengths)
        counts = torch.stack([staying, lengths - staying], 1).flatten().numpy()
        bounds = (torch.stack([torch.where(is_live, x, last_hi), next_lo], 1) for x in (lo, hi))
        parts.append(MaskPart(*(torch.from_numpy(x.numpy().repeat(counts))[None] for x in bounds)))
    return parts


def _split(mask: BlockMask, cut: int) -> tuple[BlockMask, BlockMask]:
    """Split a mask in two: one for the keys before `cut`, and one for the rest."""
    first, last = mask.by_key.clone(), mask.by_key.clone()
    first[..., cut:], last[..., :cut] = mask.by_query.shape[2], 0
    return (
        mask._replace(by_query=mask.by_query.clamp(max=cut), by_key=first),
        mask._replace(by_query=mask.by_query.clamp(min=cut), by_key=last),
    )
