"""Attention under a window or in chunks, along the paths of a tree.

A window slides on along each branch, and falls back at the next one, which spans cannot express. So each run
gets a halo, as for a convolution: a copy of the keys that its first query sees. A rank's queries then attend
to its runs and their halos under one span, in one call that needs no other rank.

Many short branches would each copy a whole window. But their windows slide only a little, and the rest of a
halo is seen by all of a run's queries. So neighbouring runs keep that rest in common, in a second span:

    path      a b c d e          keys    b c x y | b c u v | d e
    runs      x y, and u v       x sees  b c x             | d e
    window    5                  y sees    c x y           | d e
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringflash.base.masks.spans import Spans
from ringflash.distributed.signatures import CallSignature
from ringflash.ring.partition.partition import Ranges, integers
from ringflash.ring.partition.tree import Tree
from ringflash.ring.recurrence.runs import Runs
from ringflash.ring.recurrence.transfer import RowTransfer

_MOST_COPIES = 2  # the halos' keys for each token, beyond which the second span pays


class WindowKeys:
    """The keys that this rank's queries see. It is made once for a layout and a mask, for all layers.

    Attributes:
        spans: the mask of this rank's queries, among the keys that `fetch` returns.
    """

    def __init__(self, runs: Runs, window: int | None, chunk: int | None) -> None:
        def earlier_keys(depths: Tensor) -> Tensor:
            in_chunk = depths if chunk is None else depths % chunk
            return in_chunk if window is None else in_chunk.clamp(max=window - 1)

        ranks, (starts, stops) = _joined_at_forks(runs)
        lengths, depths = stops - starts, runs.tree.depth_of(starts)
        halos = earlier_keys(depths)
        common = added = torch.zeros_like(halos)
        if halos.sum() > _MOST_COPIES * lengths.sum():
            last = depths + lengths - 1
            common, added = _common_keys(runs.tree, ranks, starts, last - earlier_keys(last))

        # The keys, as offsets from a run's start: each run's own halo and its tokens, then the common keys.
        is_own, zeros = ranks == runs.comm.rank, torch.zeros_like(halos)
        pieces = Ranges(_in_order(-halos, zeros, -added), _in_order(-common, lengths * is_own, zeros))
        numbers = integers(range(len(halos)))
        of_run, offsets = (
            _in_order(numbers, numbers, numbers).repeat_interleave(pieces.lengths),
            pieces.numbers(),
        )
        keys = runs.addresses(runs.tree.earlier(starts[of_run], -offsets))
        self._transfer = RowTransfer(runs.comm, keys, ranks[of_run], runs.device)
        self._exchanging = runs.exchanging

        queries = (offsets[is_own[of_run]] >= 0).nonzero()[:, 0]  # where their own keys are
        seen = earlier_keys(runs.tree.depth_of(Ranges(starts[is_own], stops[is_own]).numbers()))
        common = common[is_own].repeat_interleave(lengths[is_own])
        self.spans = Spans(queries - seen + common, queries + 1)
        if common.any():
            stops = queries[-1] + 1 + added[is_own].cumsum(0).repeat_interleave(lengths[is_own])
            self.spans |= Spans(stops - common, stops)

    def fetch(self, x: Tensor, signature: CallSignature) -> Tensor:
        """The keys or values that the queries see, given this rank's own. It is differentiable."""
        return _Fetch.apply(x.transpose(0, 1), self, signature).transpose(0, 1)

    def copies(self, x: Tensor, signature: CallSignature) -> Tensor:
        with self._exchanging("send a window's keys in the forward pass", signature) as tag:
            return self._transfer.fetch(x, tag)

    def add_gradients(self, dx: Tensor, dcopies: Tensor, signature: CallSignature) -> None:
        with self._exchanging("return a window's gradients in the backward pass", signature) as tag:
            self._transfer.add_back(dx, dcopies, tag)


def _joined_at_forks(runs: Runs) -> tuple[Tensor, Ranges]:
    """The runs' ranks and positions, sorted by rank. A run need not end at a fork here."""
    order = runs.homes.ranks.argsort(stable=True)
    ranks, starts, stops = (x[order] for x in (runs.homes.ranks, *runs.positions))
    begins = _changes(ranks) | _changes(runs.tree.branch_of(starts)) | (starts != stops.roll(1))
    return ranks[begins], Ranges(starts[begins], stops[begins.roll(-1)])


def _common_keys(tree: Tree, ranks: Tensor, starts: Tensor, last_lo: Tensor) -> tuple[Tensor, Tensor]:
    """How many keys before each run it has in common with others, and how many of these it adds to them.

    `last_lo` is the depth of the first key that a run's last query sees. A group is a rank's consecutive runs
    that continue one branch, each no higher up than the one before. Within it, the span must not fall back.
    """
    depths = tree.depth_of(starts)
    continued = tree.branch_of(tree.earlier(starts, depths.clamp(max=1)))
    begins = _changes(ranks) | _changes(continued) | _changes(continued == tree.branch_of(starts))
    begins |= (depths < depths.roll(1)) | (last_lo >= depths).roll(1)
    shifts = begins.cumsum(0) * (last_lo.max() + 1)  # so that each group has a maximum of its own
    common = (depths - (last_lo + shifts).cummax(0).values + shifts).clamp(min=0)
    return common, torch.where(begins, common, torch.minimum(common, depths - depths.roll(1)))


def _in_order(halos: Tensor, tokens: Tensor, common: Tensor) -> Tensor:
    """Put the runs' values for these three pieces in the order of the keys."""
    return torch.cat([torch.stack([halos, tokens], 1).flatten(), common])


def _changes(x: Tensor) -> Tensor:
    return torch.nn.functional.pad(x[1:] != x[:-1], (1, 0), value=True)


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
