"""One long document in a ring, on sampled queries and keys. The shortest case runs without a GPU."""

import pytest

import ringflash
from tests import ranks, sampled
from tests.ring.checks import sharded_results


def sampled_results(tokens):
    ring = ringflash.Ring()
    results = sharded_results(ring.layout(tokens), *sampled.long_inputs(tokens), causal=True)
    return sampled.take(results, sampled.sampled_blocks(tokens)) if ring.rank == 0 else None


@pytest.mark.parametrize(
    "tokens",
    [
        1100,
        pytest.param(131_072, marks=pytest.mark.gpu),
        pytest.param(sampled.MILLION, marks=pytest.mark.large),
    ],
)
def test_a_long_document_matches_on_sampled_queries_and_keys(tokens):
    sampled.assert_long_results_match(ranks.run(4, sampled_results, tokens)[0], tokens)
