"""A recurrence over documents that are cut between ranks.

A run's output and last state are affine in the state S that it starts from:

    out = own + reach @ S        last = end + carry @ S

The unchanged kernel gives `end` when it starts from zeros, and `reach` and `carry` when it starts from the
identity with values of zero. No rank waits for another to get these. A prefix scan over each document's
`(end, carry)` then gives every run its S, and the kernel runs from there as it would on one device.

Backward is the mirror image. The gradient of a run's S is `reach.T @ dout + carry.T @ dlast`, and is the
`dlast` of the run before it, so the same scan runs from the document's end.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringflash.distributed.consistency import in_same_call
from ringflash.distributed.signatures import CallSignature, MessageTag
from ringflash.kernels.recurrent.contract import Offsets, ScanInputs
from ringflash.ring.partition.partition import integers
from ringflash.ring.recurrence.runs import Runs
from ringflash.ring.recurrence.transfer import Addresses, RowTransfer

Kernel = Callable[[ScanInputs, Offsets, Tensor | None], tuple[Tensor, Tensor]]  # `RecurrentBackend.scan`


class Stitching:
    """Made once for a layout, and shared by all layers. Only the runs of cut documents have a summary."""

    def __init__(self, runs: Runs) -> None:
        self._offsets = Offsets.of(runs.lengths[runs.own] if len(runs.own) else integers([0]), runs.device)
        self._is_needed = runs.cuts_a_document
        is_cut = (runs.before + runs.after) > 0
        summaries = Addresses(runs.homes.ranks, _count_earlier_on_rank(runs.homes.ranks, is_cut))
        self._cut = is_cut[runs.own].nonzero()[:, 0].to(runs.device)  # among the rank's own runs
        self._continued = _Selection(runs, runs.after > 0, summaries)
        self._continuing = _Selection(runs, runs.before > 0, summaries)
        self._forward = _PrefixScan(runs, summaries, backward=False)
        self._backward = _PrefixScan(runs, summaries, backward=True)

    def scan(self, kernel: Kernel, inputs: ScanInputs, signature: CallSignature) -> Tensor:
        """The output for this rank's tokens. Every rank must call it, and run backward if any does."""
        if not self._is_needed:
            return kernel(inputs, self._offsets, None)[0]
        with torch.no_grad():
            ends, reach, carries = self._summaries(kernel, inputs)
            first = self._for_all_runs(self._forward.run(ends, carries, signature))
        out, last = kernel(inputs, self._offsets, first)
        return _StateGradient.apply(out, last, reach, carries, self, signature)

    def last_gradients(
        self, dout: Tensor, reach: Tensor, carries: Tensor, signature: CallSignature
    ) -> Tensor:
        """The gradient of each run's last state, from the outputs of its document's later runs."""
        dfirst = carries.new_zeros(*carries.shape[:3], dout.shape[3])
        runs = self._continuing
        for row, tokens, run_reach in zip(runs.rows, runs.tokens, reach[0].split(runs.lengths), strict=True):
            dfirst[row] = _matmul_in_fp32(run_reach.permute(1, 2, 0), dout[0, tokens].transpose(0, 1))
        return self._for_all_runs(self._backward.run(dfirst, carries.mT, signature))

    def _summaries(self, kernel: Kernel, inputs: ScanInputs) -> tuple[Tensor, Tensor, Tensor]:
        """`end` for the runs that are continued, and `reach` and `carry` for those that continue one."""
        heads, key_dim = inputs.v.shape[2], inputs.k.shape[3]
        ends = inputs.v.new_zeros(len(self._cut), heads, key_dim, inputs.v.shape[3], dtype=torch.float32)
        carries = ends.new_zeros(len(ends), heads, key_dim, key_dim)
        reach = inputs.v.new_zeros(1, sum(self._continuing.lengths), heads, key_dim)
        if (runs := self._continued).rows:
            zeros = ends.new_zeros(len(runs.rows), *ends.shape[1:])
            ends[runs.index] = kernel(ScanInputs(*map(runs.select, inputs)), runs.offsets, zeros)[1]
        if (runs := self._continuing).rows:
            identity = torch.eye(key_dim, device=ends.device).repeat(len(runs.rows), heads, 1, 1)
            q, k, decay, beta = map(runs.select, (inputs.q, inputs.k, inputs.decay, inputs.beta))
            without_values = ScanInputs(q, k, reach, decay, beta)  # `reach` still holds zeros.
            reach, carries[runs.index] = kernel(without_values, runs.offsets, identity)
        return ends, reach, carries

    def _for_all_runs(self, states: Tensor) -> Tensor:
        """From a state for each cut run to one for each of the rank's runs, with zeros for the others."""
        everyone = states.new_zeros(len(self._offsets.host) - 1, *states.shape[1:])
        return everyone.index_copy_(0, self._cut, states)


class _StateGradient(torch.autograd.Function):
    """Passes `out` on. In backward it gives `last` the gradient that comes from other runs."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, last: Tensor, reach: Tensor, carries: Tensor, *rest: Any) -> Tensor:
        ctx.save_for_backward(reach, carries)
        ctx.stitching, ctx.signature = rest
        return out.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        reach, carries = ctx.saved_tensors
        with torch.autocast(dout.device.type, enabled=False):
            return dout, ctx.stitching.last_gradients(dout, reach, carries, ctx.signature), *[None] * 4


class _PrefixScan:
    """Gives each run the state that the runs before it in its document leave, in log2(runs) + 1 exchanges.

    After the round for distance d, a run's summary stands for itself and up to 2d - 1 runs before it.
    """

    def __init__(self, runs: Runs, summaries: Addresses, backward: bool) -> None:
        before, after, step = (runs.after, runs.before, -1) if backward else (runs.before, runs.after, 1)

        def from_earlier(distance: int, receives: Tensor) -> RowTransfer:
            numbers = receives.nonzero()[:, 0]
            sources = summaries.at(numbers - step * distance)
            return RowTransfer(runs.comm, sources, summaries.at(numbers), runs.device)

        passes_on = before * (after > 0)  # Nobody needs the summary of a document's last run.
        distances = [1 << n for n in range(max(passes_on.tolist(), default=0).bit_length())]
        self._rounds = [from_earlier(distance, passes_on >= distance) for distance in distances]
        self._last_round = from_earlier(1, before > 0)
        self._comm = runs.comm
        self._purpose = f"pass on recurrent states in the {'backward' if backward else 'forward'} pass"

    def run(self, ends: Tensor, carries: Tensor, signature: CallSignature) -> Tensor:
        value_dim, tag = ends.shape[3], MessageTag.of(self._purpose, signature)
        summaries = torch.cat([ends, carries], 3)
        with in_same_call(self._comm, ends.device, f"begin to {self._purpose}", signature):
            for transfer in self._rounds:
                earlier, own = transfer.fetch(summaries, tag), summaries[transfer.rows]
                both = own[..., value_dim:] @ earlier
                both[..., :value_dim] += own[..., :value_dim]
                summaries[transfer.rows] = both
            states = self._last_round.fetch(summaries[..., :value_dim], tag)
        return torch.zeros_like(ends).index_copy_(0, self._last_round.rows, states)


class _Selection:
    """Some of this rank's cut runs, as a varlen row of their own.

    Attributes:
        tokens: each one's rows in the shard.
        rows, index: each one's place among the rank's summaries, on the host and on the device.
    """

    def __init__(self, runs: Runs, chosen: Tensor, summaries: Addresses) -> None:
        numbers = runs.own[chosen[runs.own]]
        self.lengths, starts = runs.lengths[numbers].tolist(), runs.homes.rows[numbers].tolist()
        self.tokens = [slice(start, start + n) for start, n in zip(starts, self.lengths, strict=True)]
        self.rows, self.index = summaries.rows[numbers].tolist(), summaries.rows[numbers].to(runs.device)
        self.offsets = Offsets.of(runs.lengths[numbers], runs.device)

    def select(self, x: Any) -> Any:
        """These runs' tokens of `x`, which may be None. Neighbouring runs need no copy."""
        if x is None:
            return None
        together = x[:, self.tokens[0].start : self.tokens[-1].stop]
        is_exact = together.shape[1] == sum(self.lengths)
        return together if is_exact else torch.cat([x[:, tokens] for tokens in self.tokens], 1)


def _count_earlier_on_rank(ranks: Tensor, counted: Tensor) -> Tensor:
    """For each run, how many of the `counted` runs before it are on its rank."""
    sorted_ranks, order = ranks.sort(stable=True)
    earlier = counted[order].cumsum(0) - counted[order].long()
    return (earlier - earlier[torch.searchsorted(sorted_ranks, sorted_ranks)])[order.argsort()]


def _matmul_in_fp32(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cuda and a.dtype != torch.float32:
        return torch.bmm(a, b, out_dtype=torch.float32)
    return a.float() @ b.float()
