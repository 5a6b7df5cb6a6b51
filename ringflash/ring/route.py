"""One rank's steps: which rows it sends and receives in each, and the mask of the block that arrives."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringflash.kernels.contract import LARGEST_TILE
from ringflash.masks.spec import BlockMask, MaskPart
from ringflash.ring.deal import Deal, integers
from ringflash.ring.traffic import Traffic


class Parcel(NamedTuple):
    """The rows that one rank sends to another."""

    peer: int
    place: slice  # where they lie among all the rows that this rank sends, or receives, in the step
    rows: slice | Tensor  # which rows of their owner's shard they are


class Step(NamedTuple):
    """One block of keys, in ascending order, and the transfers that bring every rank its block."""

    positions: Tensor
    masks: Sequence[BlockMask]  # none if the block is empty
    sends: Sequence[Parcel] = ()
    receives: Sequence[Parcel] = ()
    order: Tensor | None = None  # sorts the rows received; None if they arrive sorted
    reverse: Tensor | None = None  # undoes that


class Route:
    """Made once for a layout and a mask. Its tensors are on the device, so a call copies none there.

    Attributes:
        steps: step 0 holds the rank's own keys, and the others those that travel.
        pairs: the unmasked pairs of this rank's queries, for each row of the mask.
        early: the tiles of queries that see no key that travels, as `passes.Forward` takes them.
    """

    def __init__(
        self,
        deal: Deal,
        parts: Sequence[MaskPart],
        rank: int,
        device: torch.device,
        work: Tensor | None = None,
    ) -> None:
        self._traffic, self._rank, self._device = Traffic(deal, parts, work), rank, device
        self._own = self._traffic.shares[rank].numbers()
        self._parts = [_of_queries(part, self._own) for part in parts]
        self.pairs = torch.stack(torch.broadcast_tensors(*(p.lengths().sum(1) for p in self._parts))).sum(0)
        self.steps = [self._block(self._own), *map(self._step, range(1, self._traffic.steps + 1))]
        self.last_block = max(number for number, step in enumerate(self.steps) if step.masks or not number)
        self.early = self._early_tiles()
        self.most_sent = max((step.sends[-1].place.stop for step in self.steps if step.sends), default=0)
        self.most_received = max((len(step.positions) for step in self.steps[1:]), default=0)

    def travels(self, number: int) -> bool:
        return 0 < number < len(self.steps)

    @cached_property
    def backward_steps(self) -> list[Step]:
        """The same steps, with the later two thirds of the own keys moved to one more at the end.

        It hides the return of the last gradients, which are twice the size of the first block.
        """
        own, *others = self.steps
        if not others:
            return [own]
        cut = len(self._own) // 3 // LARGEST_TILE * LARGEST_TILE
        early, late = zip(*(_split(mask, cut) for mask in own.masks), strict=True) if cut else ((), own.masks)
        return [own._replace(masks=early), *others, own._replace(masks=late)]

    def _early_tiles(self) -> Tensor | None:
        if not self.last_block or len(self._parts) > 1 or self._parts[0].holes is not None:
            return None
        spans = torch.cat([mask.by_query for step in self.steps[1:] for mask in step.masks])
        sees = pad((spans[:, 0] < spans[:, 1]).any(0), (0, -len(self._own) % LARGEST_TILE))
        return (~sees.view(-1, LARGEST_TILE).any(1)).int()

    def _block(self, keys: Tensor) -> Step:
        masks = [part.block(None, keys, self._device) for part in self._parts] if len(keys) else []
        return Step(keys.to(self._device), masks)

    def _step(self, number: int) -> Step:
        traffic, rank = self._traffic, self._rank
        sent = {
            receiver: traffic.wanted(receiver, rank) for receiver in _where(traffic.step[:, rank], number)
        }
        wanted = {owner: traffic.wanted(rank, owner) for owner in _where(traffic.step[rank], number)}
        keys = {owner: traffic.shares[owner].numbers()[rows] for owner, rows in wanted.items()}
        owners = sorted(keys, key=lambda owner: int(keys[owner][0]))
        positions, order, reverse = torch.cat([integers([]), *(keys[owner] for owner in owners)]), None, None
        if (positions[1:] < positions[:-1]).any():
            positions, order = positions.sort()
            order = order.to(self._device)
            reverse = order.argsort()
        sends, receives = self._parcels(sent), self._parcels({owner: wanted[owner] for owner in owners})
        return self._block(positions)._replace(sends=sends, receives=receives, order=order, reverse=reverse)

    def _parcels(self, wanted: dict[int, slice | Tensor]) -> list[Parcel]:
        parcels, start = [], 0
        for peer, rows in wanted.items():
            count, rows = (
                (rows.stop - rows.start, rows)
                if isinstance(rows, slice)
                else (len(rows), rows.to(self._device))
            )
            parcels.append(Parcel(peer, slice(start, start + count), rows))
            start += count
        return parcels


def _where(numbers: Tensor, number: int) -> list[int]:
    return (numbers == number).nonzero()[:, 0].tolist()


def _of_queries(part: MaskPart, queries: Tensor) -> MaskPart:
    holes = None if part.holes is None else part.holes[:, queries]
    return MaskPart(
        part.lo[:, queries], part.hi[:, queries], holes if holes is not None and holes.any() else None
    )


def _split(mask: BlockMask, cut: int) -> tuple[BlockMask, BlockMask]:
    """The mask without the keys from `cut` on, and without those before it."""
    early, late = mask.by_key.clone(), mask.by_key.clone()
    early[..., cut:], late[..., :cut] = mask.by_query.shape[2], 0
    return (
        mask._replace(by_query=mask.by_query.clamp(max=cut), by_key=early),
        mask._replace(by_query=mask.by_query.clamp(min=cut), by_key=late),
    )
