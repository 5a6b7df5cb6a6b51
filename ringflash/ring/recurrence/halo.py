"""A short causal convolution over packed documents, which may be cut between ranks.

The kernel runs over the rank's whole shard, as if it were one run. That is wrong only for the first `reach`
tokens of each run, where `reach` is how far a window looks back. Those are computed again, from a strip that
holds them and the run's halo: the `reach` tokens before it, from any rank, or zeros at a document's start.
In a tree, those are the tokens before it on its path.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringflash.base.masks.spec import upload
from ringflash.distributed.signatures import CallSignature
from ringflash.ring.recurrence.runs import Runs
from ringflash.ring.recurrence.transfer import RowTransfer

Convolution = Callable[[Tensor], Tensor]  # on (rows, tokens, channels)


class Halos:
    """The transfers of the runs' halos. They are planned once for a layout and a reach, for all layers."""

    def __init__(self, runs: Runs, reach: int) -> None:
        offsets = torch.arange(-reach, reach, device="cpu")  # of a strip's tokens, from its run's start
        exists = (-runs.depths[:, None] <= offsets) & (offsets < runs.positions.lengths[:, None])
        of_runs, columns = exists.nonzero().T
        tokens = runs.addresses(runs.tree.earlier(runs.positions.starts[of_runs], -offsets[columns]))
        self._transfer = RowTransfer(runs.comm, tokens, runs.homes.ranks[of_runs], runs.device)
        self._filled = upload(exists[runs.own].flatten().nonzero()[:, 0], runs.device)

        redone = exists[runs.own, reach:]
        in_shard = runs.homes.rows[runs.own, None] + offsets[reach:]
        self._redone = upload(redone.flatten().nonzero()[:, 0], runs.device)
        self._redone_rows = upload(in_shard[redone], runs.device)
        self._shape, self._exchanging = (len(runs.own), 2 * reach), runs.exchanging

    def convolve(
        self, padded: Convolution, valid: Convolution, x: Tensor, signature: CallSignature
    ) -> Tensor:
        """Convolve a shard. `padded` puts zeros before its input; `valid` drops incomplete windows."""
        x, strips = _Strips.apply(x, self, signature)
        corrections = valid(strips).flatten(0, 1)[self._redone]
        return _Corrected.apply(padded(x), self._redone_rows, corrections[None])

    def strips(self, x: Tensor, signature: CallSignature) -> Tensor:
        """Collect the strips, (runs, 2 * reach, channels), from the ranks' shards, (1, tokens, channels)."""
        with self._exchanging("send a halo in the forward pass", signature) as tag:
            values = self._transfer.fetch(x[0], tag)
        strips = x.new_zeros(*self._shape, x.shape[2])
        strips.flatten(0, 1).index_copy_(0, self._filled, values)
        return strips

    def add_gradients(self, dx: Tensor, dstrips: Tensor, signature: CallSignature) -> Tensor:
        with self._exchanging("return a halo's gradient in the backward pass", signature) as tag:
            self._transfer.add_back(dx[0], dstrips.flatten(0, 1).index_select(0, self._filled), tag)
        return dx


class _Strips(torch.autograd.Function):
    """Returns `x` beside its strips, so that backward can add the strips' gradient to `dx` in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, halos: Halos, signature: CallSignature) -> tuple[Tensor, Tensor]:
        ctx.halos, ctx.signature = halos, signature
        return x.view_as(x), halos.strips(x, signature)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dx: Tensor, dstrips: Tensor) -> tuple[Tensor, None, None]:
        return ctx.halos.add_gradients(dx, dstrips, ctx.signature), None, None


class _Corrected(torch.autograd.Function):
    """`index_copy` in place, on a result that nothing else reads.

    Autograd would refuse that, since fla's result is a view that its own function made.
    """

    @staticmethod
    def forward(ctx: Any, out: Tensor, rows: Tensor, corrections: Tensor) -> Tensor:
        ctx.rows = rows
        return out.detach().index_copy_(1, rows, corrections)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None, Tensor]:
        return dout.index_fill(1, ctx.rows, 0), None, dout.index_select(1, ctx.rows)
