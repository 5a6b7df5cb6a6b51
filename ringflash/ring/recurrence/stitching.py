"""A recurrence over documents that are cut between ranks.

A run's output and last state are affine in the state S that it starts from:

    out = own + reach @ S        last = end + carry @ S

The unchanged kernel gives `end` when it starts from zeros, and `reach` and `carry` when it starts from the
identity with values of zero. No rank waits for another to get these. A prefix scan over each document's
`(end, carry)` then gives every run its S, and the kernel runs from there as it would on one device.

Backward is the mirror image. The gradient of a run's S is `reach.T @ dout + carry.T @ dlast`, and is the
`dlast` of the run before it, so the scan's transfers run the other way.

In a tree, several runs continue from a fork. They all start from its state, and their gradients add up there.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from ringflash.base.masks.spec import upload
from ringflash.distributed.signatures import CallSignature
from ringflash.kernels.recurrent.contract import Offsets, ScanInputs
from ringflash.ring.partition.partition import Ranges, integers
from ringflash.ring.recurrence.runs import Runs
from ringflash.ring.recurrence.transfer import Addresses, RowTransfer

Kernel = Callable[[ScanInputs, Offsets, Tensor | None], tuple[Tensor, Any]]  # `RecurrentBackend.scan`


class Stitching:
    """Joins the runs of a layout's documents. It is made once for a layout, and shared by all layers.

    Each run that another continues has a summary, (heads, key_dim, value_dim + key_dim): `end`, then `carry`.
    """

    def __init__(self, runs: Runs) -> None:
        own, device, all_lengths = runs.own, runs.device, runs.positions.lengths
        self._offsets = Offsets.of(all_lengths[own] if len(own) else integers([0]), device)
        self._is_needed = runs.cuts_a_document
        continues = runs.parents >= 0
        is_continued = torch.zeros_like(continues).index_fill_(0, runs.parents[continues], True)
        self._scan = _PrefixScan(runs, is_continued)
        self._continued, self._continuing = (_where(x[own], device) for x in (is_continued, continues))

        # One call of the kernel takes the runs that need `end`, and then those that need `reach` and `carry`.
        continued, continuing = own[is_continued[own]], own[continues[own]]
        both = torch.cat([continued, continuing])
        first_rows, lengths = runs.homes.rows[both], all_lengths[both]
        self._summarised_rows = upload(Ranges(first_rows, first_rows + lengths).numbers(), device)
        self._summarised_offsets = Offsets.of(lengths, device)
        # A run that is in both groups has a `carry` in its summary. These are its numbers in each.
        self._inner = _where(continues[continued], device), _where(is_continued[continuing], device)
        self._continuing_rows = runs.homes.rows[continuing].tolist(), all_lengths[continuing].tolist()

    def scan(self, kernel: Kernel, inputs: ScanInputs, signature: CallSignature) -> Tensor:
        """The output for this rank's tokens. Every rank must call it, and run backward if any does."""
        if not self._is_needed:
            return kernel(inputs, self._offsets, None)[0]
        with torch.no_grad():
            summaries, reach = self._summarise(kernel, inputs)
            states, carries = self._scan.forward(summaries, signature)
            first = self._for_all_runs(self._continuing, states)
        out, last = kernel(inputs, self._offsets, first)
        return _StateGradient.apply(out, last, self, signature, reach, *carries)

    def last_gradients(
        self, dout: Tensor, reach: Tensor, carries: Sequence[Tensor], signature: CallSignature
    ) -> Tensor:
        """The gradient of each run's last state, from the outputs of all the runs that come after it."""
        dout, reach = dout[0].transpose(0, 1), reach[0].permute(1, 2, 0)
        first_rows, lengths = self._continuing_rows
        dstates = dout.new_empty(len(lengths), *reach.shape[:2], dout.shape[2], dtype=torch.float32)
        for dstate, part, row in zip(dstates, reach.split(lengths, 2), first_rows, strict=False):
            _matmul_in_fp32(part, dout.narrow(1, row, part.shape[2]), out=dstate)
        return self._for_all_runs(self._continued, self._scan.backward(dstates, carries, signature))

    def _summarise(self, kernel: Kernel, inputs: ScanInputs) -> tuple[Tensor, Tensor]:
        """The continued runs' summaries, and `reach` for the tokens of the runs that continue another."""
        (heads, value_dim), key_dim = inputs.v.shape[2:], inputs.k.shape[3]
        rows, offsets, continued = self._summarised_rows, self._summarised_offsets, len(self._continued)
        summaries = inputs.decay.new_zeros(continued, heads, key_dim, value_dim + key_dim)
        if not len(rows):
            return summaries, inputs.v.new_empty(1, 0, heads, key_dim)
        with_values, width = int(offsets.host[continued]), max(key_dim, value_dim)
        v = inputs.v.index_select(1, rows[:with_values])
        v = pad(v, (0, width - value_dim, 0, 0, 0, len(rows) - with_values))
        q, k, decay = (x.index_select(1, rows) for x in (inputs.q, inputs.k, inputs.decay))
        beta = None if inputs.beta is None else inputs.beta.index_select(1, rows)
        first = summaries.new_zeros(len(offsets.host) - 1, heads, key_dim, width)
        first[continued:].diagonal(dim1=2, dim2=3).fill_(1)
        out, last = kernel(ScanInputs(q, k, v, decay, beta), offsets, first)
        summaries[..., :value_dim] = last[:continued, :, :, :value_dim]
        carries = last[continued:, :, :, :key_dim].index_select(0, self._inner[1])
        summaries[..., value_dim:].index_copy_(0, self._inner[0], carries)
        return summaries, out[:, with_values:, :, :key_dim].clone()

    def _for_all_runs(self, runs: Tensor, states: Tensor) -> Tensor:
        """Spread the states of some `runs` over all of the rank's runs. The others get zeros."""
        everyone = states.new_zeros(len(self._offsets.host) - 1, *states.shape[1:])
        return everyone.index_copy_(0, runs, states)


class _StateGradient(torch.autograd.Function):
    """Returns `out` unchanged. In backward it gives `last` the gradient that comes from other runs."""

    @staticmethod
    def forward(
        ctx: Any, out: Tensor, last: Tensor, stitching: Stitching, signature: CallSignature, *saved: Tensor
    ) -> Tensor:
        ctx.save_for_backward(*saved)
        ctx.stitching, ctx.signature = stitching, signature
        return out.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        reach, *carries = ctx.saved_tensors
        with torch.autocast(dout.device.type, enabled=False):
            dlast = ctx.stitching.last_gradients(dout, reach, carries, ctx.signature)
        return dout, dlast, *[None] * (3 + len(carries))


class _PrefixScan:
    """Gives each run the state that the runs before it on its path leave, in log2(runs) + 1 exchanges.

    After the round for distance d, a run's summary stands for itself and up to 2d - 1 runs before it.
    """

    def __init__(self, runs: Runs, is_continued: Tensor) -> None:
        ranks = runs.homes.ranks
        summaries = Addresses(ranks, _count_earlier_on_rank(ranks, is_continued))

        def transfer_from(sources: Tensor) -> RowTransfer:
            return RowTransfer(
                runs.comm, summaries.at(sources[sources >= 0]), ranks[sources >= 0], runs.device
            )

        continued = runs.own[is_continued[runs.own]]
        ancestors = torch.where(is_continued, runs.parents, -1)  # at this round's distance
        self._rounds = []  # each has a transfer, and the numbers of our summaries that receive in it
        while (ancestors >= 0).any():
            self._rounds.append((transfer_from(ancestors), _where(ancestors[continued] >= 0, runs.device)))
            ancestors = torch.where(ancestors >= 0, ancestors[ancestors], -1)
        self._last_round = transfer_from(runs.parents)
        self._summaries, self._exchanging = len(continued), runs.exchanging

    def forward(self, summaries: Tensor, signature: CallSignature) -> tuple[Tensor, list[Tensor]]:
        """Return the state that each continuing run starts from, and the carries that each round has used.

        This overwrites `summaries`.
        """
        value_dim, carries = summaries.shape[3] - summaries.shape[2], []
        with self._exchanging("pass on recurrent states in the forward pass", signature) as tag:
            for transfer, rows in self._rounds:
                carries.append(summaries[..., value_dim:].index_select(0, rows))
                both = carries[-1] @ transfer.fetch(summaries, tag)
                both[..., :value_dim].add_(summaries[..., :value_dim].index_select(0, rows))
                summaries.index_copy_(0, rows, both)
            return self._last_round.fetch(summaries[..., :value_dim], tag), carries

    def backward(self, dstates: Tensor, carries: Sequence[Tensor], signature: CallSignature) -> Tensor:
        """The transpose of `forward`: from the gradients of the states to those of the summaries' ends."""
        dends = dstates.new_zeros(self._summaries, *dstates.shape[1:])
        with self._exchanging("pass on recurrent states in the backward pass", signature) as tag:
            self._last_round.add_back(dends, dstates, tag)
            for (transfer, rows), carry in zip(self._rounds[::-1], carries[::-1], strict=True):
                transfer.add_back(dends, carry.mT @ dends.index_select(0, rows), tag)
        return dends


def _where(chosen: Tensor, device: torch.device) -> Tensor:
    return upload(chosen.nonzero()[:, 0], device)


def _count_earlier_on_rank(ranks: Tensor, counted: Tensor) -> Tensor:
    """For each run, how many of the `counted` runs before it are on its rank."""
    sorted_ranks, order = ranks.sort(stable=True)
    earlier = counted[order].cumsum(0) - counted[order].long()
    return (earlier - earlier[torch.searchsorted(sorted_ranks, sorted_ranks)])[order.argsort()]


def _matmul_in_fp32(a: Tensor, b: Tensor, out: Tensor) -> None:
    if a.is_cuda and a.dtype != torch.float32:
        out.copy_(torch.bmm(a, b, out_dtype=torch.float32))
    else:
        torch.bmm(a.float(), b.float(), out=out)
