"""The buffers and messages that bring KV blocks to the ranks that see them, and take their gradients home.

Keys and values are (batch, tokens, heads, width), of any dtype. In a buffer, tokens come first, so that each
peer's tokens are one contiguous message. The buffers do not grow with the ring.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ringflash.distributed.channels import Messages
from ringflash.ring.plan.ring_plan import PeerSlice, RingPlan

KVBlock = tuple[Tensor, Tensor]  # keys and values, or their gradients


class P2PBatch(NamedTuple):
    """Transfers that are posted together."""

    sends: Messages = ()
    receives: Messages = ()

    def joined(self, other: "P2PBatch") -> "P2PBatch":
        return P2PBatch([*self.sends, *other.sends], [*self.receives, *other.receives])


class KVPrefetcher:
    """Lists the transfers that bring each step's block, into two buffers in turn. The loop starts them."""

    def __init__(self, plan: RingPlan, own: KVBlock) -> None:
        self._plan, self._own = plan, own
        self._send_buffer = _buffers(own, plan.most_sent)
        self._receive_buffers = [_buffers(own, plan.most_received) for _ in plan.steps[1:3]]

    def transfers_for(self, number: int) -> P2PBatch:
        """The transfers for this step: our keys to the ranks that use them in it, and our block to us."""
        if not self._plan.is_remote(number):
            return P2PBatch()
        step = self._plan.steps[number]
        sends = [
            (
                peer_slice.peer,
                _contiguous_rows(x.transpose(0, 1), peer_slice.in_shard, buffer[peer_slice.in_buffer]),
            )
            for x, buffer in zip(self._own, self._send_buffer, strict=True)
            for peer_slice in step.sends
        ]
        return P2PBatch(sends, _messages(self._receive_buffers[(number - 1) % 2], step.receives))

    def block(self, number: int) -> KVBlock:
        """The keys and values of this step, sorted by position. Its transfers must have ended."""
        if not self._plan.is_remote(number):
            return self._own
        step, buffers = self._plan.steps[number], self._receive_buffers[(number - 1) % 2]
        k, v = (
            x[: len(step.positions)] if step.order is None else x.index_select(0, step.order) for x in buffers
        )
        return k.transpose(0, 1), v.transpose(0, 1)


class GradReducer:
    """Sends each block's fp32 dK and dV to its owners during the next step, and adds those that come home.

    Attributes:
        totals: dK and dV of this rank's own keys.
    """

    def __init__(self, plan: RingPlan, k: Tensor, v: Tensor) -> None:
        self.totals = k.new_zeros(k.shape, dtype=torch.float32), v.new_zeros(v.shape, dtype=torch.float32)
        self._plan = plan
        # Gradients travel the other way, so they send what the keys received.
        self._send_buffer = _buffers(self.totals, plan.most_received)
        self._receive_buffer = _buffers(self.totals, plan.most_sent)
        self._unsent: list[Tensor] = []

    def buffers_for(self, number: int) -> KVBlock:
        """Where the kernel is to add this step's dK and dV."""
        if not self._plan.is_remote(number):
            return self.totals
        rows = len(self._plan.steps[number].positions)
        dk, dv = self._unsent = [x.new_zeros(len(x), rows, *x.shape[2:]) for x in self.totals]
        return dk, dv

    def transfers_home(self, number: int) -> P2PBatch:
        """The transfers that take this step's gradients home: those that brought its block, reversed."""
        if not self._plan.is_remote(number):
            return P2PBatch()
        step, gradients, self._unsent = self._plan.steps[number], self._unsent, []
        as_received = slice(None) if step.inverse_order is None else step.inverse_order
        for x, buffer in zip(gradients, self._send_buffer, strict=True):
            _copy_rows(x.transpose(0, 1), as_received, buffer[: x.shape[1]])
        return P2PBatch(
            _messages(self._send_buffer, step.receives), _messages(self._receive_buffer, step.sends)
        )

    def add_received(self, number: int) -> None:
        """Add the gradients that other ranks computed for our keys in this step, in a fixed order."""
        for peer_slice in self._plan.steps[number].sends if self._plan.is_remote(number) else ():
            for total, buffer in zip(self.totals, self._receive_buffer, strict=True):
                if isinstance(peer_slice.in_shard, slice):
                    total.transpose(0, 1)[peer_slice.in_shard].add_(buffer[peer_slice.in_buffer])
                else:
                    total.transpose(0, 1).index_add_(0, peer_slice.in_shard, buffer[peer_slice.in_buffer])


def _buffers(like: KVBlock, rows: int) -> list[Tensor]:
    return [x.new_empty(rows, len(x), *x.shape[2:]) for x in like]


def _messages(buffers: Sequence[Tensor], peer_slices: Sequence[PeerSlice]) -> Messages:
    return [(peer_slice.peer, x[peer_slice.in_buffer]) for x in buffers for peer_slice in peer_slices]


def _copy_rows(x: Tensor, rows: slice | Tensor, out: Tensor) -> Tensor:
    return out.copy_(x[rows]) if isinstance(rows, slice) else torch.index_select(x, 0, rows, out=out)


def _contiguous_rows(x: Tensor, rows: slice | Tensor, spare: Tensor) -> Tensor:
    """The rows as a contiguous tensor: a view if they are one, and else a copy in `spare`."""
    return x[rows] if isinstance(rows, slice) and x[rows].is_contiguous() else _copy_rows(x, rows, spare)
