"""`head_parallel`: the ranks of a team trade tokens for heads, and the ring runs between teams.

A team's tokens are split contiguously, so laid end to end they are still in ascending order.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringflash.kernels import eager
from ringflash.kernels.contract import AttentionParams, Backend, Result
from ringflash.ring.courier import Line, Mail
from ringflash.ring.schedule import Grads, Schedule, Upstream


def key_copies(heads: int, kv_heads: int, team: int) -> int:
    """How often each key head is repeated, so that every rank's query heads have their own."""
    group = heads // kv_heads
    return group // math.gcd(group, heads // team)


class HeadParallel(NamedTuple):
    """A `Schedule` on this rank's heads of all its team's tokens."""

    schedule: Schedule
    team: Line
    counts: Sequence[int]  # each member's tokens
    member: int  # which of them this rank is

    def forward(self, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, backend: Backend) -> Result:
        q, k, v = self._spread("forward", q, *self._copied(q, k, v))
        result = self.schedule.forward(q, k, v, self._own_heads(params, q.shape[2]), backend)
        out, lse = self._collect("forward", result.out, _by_token(result.lse))
        return Result(out, _by_head(lse))

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, upstream: Upstream, params: AttentionParams, backend: Backend
    ) -> Grads:
        (heads, kv_heads), lse = (q.shape[2], k.shape[2]), upstream.result.lse
        # The output matters only through each row's sum of dout * out, so that travels in its place.
        delta = (backend if q.numel() else eager).row_stats(*upstream)[:, :, 1, : q.shape[1]]
        rows = torch.cat([_by_token(lse), -_by_token(delta)], 3)
        q, k, v, dout, rows = self._spread("backward", q, *self._copied(q, k, v), upstream.dout, rows)
        lse, dlse = map(_by_head, rows.split(1, 3))
        upstream = Upstream(Result(dout.new_zeros(dout.shape), lse), dout, dlse)
        params = self._own_heads(params, q.shape[2])
        dq, dk, dv, dsinks = self.schedule.backward(q, k, v, upstream, params, backend)
        if key_copies(heads, kv_heads, len(self.counts)) == 1:
            dq, dk, dv = self._collect("backward", dq, dk.to(k.dtype), dv.to(v.dtype))
        else:
            dq, *copies = self._collect("backward", dq, dk, dv)
            dk, dv = (x.unflatten(2, (kv_heads, -1)).sum(3) for x in copies)
        if dsinks is not None:
            dsinks = pad(dsinks, (params.first_head, heads - params.first_head - len(dsinks)))
        return Grads(dq, dk, dv, dsinks)

    def _copied(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        copies = key_copies(q.shape[2], k.shape[2], len(self.counts))
        return [x if copies == 1 else x.repeat_interleave(copies, 2) for x in (k, v)]

    def _own_heads(self, params: AttentionParams, count: int) -> AttentionParams:
        first = self.member * count
        slopes, sinks = (
            None if x is None else x[..., first : first + count].clone(memory_format=torch.contiguous_format)
            for x in (params.slopes, params.sinks)
        )
        return params._replace(slopes=slopes, sinks=sinks, first_head=first)

    def _spread(self, direction: str, *shards: Tensor) -> list[Tensor]:
        """From all heads of this rank's tokens, to this rank's heads of all the team's tokens."""
        by_member = [x.unflatten(2, (len(self.counts), -1)).transpose(0, 2).contiguous() for x in shards]
        joined = [x.new_empty(sum(self.counts), *x.shape[2:]) for x in by_member]
        purpose = f"trade heads before step 0 of the {direction} pass"
        self._all_to_all(
            [x.unbind() for x in by_member], [x.split(list(self.counts)) for x in joined], purpose
        )
        return [x.transpose(0, 1) for x in joined]

    def _collect(self, direction: str, *results: Tensor) -> list[Tensor]:
        """The reverse, as contiguous tensors."""
        joined = [x.transpose(0, 1).contiguous() for x in results]
        by_member = [x.new_empty(len(self.counts), self.counts[self.member], *x.shape[1:]) for x in joined]
        purpose = f"trade heads after the last step of the {direction} pass"
        self._all_to_all(
            [x.split(list(self.counts)) for x in joined], [x.unbind() for x in by_member], purpose
        )
        return [x.transpose(0, 2).flatten(2, 3).contiguous() for x in by_member]

    def _all_to_all(
        self, sends: Sequence[Sequence[Tensor]], receives: Sequence[Sequence[Tensor]], purpose: str
    ) -> None:
        peers = [peer for peer in range(len(self.counts)) if peer != self.member]
        mail = Mail(*([(peer, x[peer]) for x in side for peer in peers] for side in (sends, receives)))
        with self.team.overlapping(purpose, mail):
            for ours, place in zip(sends, receives, strict=True):
                place[self.member].copy_(ours[self.member])


def _by_token(x: Tensor) -> Tensor:
    """(batch, heads, tokens) as (batch, tokens, heads, 1)."""
    return x.transpose(1, 2)[..., None]


def _by_head(x: Tensor) -> Tensor:
    return x[..., 0].transpose(1, 2).clone(memory_format=torch.contiguous_format)
