"""Attention under a window or in chunks, along the paths of a tree.

A window slides on along each branch, and falls back at the next one, which spans cannot express. So each run
gets a halo, as for a convolution: a copy of the keys that its first query sees. A rank's queries then attend
to its runs and their halos under one span, in one call that needs no other rank.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringflash.base.masks.spans import Spans
from ringflash.distributed.signatures import CallSignature
from ringflash.ring.partition.partition import Ranges
from ringflash.ring.recurrence.runs import Runs
from ringflash.ring.recurrence.transfer import RowTransfer


class WindowKeys:
    """The keys that this rank's queries see. It is made once for a layout and a mask, for all layers.

    Attributes:
        spans: the mask of this rank's queries, among the keys that `fetch` returns.
    """

    def __init__(self, runs: Runs, window: int | None, chunk: int | None) -> None:
        def earlier_keys(depths: Tensor) -> Tensor:
            in_chunk = depths if chunk is None else depths % chunk
            return in_chunk if window is None else in_chunk.clamp(max=window - 1)

        # Where a rank's previous run lies on the same branch, the halo reaches back no further than to it.
        order = runs.homes.ranks.argsort(stable=True)
        ranks, (starts, stops) = runs.homes.ranks[order], (bound[order] for bound in runs.positions)
        branches, halos = runs.tree.branch_of(starts), earlier_keys(runs.depths[order])
        follows = (ranks[1:] == ranks[:-1]) & (branches[1:] == branches[:-1])
        halos[1:] = torch.where(follows, torch.minimum(halos[1:], starts[1:] - stops[:-1]), halos[1:])

        # Of other ranks' keys, only the halos matter here: this rank may hold some of those.
        is_own = ranks == runs.comm.rank
        offsets = Ranges(-halos, (stops - starts) * is_own)
        of_runs, distances = torch.repeat_interleave(offsets.lengths), -offsets.numbers()
        keys = runs.addresses(runs.tree.earlier(starts[of_runs], distances))
        self._transfer = RowTransfer(runs.comm, keys, ranks[of_runs], runs.device)
        self._exchanging = runs.exchanging

        own_keys = (distances[is_own[of_runs]] <= 0).nonzero()[:, 0]
        depths = runs.tree.depth_of(Ranges(starts[is_own], stops[is_own]).numbers())
        self.spans = Spans(own_keys - earlier_keys(depths), own_keys + 1)

    def fetch(self, x: Tensor, signature: CallSignature) -> Tensor:
        """The keys or values that the queries see, given this rank's own. It is differentiable."""
        return _Fetch.apply(x.transpose(0, 1), self, signature).transpose(0, 1)

    def copies(self, x: Tensor, signature: CallSignature) -> Tensor:
        with self._exchanging("send a window's keys in the forward pass", signature) as tag:
            return self._transfer.fetch(x, tag)

    def add_gradients(self, dx: Tensor, dcopies: Tensor, signature: CallSignature) -> None:
        with self._exchanging(
            "return the gradients of a window's keys in the backward pass", signature
        ) as tag:
            self._transfer.add_back(dx, dcopies, tag)


class _Fetch(torch.autograd.Function):
    """Tokens are the first dimension."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keys: WindowKeys, signature: CallSignature) -> Tensor:
        ctx.shape, ctx.keys, ctx.signature = x.shape, keys, signature
        return keys.copies(x, signature)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dcopies: Tensor) -> tuple[Tensor, None, None]:
        dx = dcopies.new_zeros(ctx.shape, dtype=torch.float32)
        ctx.keys.add_gradients(dx, dcopies, ctx.signature)
        return dx.to(dcopies.dtype), None, None
