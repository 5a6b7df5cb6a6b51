"""What a plan sends, and what it keeps."""

import threading
import weakref
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import ringflash
from ringflash.base.handles import lookup
from ringflash.base.masks.spec import MaskSpec
from ringflash.commands.bench.links import NullCommunicator
from ringflash.commands.plan.documents import log_normal_documents
from ringflash.distributed import rendezvous
from ringflash.kernels import eager
from ringflash.kernels.contract import AttentionParams, BackwardInputs
from ringflash.ring.loop import RingAttention
from ringflash.ring.partition import STRATEGIES, Partition, partition_tokens
from ringflash.ring.partition.cost import pairs_between
from ringflash.ring.plan import buffers, cache, comm_schedule, planner
from ringflash.ring.plan.cache import PlanCache
from ringflash.ring.plan.comm_schedule import CommSchedule
from ringflash.ring.plan.ring_plan import RingPlan
from tests import calls, ranks
from tests.ops.memory.peak import Allocations
from tests.reference import assert_matches, inputs, visible
from tests.ring.checks import sharded_results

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
        rows = unmerged.rows * (unmerged.step == step)
        assert max(rows.sum(0).max(), rows.sum(1).max()) <= max(partition.counts)


SlowLinks = partial(NullCommunicator, has_fast_links=False)


def plan_of(plans, kv_heads=8):
    q, k = (
        torch.zeros((), dtype=torch.bfloat16).expand(1, len(plans.positions), n, 128) for n in (32, kv_heads)
    )
    return plans.get(MaskSpec(causal=True), q, k, k, AttentionParams(1.0))[0]


def test_steps_are_merged_where_ranks_would_wait_and_only_up_to_so_many_bytes():
    def plan(documents, kv_heads):
        return plan_of(PlanCache(SlowLinks(64, 5), partition_tokens(MILLION, 64, documents), {}), kv_heads)

    classic, packing = plan([MILLION], 8), log_normal_documents(MILLION, seed=1)
    assert len(classic.steps) == 64 and classic.most_received == MILLION // 64
    narrow, wide = plan(packing, 8), plan(packing, 32)
    assert len(narrow.steps) <= 5 < len(wide.steps) and narrow.most_received > MILLION // 64
    for merged, kv_heads in ((narrow, 8), (wide, 32)):
        rows = max(merged.most_received, merged.most_sent)
        assert rows * buffers.bytes_per_row(kv_heads * 256, 2) <= buffers.MOST_BYTES


@pytest.mark.parametrize(("tokens", "steps"), [(32768, 3), (65536, 3), (262144, 8)])
def test_short_shards_take_fewer_steps_but_only_on_fast_links(tokens, steps):
    fast, slow = (
        PlanCache(kind(8, 0), partition_tokens(tokens, 8), {}) for kind in (NullCommunicator, SlowLinks)
    )
    assert (len(plan_of(fast).steps), len(plan_of(slow).steps)) == (steps, 8)


def on_nodes(nodes):
    """Check a ring whose ranks claim these nodes, and return its steps. Its timeout makes it a new one."""
    node = nodes[dist.get_rank()]
    with (
        patch.object(rendezvous, "_nvlink_node", return_value=node),
        patch.object(comm_schedule, "_STEP_COST", 600),
    ):
        ring = ringflash.Ring(timeout=200 + len("".join(nodes)))
        layout, tensors = ring.layout(77), inputs(77)
        results = sharded_results(layout, *tensors, causal=True)
        assert_matches(results, *tensors, visible(77, causal=True))
        return len(plan_of(lookup(layout.handle)).steps)


@pytest.mark.parametrize(
    ("nodes", "steps"), [("aaaa", 2), (["a", "a", "a", "bb"], 4), (["a", "a", "a", ""], 4)], ids=str
)
def test_links_are_fast_only_if_every_rank_has_nvlink_on_one_node(nodes, steps):
    assert ranks.run(4, on_nodes, nodes) == [steps] * 4


@pytest.mark.parametrize(("chunks", "is_copied"), [(16, False), (40, False), (512, True)])
def test_a_few_runs_of_keys_are_sent_from_where_they_lie_and_arrive_in_order(chunks, is_copied):
    partition = Partition.of_chunks(torch.full((chunks,), 20480 // chunks), torch.arange(chunks) % 8, 8)
    steps = plan_of(PlanCache(NullCommunicator(8, 3), partition, {})).steps[1:]
    assert any(step.order is not None for step in steps) == is_copied


class Idle:
    """Kernels that do nothing."""

    row_stats, new_query_sums, rounded = eager.row_stats, eager.new_query_sums, eager.rounded
    forward, backward = [lambda *_: None] * 2


def test_the_buffers_really_stay_within_their_bytes(monkeypatch):
    def peak(partition):
        plans = PlanCache(comm, partition, {})
        x, params = torch.zeros(1, len(plans.positions), 2, 64, dtype=torch.bfloat16), AttentionParams(1.0)
        ring = RingAttention(plans.comm, *plans.get(MaskSpec(causal=True), x, x, x, params))
        for _ in range(2):
            with Allocations() as allocations:
                ring.backward(
                    BackwardInputs(x, x, x, ring.forward(x, x, x, params, Idle), x, None), params, Idle
                )
        return allocations.peak

    comm, cap = NullCommunicator(32, 3), 2100 * buffers.bytes_per_row(256, 2)
    packing = partition_tokens(65536, 32, log_normal_documents(65536, 1, median=512))
    without_transfers, uncapped = peak(partition_tokens(65536, 32, [2048] * 32, "contiguous")), peak(packing)
    monkeypatch.setattr(buffers, "MOST_BYTES", cap)
    assert peak(packing) - without_transfers <= cap < uncapped - without_transfers


def test_equal_layouts_share_a_plan_and_others_do_not():
    def plan(*arguments, rank=1, **options):
        return plan_of(
            PlanCache(NullCommunicator(4, rank), partition_tokens(64, 4, *arguments, **options), {})
        )

    first = plan([40, 24], "zigzag")
    for other in [
        lambda: plan([24, 40], "zigzag"),
        lambda: plan([40, 24], "contiguous"),
        lambda: plan([40, 24], "zigzag", rank=2),
        lambda: plan([40, 24], "zigzag", head_parallel=2),
    ]:
        assert other() is not first and plan([40, 24], "zigzag") is first
    kept = weakref.ref(first)
    del first
    for length in range(1, 6):
        plan([length])
    assert kept() is None


def test_only_the_next_layouts_plan_is_made_ahead_and_in_another_thread(monkeypatch):
    made, comm = [], NullCommunicator(4, 1)

    def noted(partition, *arguments):
        made.append((partition.tokens, threading.current_thread() is threading.main_thread()))
        if len(made) == 4:
            raise MemoryError
        return RingPlan(partition, *arguments)

    monkeypatch.setattr(cache, "RingPlan", noted)
    layouts = [PlanCache(comm, partition_tokens(tokens, 4), {}) for tokens in (101, 102, 103, 104)]
    for plans, begun in zip(layouts, (2, 3, 4, 5), strict=True):
        assert plan_of(plans).partition.tokens == plans.partition.tokens
        planner._thread().submit(int).result()
        assert len(made) == begun
    assert made == [(101, True), (102, False), (103, False), (104, False), (104, True)]  # after a failure


def test_buffers_do_not_grow_with_the_ring():
    """8,192 tokens a rank, with kernels that do nothing. The plan, which all layers share, is made first."""
    x, params, peaks = torch.zeros(1, 8192, 2, 64), AttentionParams(1.0), []
    for size in (4, 8, 16):
        plans = PlanCache(SlowLinks(size, 1), partition_tokens(8192 * size, size), {})
        ring = RingAttention(plans.comm, *plans.get(MaskSpec(causal=True), x, x, x, params))
        for _ in range(2):
            with Allocations() as allocations:
                ring.backward(
                    BackwardInputs(x, x, x, ring.forward(x, x, x, params, Idle), x, None), params, Idle
                )
        peaks.append(allocations.peak)
    assert max(peaks) - min(peaks) < 2 * x.nbytes
