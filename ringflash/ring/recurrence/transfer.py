"""`RowTransfer`: some rows of one rank's tensor are copied to other ranks."""

from typing import NamedTuple

import torch
from torch import Tensor

from ringflash.distributed.signatures import MessageTag
from ringflash.distributed.transport import Communicator


class Addresses(NamedTuple):
    """Rows of the ranks' tensors, as int64 CPU tensors."""

    ranks: Tensor
    rows: Tensor

    def at(self, index: Tensor) -> "Addresses":
        return Addresses(self.ranks[index], self.rows[index])


class RowTransfer:
    """This rank's part in copying each of `sources` to the matching target. All ranks pass the same.

    Attributes:
        rows: the targets on this rank, in the order in which `fetch` returns their values.
    """

    def __init__(
        self, comm: Communicator, sources: Addresses, targets: Addresses, device: torch.device
    ) -> None:
        self._comm = comm
        self._sent, self._sent_counts = self._by_peer(sources, targets.ranks, device)
        self.rows, self._received_counts = self._by_peer(targets, sources.ranks, device)

    def fetch(self, x: Tensor, tag: MessageTag) -> Tensor:
        """Send our sources' rows of `x`, and return the values for our targets."""
        values = x.new_empty(len(self.rows), *x.shape[1:])
        sends = x.index_select(0, self._sent).split(self._sent_counts)
        self._comm.all_to_all(sends, values.split(self._received_counts), tag)
        return values

    def _by_peer(self, ours: Addresses, peers: Tensor, device: torch.device) -> tuple[Tensor, list[int]]:
        here = ours.ranks == self._comm.rank
        peers, order = peers[here].sort(stable=True)
        return ours.rows[here][order].to(device), peers.bincount(minlength=self._comm.size).tolist()
