"""A sampled backward pass on a ring."""

from functools import partial

import pytest
import torch

import ringflash
from ringflash.ring import loop
from tests import ranks
from tests.kernels.sampling import peaked
from tests.reference import GPU, HALF
from tests.ring.checks import sharded_results

SHAPE = {"dims": (128, 128), "dtype": HALF} if GPU else {}


def convergence(head_parallel):
    tokens, draws = (8192, 100) if GPU else (1280, 40)
    layout = ringflash.Ring(head_parallel=head_parallel).layout(tokens)
    tensors = peaked.inputs(tokens, **SHAPE)
    draw = partial(sharded_results, layout, *tensors, causal=True, sampled_backward=0.3)
    exact = draw(sampled_backward=False)
    with peaked.however_small():
        found = draw()
        assert torch.equal(found["out"], exact["out"]) and torch.equal(found["lse"], exact["lse"])
        unbiased = peaked.convergence(draw, exact, draws)
        with peaked.without_reweighting(loop):
            return unbiased.max(), peaked.convergence(draw, exact, draws // 2).min()


@pytest.mark.parametrize(
    ("size", "head_parallel"),
    [pytest.param(2, 1, marks=pytest.mark.gpu_gate), pytest.param(4, 2, marks=pytest.mark.slow)],
)
def test_the_mean_of_many_draws_converges_only_with_the_reweighting(size, head_parallel):
    unbiased, biased = ranks.run(size, convergence, head_parallel)[0]
    assert unbiased < 1.5 and biased > 2.5


def errors(head_parallel, strategy, documents, targets):
    layout = ringflash.Ring(head_parallel=head_parallel).layout(2049, documents, strategy)
    q, k, v, dout = peaked.inputs(2049, **SHAPE)
    dout[:, :-targets] = 0
    run = partial(sharded_results, layout, q, k, v, dout, dout[..., 0].mT, causal=True)
    with peaked.however_small(), peaked.kept_shares() as kept:
        found = run(sampled_backward=0.1, seed=0)
    return peaked.errors(found, run()).max(), kept[0]


@pytest.mark.parametrize(
    ("size", "head_parallel", "strategy", "documents", "targets"),
    [
        (3, 1, "balanced", [70, 1500, 400], 2049),
        (3, 1, "contiguous", None, 64),
        (2, 1, "striped", None, 2049),
        (2, 2, "balanced", None, 2049),
        (4, 2, "zigzag", None, 64),
    ],
)
def test_the_ring_shares_one_tolerance_even_with_ranks_that_hold_no_target(
    size, head_parallel, strategy, documents, targets
):
    found, kept = zip(*ranks.run(size, errors, head_parallel, strategy, documents, targets), strict=True)
    assert max(found) <= 0.2 and max(kept) < (0.95 if targets > 64 else 0.6)


def one_token():
    layout, tensors = ringflash.Ring().layout(1), peaked.inputs(1, **SHAPE)
    with peaked.however_small():
        found = sharded_results(layout, *tensors, causal=True, sampled_backward=True)
    return torch.allclose(found["dv"], tensors[3].sum(2, keepdim=True))


def test_a_rank_may_hold_no_token():
    assert all(ranks.run(2, one_token))


def own_tolerance():
    ring = ringflash.Ring()
    layout = ring.layout(64)
    ringflash.attention(
        *map(layout.shard, peaked.inputs(64)[:3]), layout=layout, sampled_backward=bool(ring.rank)
    )


def test_ranks_that_differ_in_it_are_named():
    for outcome in ranks.outcomes(2, own_tolerance):
        assert "sampled_backward=0.02" in str(outcome)
