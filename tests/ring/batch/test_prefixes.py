"""Finding a batch's prefix tree, and the partition and the plan that follow from it."""

import math
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ringflash.base.handles import lookup
from ringflash.base.masks.spec import MaskSpec
from ringflash.base.masks.tile_order import TILE, spanned_keys
from ringflash.distributed.transport import Communicator
from ringflash.ring.batch.packing import pack
from ringflash.ring.batch.prefixes import Thresholds, find_prefixes
from ringflash.ring.batch.sharding import BatchLayout
from ringflash.ring.group import RingGroup
from ringflash.ring.partition.cost import pairs_between
from ringflash.ring.plan.ring_plan import RingPlan
from ringflash.ring.recurrence.runs import Runs
from ringflash.ring.recurrence.window import WindowKeys
from tests.trees import comb, random_tree, row_of, size_of

CPU, CAUSAL = torch.device("cpu"), MaskSpec(causal=True)


def found(documents, **least):
    return find_prefixes(pack(row_of(documents)), Thresholds(**least))


def partition_of(documents, ranks, **options):
    ring = RingGroup(Communicator(tuple(range(ranks)), 0), CPU, 1)
    return lookup(BatchLayout(ring, pack(row_of(documents)), options, found(documents)).handle).partition


def binary(depth, length, path=()):
    """The leaves of a full binary tree, with `length` tokens between forks."""
    if not depth:
        return [[side for side in (2, *path) for _ in range(length)]]
    return [leaf for side in (0, 1) for leaf in binary(depth - 1, length, (*path, side))]


def test_each_token_is_stored_once_and_the_path_goes_on_where_it_has_most_levels():
    documents = [[1, 2, 3, 4, 5], [1, 2, 6, 7], [1, 2, 6, 8], [1, 2]]
    tree, stored, places = found(documents)
    assert row_of(documents)["input_ids"][0, stored].tolist() == [1, 2, 6, 8, 3, 4, 5, 7]
    assert (tree.forks.tolist(), tree.levels.tolist()) == ([-1, 1, 2], [0, 1, 1])
    assert places.tolist() == [0, 1, 4, 5, 6, 0, 1, 2, 7, 0, 1, 2, 3, 0, 1]


def test_a_comb_of_any_depth_has_one_level_and_a_binary_tree_its_logarithm():
    assert found(comb(66)).tree.levels.max() == 1
    assert found(binary(5, 2)).tree.levels.max() == 5


@pytest.mark.parametrize(
    "changes",
    [
        {"input_ids": torch.tensor([[1, 2, 3, 4], [5, 2, 3, 4]])},
        {"position_ids": torch.tensor([[0, 1, 2, 3], [1, 2, 3, 4]])},
        {"input_ids": torch.stack([torch.arange(50).clamp(max=3), torch.arange(50)])},
    ],
    ids=["ids", "positions", "too short"],
)
def test_nothing_is_shared_unless_enough_tokens_are_alike(changes):
    batch = {"input_ids": torch.tensor([[1, 2, 3, 4]] * 2)}
    assert find_prefixes(pack(batch), Thresholds()) and not find_prefixes(pack(batch | changes), Thresholds())


def test_prefixes_and_savings_below_the_models_thresholds_are_not_shared():
    documents = [[1, 1, 2, 2, 2, 3], [1, 1, 2, 2, 2, 4], [1, 1, 5]]
    assert [len(found(documents, prefix=n).stored) for n in (2, 3, 5)] == [8, 10, 10]
    assert found(documents, saving=7) and not found(documents, saving=8) and not found(documents, prefix=6)


def test_a_short_header_does_not_tie_all_trees_together():
    documents = [[9, 9, *[prompt] * 400, answer] for prompt in (1, 2) for answer in (3, 4)]
    assert found(documents).tree.levels.tolist() == [0, 1, 0, 1]


@settings(max_examples=100)
@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9), min_size=2, max_size=9),
    st.sampled_from([1, 3]),
    st.sampled_from(["balanced", "zigzag", "striped"]),
)
def test_every_token_sees_its_own_path_and_no_other_key(documents, ranks, strategy):
    documents = [[0, 0, *document] for document in documents]
    tree, stored, places = found(documents)
    row, partition = row_of(documents), partition_of(documents, ranks, strategy=strategy)
    assert len(stored) == size_of(documents) and tree.levels.max() <= math.log2(len(documents))
    assert all(torch.equal(x[0, stored][places], x[0]) for x in row.values())
    want, got = torch.zeros(2, partition.tokens, partition.tokens, dtype=torch.int64)
    for token, depth in enumerate(row["position_ids"][0].tolist()):
        want[places[token], places[token - depth : token + 1]] = 1
    for rank in range(ranks):
        for step in RingPlan(partition, CAUSAL, rank, CPU).steps:
            for mask in step.masks:
                (lo, hi), keys = mask.by_query[0, :, :, None], torch.arange(len(step.positions))
                assert (mask.by_query.diff() >= 0).all()
                got[partition.positions(rank)[:, None], step.positions] += (lo <= keys) & (keys < hi)
    assert torch.equal(got, want)
    owned = torch.nn.functional.one_hot(partition.ranks(), ranks)
    assert torch.equal(pairs_between(partition, CAUSAL), owned.T @ want @ owned)


@pytest.mark.parametrize(
    "documents",
    [
        [[0] * 16384 + [1 + n] * 1024 for n in range(8)],
        binary(5, 300),
        comb(40, 500),
        random_tree(1, 30, 2000),
    ],
    ids=["one prompt", "binary", "comb", "random"],
)
def test_ranks_get_equal_work_and_only_the_keys_that_they_see(documents):
    partition = partition_of(documents, 4)
    plans = [RingPlan(partition, CAUSAL, rank, CPU) for rank in range(4)]
    work = torch.cat([plan.pairs for plan in plans]).double()
    assert work.max() < 1.03 * work.mean() and max(partition.counts) < 1.01 * min(partition.counts)
    for step in (step for plan in plans for step in plan.steps[1:] if step.masks):
        assert sum(part.by_key[0, 1] - part.by_key[0, 0] for part in step.masks).min() > 0


def test_trees_that_fit_a_rank_stay_on_it():
    documents = [[prompt] * 500 + [9 + n] * (100 + (n - 1) * prompt) for prompt in range(8) for n in range(3)]
    assert len(RingPlan(partition_of(documents, 4), CAUSAL, 0, CPU).steps) == 1


def test_tiles_span_few_keys_that_their_queries_do_not_see():
    plan = RingPlan(partition_of(binary(6, 200), 1), CAUSAL, 0, CPU)
    spans = [spanned_keys(*mask.by_query.unbind(1), plan.partition.tokens) for mask in plan.steps[0].masks]
    assert TILE * sum(x.diff(dim=0).sum() for x in spans) < 1.5 * plan.pairs


def test_the_mean_span_counts_a_tokens_whole_path_and_is_the_same_on_all_ranks():
    partition = partition_of(binary(5, 300), 3)
    plans = [RingPlan(partition, CAUSAL, rank, CPU) for rank in range(3)]
    [span] = {plan.mean_span for plan in plans}
    assert span == pytest.approx(int(sum(plan.pairs for plan in plans)) / partition.tokens, rel=0.01)


def test_thousands_of_tiny_documents_share_only_longer_prefixes():
    assert not found([[n % 3, n % 5, n] for n in range(2000)])
    assert len(found([[*[7] * 16, n] for n in range(2000)]).stored) == 2016


class Positions(Communicator):
    """Answers each request for rows with the positions that the sender holds there."""

    def __init__(self, size, rank, sent):
        super().__init__(tuple(range(size)), rank)
        self.sent = sent

    def exchange(self, sends, receives, tag):
        self.sent |= {(self.rank, peer): x for peer, x in sends}
        for peer, x in receives:
            x.copy_(self.sent.get((peer, self.rank), x))
        return lambda: None


def window_keys(partition, window, chunk=None):
    """For each rank, its spans and the positions of the keys that they cover."""
    sent, runs = {}, lambda rank: Runs(Positions(partition.size, rank, sent), partition, CPU)
    plans = [WindowKeys(runs(rank), window, chunk) for rank in range(partition.size)]
    for _ in range(2):  # The first round fills `sent`.
        keys = [plan.copies(partition.positions(rank), {}) for rank, plan in enumerate(plans)]
    return [(lookup(plan.spans._handle).pairs, x) for plan, x in zip(plans, keys, strict=True)]


@settings(max_examples=100)
@given(
    st.one_of(
        st.builds(random_tree, st.integers(), st.integers(2, 20), st.integers(2, 6)), st.just(comb(12, 1))
    ),
    st.sampled_from([(1, "balanced"), (3, "balanced"), (3, "zigzag"), (2, "striped")]),
    st.sampled_from([(1, None), (3, None), (12, None), (None, 4), (None, 13), (7, 11)]),
    st.sampled_from([0, 10**6]),
)
def test_windows_and_chunks_count_along_the_path(documents, ring, rule, most_copies):
    documents, (window, chunk) = [[0] * 9 + document for document in documents], rule
    partition, places = partition_of(documents, ring[0], strategy=ring[1]), found(documents).places
    want = torch.zeros(partition.tokens, partition.tokens, dtype=torch.int64)
    for token, depth in enumerate(row_of(documents)["position_ids"][0].tolist()):
        seen = min(depth % (chunk or 99), (window or 99) - 1)
        want[places[token], places[token - seen : token + 1]] = 1
    with patch("ringflash.ring.recurrence.window._MOST_COPIES", most_copies):
        for rank, (pairs, keys) in enumerate(window_keys(partition, window, chunk)):
            numbers = torch.arange(len(keys))
            mask = sum(((numbers >= lo.T) & (numbers < hi.T)).long() for lo, hi in pairs)
            got = mask @ torch.nn.functional.one_hot(keys, partition.tokens)
            assert torch.equal(got, want[partition.positions(rank)])


@pytest.mark.parametrize(
    ("documents", "spans"),
    [
        ([[0] * 400 + [1 + n] * 200 for n in range(128)], 1),
        ([[0] * 400 + [1 + n] * (1 + n * 7 % 10 if n % 50 else 100 + n) for n in range(300)], 2),
        (comb(300, 2), 2),
    ],
    ids=["long answers", "short answers and a few long ones", "comb"],
)
def test_under_a_window_the_keys_stay_in_step_with_the_tokens(documents, spans):
    partition = partition_of(documents, 1)
    [(pairs, keys)] = window_keys(partition, 200)
    assert len(pairs) == spans and len(keys) < 3 * partition.tokens
