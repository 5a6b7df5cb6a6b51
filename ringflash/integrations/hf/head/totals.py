"""Sums over the ranks of a ring. Without a ring, this rank's value is the sum."""

import torch
from torch import Tensor

from ringflash.ring.group import RingGroup


def ring_total(x: Tensor, ring: RingGroup | None, purpose: str) -> Tensor:
    """The sum of the ranks' tensors, without a gradient."""
    if ring is None:
        return x.detach()
    return torch.stack(ring.comm.all_gather(x.detach().reshape(-1), purpose)).sum(0).view_as(x)


def total_loss(share: Tensor, ring: RingGroup | None) -> Tensor:
    """The sum of the ranks' shares. Its gradient is scaled up, since engines average over the ranks."""
    return ring_total(share, ring, "sum the loss") + (share - share.detach()) * ring_size(ring)


def ring_size(ring: RingGroup | None) -> int:
    return 1 if ring is None else ring.size
