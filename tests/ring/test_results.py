"""Ring outputs and gradients against the reference."""

import pytest

import ringflash
from ringflash.ring.placement import STRATEGIES
from tests import ranks
from tests.ring.checks import check

MASKS = [
    {"causal": False},
    {"causal": True},
    {"causal": True, "window": 20},
    {"causal": False, "window": 45},
    {"causal": True, "documents": [37, 1, 60, 0, 20]},
    {"causal": False, "documents": [90, 41], "window": 50},
]


def every_strategy_and_mask(head_parallel):
    ring = ringflash.Ring(head_parallel=head_parallel)
    for strategy in STRATEGIES:
        for n, mask in enumerate(MASKS):
            check(ring, 131, strategy=strategy, batch=1 + n % 2, **mask)


@pytest.mark.parametrize(("size", "head_parallel"), [(1, 1), (2, 1), (3, 1), (4, 1), (4, 2), (4, 4)])
def test_every_strategy_and_mask_matches(size, head_parallel):
    ranks.run(size, every_strategy_and_mask, head_parallel)
