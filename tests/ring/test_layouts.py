"""How tokens are dealt, and what the plan then costs."""

from statistics import fmean

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ringflash
from ringflash.bench.links import Unplugged
from ringflash.kernels import eager
from ringflash.kernels.contract import AttentionParams
from ringflash.masks.spec import MaskSpec
from ringflash.planning.documents import log_normal_documents
from ringflash.ring.balance import Hints
from ringflash.ring.placement import STRATEGIES, place
from ringflash.ring.plan import Planner
from ringflash.ring.route import Route
from ringflash.ring.simulation import Simulation
from ringflash.ring.traffic import MOST_ROWS
from ringflash.ring.work import pairs_between
from tests import calls, ranks
from tests.memory.peak import Allocations
from tests.reference import DEVICE, visible

MILLION = 1 << 20


@settings(max_examples=100)
@given(st.data(), st.integers(1, 90), st.integers(1, 6), st.sampled_from(STRATEGIES), st.booleans())
def test_every_token_has_one_owner_and_each_rank_gets_just_the_keys_that_it_sees(
    data, tokens, size, strategy, causal
):
    documents, window = data.draw(calls.documents(tokens)), data.draw(st.none() | st.integers(1, tokens))
    placement = place(tokens, size, documents, strategy, causal, window)
    held = [placement.positions(rank) for rank in range(size)]
    assert sorted(torch.cat(held).tolist()) == list(range(tokens))
    assert all((positions.diff() > 0).all() for positions in held)
    assert max(placement.counts) - min(placement.counts) <= 2

    seen = visible(tokens, causal=causal, window=window, documents=documents)[0]
    pairs = [[int(seen[a][:, b].sum()) for b in held] for a in held]
    assert pairs_between(placement.deal, documents, Hints(causal, window)).tolist() == pairs
    parts = MaskSpec(causal, window, (tuple(documents),)).parts(tokens, tokens)
    for rank, own in enumerate(held):
        route = Route(placement.deal, parts, rank, torch.device("cpu"))
        received = [key for step in route.steps[1:] for key in step.positions.tolist()]
        assert sorted(received) == sorted(set(seen[own].any(0).nonzero()[:, 0].tolist()) - set(own.tolist()))
        assert max(route.most_sent, route.most_received) <= max(placement.counts)


@pytest.mark.parametrize(
    ("strategy", "positions"),
    [("contiguous", [4, 5, 6, 7]), ("zigzag", [2, 3, 8, 9]), ("striped", [1, 4, 7, 10])],
)
def test_the_fixed_strategies_have_their_positions(strategy, positions):
    assert place(12, 3, strategy=strategy).positions(1).tolist() == positions


def costs(tokens, size, documents, window=None):
    """Busiest work and simulated finish, over the mean work; and bytes, over a ring of whole blocks."""
    placement = place(tokens, size, documents, window=window)
    assert max(placement.counts) <= 1.01 * min(placement.counts)
    simulation = Simulation(placement.deal, documents, Hints(True, window))
    mean = float(simulation.work.double().mean())
    return (
        float(simulation.work.max()) / mean,
        simulation.forward() / mean,
        int(simulation.rows.sum()) / (tokens * (size - 1)),
    )


@pytest.mark.parametrize(("tokens", "size"), [(MILLION // 4, 8), (MILLION, 64)])
def test_packed_documents_are_balanced_and_send_little(tokens, size):
    seeds = [costs(tokens, size, log_normal_documents(tokens, seed)) for seed in range(10)]
    busiest, finish, sent = map(fmean, zip(*seeds, strict=True))
    print(f"busiest/mean {busiest:.3f}, finish/mean {finish:.3f}, bytes {sent:.1%}")
    assert busiest <= 1.05 and finish <= 1.10 and sent <= 0.30


@pytest.mark.parametrize(("tokens", "size"), [(MILLION // 4, 8), (MILLION, 64)])
def test_one_causal_document_is_balanced(tokens, size):
    busiest, finish, _ = costs(tokens, size, [tokens])
    print(f"busiest/mean {busiest:.4f}, finish/mean {finish:.4f}")
    assert busiest <= 1.01 and finish <= 1.01


def test_steps_are_merged_only_where_ranks_would_wait_and_only_up_to_a_fixed_buffer():
    def route(documents):
        planner = Planner(Unplugged(64, 5), place(MILLION, 64, documents), {})
        return planner.route(MaskSpec(True, documents=(tuple(documents),)), torch.device("cpu"))[0]

    classic, merged = route([MILLION]), route(log_normal_documents(MILLION, seed=1))
    assert len(classic.steps) == 64 and classic.most_received == MILLION // 64
    assert len(merged.steps) <= 5 and MILLION // 64 < merged.most_received <= MOST_ROWS


def test_a_window_exchanges_only_edges():
    busiest, _, sent = costs(MILLION, 8, [MILLION], window=4096)
    print(f"busiest/mean {busiest:.3f}, bytes {sent:.2%}")
    assert busiest <= 1.05 and sent <= 0.02


def test_buffers_do_not_grow_with_the_ring():
    """8,192 tokens a rank, with kernels that do nothing. The plan, which all layers share, is made first."""

    class Idle:
        row_stats, rounded, forward, backward = eager.row_stats, eager.rounded, *[lambda *_: None] * 2

    x, params, peaks = torch.zeros(1, 8192, 2, 64), AttentionParams(1.0), []
    for size in (4, 8, 16):
        plan = Planner(Unplugged(size, 1), place(8192 * size, size), {}).plan(
            MaskSpec(causal=True), x, x, x, params
        )
        for _ in range(2):
            with Allocations() as allocations:
                plan.backward(x, x, x, plan.forward(x, x, x, params, Idle), x, None, params, Idle)
        peaks.append(allocations.peak)
    assert max(peaks) - min(peaks) < 2 * x.nbytes


def shard_and_gather():
    ring = ringflash.Ring()
    layout, whole = ring.layout(10, [3, 7]), torch.arange(10.0, device=DEVICE, requires_grad=True)
    gathered = layout.gather(layout.shard(whole, 0), 0)
    (gathered * (1 + ring.rank)).sum().backward()
    assert torch.equal(gathered, whole)
    assert torch.equal(whole.grad, torch.zeros_like(whole).index_fill(0, layout.positions, 1 + 2 + 3))


def test_gathers_gradient_sums_over_the_ring_and_shards_is_padded():
    ranks.run(3, shard_and_gather)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ringflash.Ring(2), "this is a single process"),
        (lambda: ringflash.Ring(head_parallel=2), "must divide the ring's size"),
        (lambda: ringflash.Ring(timeout=0), "timeout must be above 0"),
        (lambda: ringflash.Ring(group="world"), "must be a torch.distributed.ProcessGroup"),
        (lambda: ringflash.Ring().layout(8, strategy="zig"), "one of balanced"),
        (lambda: ringflash.Ring().layout(8, [4, 8]), "lengths, not their offsets"),
        (lambda: ringflash.Ring().layout(8, [[4], [4]]), "one list of lengths for every row"),
        (lambda: ringflash.Ring().layout(2**31), "at most 2,147,483,647"),
        (lambda: ringflash.Ring().layout(8).shard(torch.ones(8, 2)), "the layout has 8 tokens"),
        (
            lambda: ringflash.attention(*torch.ones(3, 1, 7, 1, 4), layout=ringflash.Ring().layout(8)),
            "gives it 8",
        ),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
