"""What a plan sends, and what it keeps."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ringflash.bench.links import NullCommunicator
from ringflash.kernels import eager
from ringflash.kernels.contract import AttentionParams
from ringflash.masks.spec import MaskSpec
from ringflash.planning.documents import log_normal_documents
from ringflash.ring.loop import RingAttention
from ringflash.ring.partition import STRATEGIES, partition_tokens
from ringflash.ring.partition.cost import pairs_between
from ringflash.ring.plan.cache import PlanCache
from ringflash.ring.plan.comm_schedule import MOST_ROWS, CommSchedule
from ringflash.ring.plan.ring_plan import RingPlan
from tests import calls
from tests.memory.peak import Allocations
from tests.reference import visible

MILLION = 1 << 20


@settings(max_examples=100)
@given(st.data(), st.integers(1, 90), st.integers(1, 6), st.sampled_from(STRATEGIES), st.booleans())
def test_every_token_has_one_owner_and_each_rank_gets_just_the_keys_that_it_sees(
    data, tokens, size, strategy, causal
):
    documents, window = data.draw(calls.documents(tokens)), data.draw(st.none() | st.integers(1, tokens))
    partition = partition_tokens(tokens, size, documents, strategy, causal, window)
    held = [partition.positions(rank) for rank in range(size)]
    assert sorted(torch.cat(held).tolist()) == list(range(tokens))
    assert all((positions.diff() > 0).all() for positions in held)
    assert max(partition.counts) - min(partition.counts) <= 2

    seen = visible(tokens, causal=causal, window=window, documents=documents)[0]
    pairs = [[int(seen[a][:, b].sum()) for b in held] for a in held]
    assert pairs_between(partition, MaskSpec(causal, window)).tolist() == pairs
    for rank, own in enumerate(held):
        plan = RingPlan(partition, MaskSpec(causal, window), rank, torch.device("cpu"))
        received = [key for step in plan.steps[1:] for key in step.positions.tolist()]
        assert sorted(received) == sorted(set(seen[own].any(0).nonzero()[:, 0].tolist()) - set(own.tolist()))

    unmerged = CommSchedule(partition, MaskSpec(causal, window, (tuple(documents),)).parts(tokens, tokens))
    for step in range(1, unmerged.steps + 1):
        rows = unmerged.rows_for_step(step)
        assert max(rows.sum(0).max(), rows.sum(1).max()) <= max(partition.counts)


def test_steps_are_merged_only_where_ranks_would_wait_and_only_up_to_a_fixed_buffer():
    def plan(documents):
        return RingPlan(partition_tokens(MILLION, 64, documents), MaskSpec(True), 5, torch.device("cpu"))

    classic, merged = plan([MILLION]), plan(log_normal_documents(MILLION, seed=1))
    assert len(classic.steps) == 64 and classic.most_received == MILLION // 64
    assert len(merged.steps) <= 5 and MILLION // 64 < merged.most_received <= MOST_ROWS


def test_buffers_do_not_grow_with_the_ring():
    """8,192 tokens a rank, with kernels that do nothing. The plan, which all layers share, is made first."""

    class Idle:
        row_stats, rounded, forward, backward = eager.row_stats, eager.rounded, *[lambda *_: None] * 2

    x, params, peaks = torch.zeros(1, 8192, 2, 64), AttentionParams(1.0), []
    for size in (4, 8, 16):
        plans = PlanCache(NullCommunicator(size, 1), partition_tokens(8192 * size, size), {})
        ring = RingAttention(plans.comm, *plans.get(MaskSpec(causal=True), x, x, x, params))
        for _ in range(2):
            with Allocations() as allocations:
                ring.backward(x, x, x, ring.forward(x, x, x, params, Idle), x, None, params, Idle)
        peaks.append(allocations.peak)
    assert max(peaks) - min(peaks) < 2 * x.nbytes
