"""Which memory a rank's transfers and kernels use. The other ranks and the kernels are stand-ins."""

import math

import pytest
import torch

from ringflash.base.masks.spec import MaskSpec
from ringflash.commands.plan.documents import log_normal_documents
from ringflash.distributed.transport import Communicator
from ringflash.kernels import eager
from ringflash.kernels.contract import AttentionParams, BackwardInputs
from ringflash.ring.loop import RingAttention
from ringflash.ring.partition import partition_tokens
from ringflash.ring.plan import comm_schedule
from ringflash.ring.plan.ring_plan import RingPlan

TOKENS = 65536
PACKING = log_normal_documents(TOKENS, seed=0)


class SlowLink(Communicator):
    """Its transfers last until the wait. Meanwhile, what it receives is NaN and nothing may be written."""

    def __init__(self, size, rank):
        super().__init__(tuple(range(size)), rank)
        self.sent, self.received = [], []

    def exchange(self, sends, receives, tag):
        before = [x.clone() for _, x in sends]
        for _, x in receives:
            x.fill_(math.nan)
        self.sent += sends
        self.received += receives

        def wait():
            assert all(torch.equal(x, copy) for (_, x), copy in zip(sends, before, strict=True))
            for _, x in receives:
                assert x.isnan().all()
                x.uniform_()

        return wait


class Kernels:
    """They read the block, and write its gradients."""

    row_stats, new_query_sums, rounded = map(
        staticmethod, (eager.row_stats, eager.new_query_sums, eager.rounded)
    )

    def __init__(self):
        self.written = []

    def forward(self, queries, keys, *_):
        assert keys.k.isfinite().all() and keys.v.isfinite().all()

    def backward(self, queries, keys, params, dout, stats, sums):
        self.forward(queries, keys)
        assert sums.joint_width == sums.dk.stride(1) == 5 and sums.dv.data_ptr() == sums.dk.data_ptr() + 3 * 4
        for x in (sums.dk, sums.dv):
            self.written.append(x.add_(torch.rand_like(x)))


def both_passes(size, rank, documents=None, batch=1):
    partition = partition_tokens(TOKENS, size, documents)
    plan = RingPlan(partition, MaskSpec(causal=True), rank, torch.device("cpu"))
    link, kernels, params = SlowLink(size, rank), Kernels(), AttentionParams(1.0)
    k, v = (torch.rand(batch, partition.counts[rank], 1, width, dtype=torch.bfloat16) for width in (3, 2))
    ring = RingAttention(link, plan, {})
    result = ring.forward(k, k, v, params, kernels)
    gradients = ring.backward(BackwardInputs(k, k, v, result, v, None), params, kernels)
    assert gradients.dk.isfinite().all() and gradients.dv.isfinite().all()
    return plan, link, kernels


def storages(tensors):
    return {x.untyped_storage().data_ptr() for x in tensors}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(("most_runs", "pairs"), [(0, ["nn", "ny", "yn", "yy"]), (6, ["nn"])])
def test_no_buffer_is_used_while_it_is_in_transit(monkeypatch, batch, most_runs, pairs):
    monkeypatch.setattr(comm_schedule, "_MOST_RUNS", most_runs)
    plans = [both_passes(8, rank, PACKING, batch)[0] for rank in range(8)]
    sorting = " ".join("".join("n" if s.order is None else "y" for s in plan.steps[1:]) for plan in plans)
    assert all(pair in sorting for pair in pairs)


def test_one_documents_gradients_are_sent_from_where_the_kernel_wrote_them():
    _, link, kernels = both_passes(8, 3)
    gradients = [x for _, x in link.sent if x.dtype == torch.float32]
    assert len(gradients) == 7 + 3  # It sees both chunks of three of its peers.
    assert storages(gradients) <= storages(kernels.written)


@pytest.mark.parametrize(
    ("dtype", "passes"), [(torch.bfloat16, 2), (torch.float32, 1)], ids=["kv", "gradients"]
)
def test_many_runs_of_keys_and_values_share_one_message_for_each_peer_and_pass(monkeypatch, dtype, passes):
    monkeypatch.setattr(comm_schedule, "_MOST_RUNS", 0)
    _, link, _ = both_passes(8, 3, PACKING)
    peers = [peer for peer, x in link.sent if x.dtype == dtype]
    assert [peers.count(peer) for peer in range(8)] == [passes * (peer != 3) for peer in range(8)]


def test_a_larger_ring_sends_and_receives_in_no_more_allocations():
    links = [both_passes(size, 3)[1] for size in (8, 16)]
    small, large = (storages(x for _, x in link.sent + link.received) for link in links)
    assert len(large) == len(small)
