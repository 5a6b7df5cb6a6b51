"""`head_parallel`, or Ulysses: an all-to-all inside each group of ranks, and the ring between the groups.

Before the ring, each rank of a Ulysses group trades all heads of its own tokens for its own heads of all the
group's tokens. A group's tokens are split contiguously, so laid end to end they are still ascending.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringflash.base.masks.spec import zero_padding
from ringflash.base.timing import timed
from ringflash.distributed.signatures import MessageTag
from ringflash.kernels import eager
from ringflash.kernels.contract import AttentionParams, Backend, BackwardInputs, InputGradients, Result
from ringflash.ring.loop import RingAttention
from ringflash.ring.plan.buffers import kv_head_copies


class UlyssesAttention:
    """`RingAttention` on this rank's heads of its group's tokens. It implements `Attention`."""

    def __init__(self, ring: RingAttention) -> None:
        partition, rank = ring.plan.partition, ring.comm.rank
        self._ring, self._size, self._member = ring, partition.head_parallel, rank % partition.head_parallel
        self._first_rank = rank - self._member
        self._counts = partition.counts[self._first_rank : self._first_rank + self._size]

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        params: AttentionParams,
        backend: Backend,
        record: Tensor | None = None,
    ) -> Result:
        q, k, v = self._seq_to_heads("forward", q, *self._repeated(q, k, v))
        result = self._ring.forward(q, k, v, self._for_own_heads(params, q.shape[2]), backend, record)
        out, lse = self._heads_to_seq("forward", result.out, _tokens_first(result.lse))
        return Result(out, _heads_first(lse))

    def backward(self, inputs: BackwardInputs, params: AttentionParams, backend: Backend) -> InputGradients:
        q, k, v, result, dout, dlse, record = inputs
        heads, kv_heads, plan = q.shape[2], k.shape[2], self._ring.plan
        if plan.live.queries is not None:
            dout = zero_padding(dout, plan.live.queries[:, plan.partition.rows_in_group(plan.rank)])
        # Backward needs the output only for delta = rowsum(dout * out) - dlse. So delta is sent in its place,
        # and the ring is given an output of zeros with dlse = -delta.
        delta = (backend if q.numel() else eager).row_stats(result, dout, dlse)[:, :, 1, : q.shape[1]]
        stats = torch.cat([_tokens_first(result.lse), -_tokens_first(delta)], 3)
        q, k, v, dout, stats = self._seq_to_heads("backward", q, *self._repeated(q, k, v), dout, stats)
        lse, dlse = map(_heads_first, stats.split(1, 3))
        result, params = Result(dout.new_zeros(dout.shape), lse), self._for_own_heads(params, q.shape[2])
        is_repeated = kv_head_copies(heads, kv_heads, self._size) > 1
        kv_dtype = torch.float32 if is_repeated else None  # Copies are summed before they are rounded.
        inputs = BackwardInputs(q, k, v, result, dout, dlse, record)
        dq, dk, dv, dsinks = self._ring.backward(inputs, params, backend, kv_dtype)
        dq, dk, dv = self._heads_to_seq("backward", dq, dk, dv)
        if is_repeated:
            dk, dv = (x.unflatten(2, (kv_heads, -1)).sum(3).to(k.dtype) for x in (dk, dv))
        if dsinks is not None:
            dsinks = pad(dsinks, (params.first_head, heads - params.first_head - len(dsinks)))
        return InputGradients(dq, dk, dv, dsinks)

    def pair_count(self, q: Tensor) -> int:
        return self._ring.pair_count(q) // self._size

    def is_worth_sampling(self, q: Tensor) -> bool:
        return self._ring.is_worth_sampling(q)

    def shared_seed(self, seed: Tensor) -> Tensor:
        return self._ring.shared_seed(seed)

    def _repeated(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        copies = kv_head_copies(q.shape[2], k.shape[2], self._size)
        return [x if copies == 1 else x.repeat_interleave(copies, 2) for x in (k, v)]

    def _for_own_heads(self, params: AttentionParams, count: int) -> AttentionParams:
        first = self._member * count
        slopes, sinks = (
            None if x is None else x[..., first : first + count].clone(memory_format=torch.contiguous_format)
            for x in (params.slopes, params.sinks)
        )
        return params._replace(slopes=slopes, sinks=sinks, first_head=first)

    def _seq_to_heads(self, direction: str, *shards: Tensor) -> list[Tensor]:
        """Trade all heads of this rank's tokens for this rank's heads of all the group's tokens."""
        by_member = [x.unflatten(2, (self._size, -1)).transpose(0, 2).contiguous() for x in shards]
        joined = [x.new_empty(sum(self._counts), *x.shape[2:]) for x in by_member]
        purpose = f"exchange heads before step 0 of the {direction} pass"
        self._all_to_all([x.unbind() for x in by_member], [x.split(self._counts) for x in joined], purpose)
        return [x.transpose(0, 1) for x in joined]

    def _heads_to_seq(self, direction: str, *results: Tensor) -> list[Tensor]:
        """Undo `_seq_to_heads`. The results are contiguous."""
        joined = [x.transpose(0, 1).contiguous() for x in results]
        by_member = [x.new_empty(self._size, self._counts[self._member], *x.shape[1:]) for x in joined]
        purpose = f"exchange heads after the last step of the {direction} pass"
        self._all_to_all([x.split(self._counts) for x in joined], [x.unbind() for x in by_member], purpose)
        return [x.transpose(0, 2).flatten(2, 3).contiguous() for x in by_member]

    def _all_to_all(
        self, sends: Sequence[Sequence[Tensor]], receives: Sequence[Sequence[Tensor]], purpose: str
    ) -> None:
        """Run several all-to-alls as one batch. The n-th sends `sends[n][m]` to the group's member m."""
        others = [member for member in range(self._size) if member != self._member]
        outgoing, incoming = (
            [(self._first_rank + member, x[member]) for x in side for member in others]
            for side in (sends, receives)
        )
        tag = MessageTag.of(purpose, self._ring.signature)
        group = range(self._first_rank, self._first_rank + self._size)
        with timed("ringflash.ring.step"), self._ring.comm.overlap(outgoing, incoming, tag, within=group):
            for source, target in zip(sends, receives, strict=True):
                target[self._member].copy_(source[self._member])


def _tokens_first(x: Tensor) -> Tensor:
    """View (batch, heads, tokens) as (batch, tokens, heads, 1)."""
    return x.transpose(1, 2)[..., None]


def _heads_first(x: Tensor) -> Tensor:
    return x[..., 0].transpose(1, 2).clone(memory_format=torch.contiguous_format)
