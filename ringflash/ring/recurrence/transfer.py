"""`RowTransfer`: ranks fetch copies of each other's rows, and send the copies' gradients back."""

from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import torch
from torch import Tensor

from ringflash.base.masks.spec import upload
from ringflash.distributed.signatures import MessageTag
from ringflash.distributed.transport import Communicator

_RANK_STRIDE = 1 << 32  # more than any rank's rows


class Addresses(NamedTuple):
    """Rows of the ranks' tensors, as int64 CPU tensors."""

    ranks: Tensor
    rows: Tensor

    def at(self, index: Tensor) -> "Addresses":
        return Addresses(self.ranks[index], self.rows[index])


class RowTransfer:
    """This rank's part in copying each of `sources` to the rank that `receivers` names for it.

    All ranks pass equal arguments. A row that a rank needs several times is sent to it once.
    """

    def __init__(
        self, comm: Communicator, sources: Addresses, receivers: Tensor, device: torch.device
    ) -> None:
        self._comm = comm
        is_sent, is_received = sources.ranks == comm.rank, receivers == comm.rank
        rows, _, self._sends = _by_peer(receivers[is_sent], sources.rows[is_sent])
        arriving, copies, self._receives = _by_peer(*sources.at(is_received))
        self._sent_rows, self._copies, self._arriving = (
            upload(rows, device),
            upload(copies, device),
            len(arriving),
        )

    def fetch(self, x: Tensor, tag: MessageTag) -> Tensor:
        """Send our rows of `x` that are sources. Return the sources that we receive, in their order."""
        sent, arrived = x.index_select(0, self._sent_rows), x.new_empty(self._arriving, *x.shape[1:])
        self._exchange(sent, self._sends, arrived, self._receives, tag)
        return arrived.index_select(0, self._copies)

    def add_back(self, dx: Tensor, dcopies: Tensor, tag: MessageTag) -> None:
        """The transpose of `fetch`: add each copy's gradient to its source's row of `dx`, summing in fp32."""
        sums = dcopies.new_zeros(self._arriving, *dcopies.shape[1:], dtype=torch.float32)
        sums.index_add_(0, self._copies, dcopies.float())
        returned = sums.new_empty(len(self._sent_rows), *sums.shape[1:])
        self._exchange(sums, self._receives, returned, self._sends, tag)
        dx.index_add_(0, self._sent_rows, returned.to(dx.dtype))

    def _exchange(
        self, sent: Tensor, to: dict[int, slice], arrived: Tensor, of: dict[int, slice], tag: MessageTag
    ) -> None:
        sends = {peer: sent[rows] for peer, rows in to.items()}
        receives = {peer: arrived[rows] for peer, rows in of.items()}
        if self._comm.rank in sends:
            receives.pop(self._comm.rank).copy_(sends.pop(self._comm.rank))
        self._comm.exchange(list(sends.items()), list(receives.items()), tag)()


def _by_peer(peers: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, dict[int, slice]]:
    """Return the peers' distinct rows end to end, each given row's place in them, and each peer's slice."""
    keys, places = (peers * _RANK_STRIDE + rows).unique(return_inverse=True)
    peers, counts = (keys // _RANK_STRIDE).unique_consecutive(return_counts=True)
    bounds = starmap(slice, pairwise(accumulate(counts.tolist(), initial=0)))
    return keys % _RANK_STRIDE, places, dict(zip(peers.tolist(), bounds, strict=True))
