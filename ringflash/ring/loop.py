"""Ring attention's two loops. In each step, one KV block is computed while the next one is being sent."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ringflash.base.masks.spec import zero_padding
from ringflash.base.timing import timed
from ringflash.distributed.consistency import in_same_call
from ringflash.distributed.signatures import CallSignature, MessageTag
from ringflash.distributed.transport import Communicator
from ringflash.kernels.accumulators import BackwardAccumulator, ForwardAccumulator, encode_kv
from ringflash.kernels.contract import AttentionParams, Backend, BackwardInputs, InputGradients, Result
from ringflash.kernels.sampling.levels import Peers, draw_levels
from ringflash.kernels.sampling.record import is_worth_sampling, recording
from ringflash.ring.kv_exchange import GradReducer, KVPrefetcher, P2PBatch
from ringflash.ring.plan.ring_plan import RingPlan


class RingAttention(NamedTuple):
    """One attention call on this rank's shard of a ring. It implements `Attention`."""

    comm: Communicator
    plan: RingPlan
    signature: CallSignature

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        params: AttentionParams,
        backend: Backend,
        record: Tensor | None = None,
    ) -> Result:
        """Merge every block that this rank's queries see into one (m, l, O) state."""
        plan = self.plan
        q, k, v = plan.live.zero_padding(q, k, v)
        kv = KVPrefetcher(plan, encode_kv(k, v, params))
        accumulator = ForwardAccumulator(
            backend, q, v.shape[3], params, plan.steps[0].positions, plan.last_blocks
        )
        with (
            in_same_call(self.comm, q.device, "begin step 0 of the forward pass", self.signature),
            recording(record, q, self._block_lengths()) as shares,
        ):
            for n, step in enumerate(plan.steps):
                block, transfers = kv.block(n), kv.transfers_for(n + 1)
                with self._overlap(transfers, f"finish step {n} of the forward pass"):
                    accumulator.add_block(*block, step.masks, step.positions, n == plan.last_block, shares[n])
        return accumulator.result()

    def backward(
        self,
        inputs: BackwardInputs,
        params: AttentionParams,
        backend: Backend,
        kv_dtype: torch.dtype | None = None,  # of dk and dv, for a caller that goes on adding to them
    ) -> InputGradients:
        """Fetch the same blocks again. dQ stays here; each block's dK and dV go home during the next step."""
        q, k, v, result, dout, dlse, record = inputs
        plan = self.plan
        q, k, v = plan.live.zero_padding(q, k, v)
        dout = zero_padding(dout, plan.live.queries)
        kv, dkv = KVPrefetcher(plan, encode_kv(k, v, params)), GradReducer(plan, (k, v))
        accumulator = BackwardAccumulator(backend, q, result, dout, dlse, params, plan.steps[0].positions)
        with in_same_call(self.comm, q.device, "begin step 0 of the backward pass", self.signature):
            inputs = BackwardInputs(q, k, v, result, dout, dlse, record)
            peers = Peers(self.comm.rank, self._stack)
            levels = draw_levels(inputs, accumulator, params, self._block_lengths(), peers)
            for n, step in enumerate(plan.backward_steps):
                block, transfers = kv.block(n), kv.transfers_for(n + 1)
                transfers = transfers.joined(dkv.transfers_home(n - 1))
                with self._overlap(transfers, f"finish step {n} of the backward pass"):
                    own_levels = levels[n if plan.is_remote(n) else 0]
                    accumulator.add_block(*block, step.masks, step.positions, *dkv.buffers(n), own_levels)
                dkv.add_received(n - 1)
        del kv, levels, own_levels  # Freeing each buffer before the next rounding lowers the peak memory.
        dk, dv = (x.to(dtype=kv_dtype or k.dtype, copy=True) for x in dkv.totals)
        del dkv
        dq, dsinks = accumulator.result()
        return InputGradients(dq, dk, dv, dsinks)

    def pair_count(self, q: Tensor) -> int:
        return int(self.plan.pairs.expand(len(q)).sum()) * q.shape[2]

    def is_worth_sampling(self, q: Tensor) -> bool:
        return is_worth_sampling(q, self.plan.partition.tokens / self.comm.size, self.plan.mean_span)

    def shared_seed(self, seed: Tensor) -> Tensor:
        """Return the seed of the ring's first rank, offset by its rank in the job so that rings differ."""
        purpose = "share the dropout seed before step 0 of the forward pass"
        return self.comm.all_gather(seed + self.comm.ranks[0] * 0x9E3779B97F, purpose)[0]

    def _block_lengths(self) -> list[int]:
        return [step.positions.shape[0] for step in self.plan.steps]

    def _stack(self, x: Tensor) -> Tensor:
        tag = MessageTag.of("choose the tiles before step 0 of the backward pass", self.signature)
        return torch.stack(self.comm.all_gather(x, tag))

    @contextmanager
    def _overlap(self, transfers: P2PBatch, purpose: str) -> Iterator[None]:
        """Start the transfers, let the `with` body launch its kernel, and then wait for them."""
        tag = MessageTag.of(purpose, self.signature)
        with timed("ringflash.ring.step"), self.comm.overlap(*transfers, tag), timed("ringflash.ring.kernel"):
            yield
