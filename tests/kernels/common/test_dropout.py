"""Dropout's mask: what it depends on, and its statistics."""

from functools import partial

import pytest
import torch

import ringflash
from tests.calls import kept_weights
from tests.reference import BACKENDS, DEVICE, HALF, assert_matches, differentiate, inputs, visible


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_back_end_drops_the_same_weights_in_both_passes(backend):
    q = torch.zeros(2, 128, 2, 128, device=DEVICE, dtype=HALF)
    identity = torch.eye(128, device=DEVICE, dtype=HALF)[None, :, None].repeat(2, 1, 2, 1)
    v = identity.clone().requires_grad_()
    out = ringflash.attention(q, q, v, dropout=0.3, seed=0, backend=backend)
    out.backward(identity)
    kept = kept_weights(2, 2, 128, 128, 0.3, seed=0) > 0
    assert torch.equal(out.transpose(1, 2) > 0, kept)
    assert torch.equal(v.grad.permute(0, 2, 3, 1) > 0, kept)
    assert out.max().item() == pytest.approx(1 / 128 / 0.7, rel=0.01)


def standard_scores(dropout, seed):
    """The mask, scaled to mean 0 and variance 1."""
    dropped = (kept_weights(2, 2, 512, 512, dropout, seed) == 0).double()
    return (dropped - dropout) / (dropout * (1 - dropout)) ** 0.5


@pytest.mark.parametrize("dropout", [0.01, 0.1, 0.5, 0.9])
def test_weights_are_dropped_at_the_rate_and_independently(dropout):
    z, other_seed = standard_scores(dropout, 0), standard_scores(dropout, 1)
    corners = z * z.roll(1, 2) * z.roll(1, 3) * z.roll((1, 1), (2, 3))
    shifted = [z * z.roll(by, dim) for dim in (2, 3) for by in (1, 2, 64)]
    for terms in (z, z * other_seed, z[0] * z[1], z[:, 0] * z[:, 1], z * z.mT.triu(1), corners, *shifted):
        assert abs(terms.mean()) * terms.numel() ** 0.5 < 4.5
    for dim in (2, 3):  # Rows and columns vary as much as independent draws would, and no more.
        assert (z.sum(dim) / 512**0.5).var().item() == pytest.approx(1, abs=0.15)


def test_no_two_rows_drop_alike():
    z = standard_scores(0.5, 0)[0, 0]
    assert ((z @ z.T).triu(1).abs() / 512**0.5).max() < 6


def test_without_a_seed_it_follows_torchs_generator():
    q, k, v, _ = inputs(20)
    torch.manual_seed(1)
    first, second = (ringflash.attention(q, k, v, dropout=0.5) for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(ringflash.attention(q, k, v, dropout=0.5), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_query_with_one_key_gets_no_gradient(backend):
    """With the factor rounded into the output that backward reads, this would be rounding noise."""
    tensors = inputs(200, dims=(128, 128))
    attend = partial(ringflash.attention, window=1, dropout=0.3, seed=0, return_lse=True, backend=backend)
    results = differentiate(attend, *tensors)
    assert results["dv"].abs().max() > 1 and results["dq"].abs().max() < 1e-4


def test_the_factor_does_not_round_dout():
    """A sink has most of the weight, and in some heads dout . v nearly cancels. That magnifies a rounding."""
    tensors = inputs(1, heads=(512, 512), dims=(128, 128), dtype=torch.bfloat16)
    sinks, kept = torch.full((512,), 3.0, device=DEVICE), kept_weights(1, 512, 1, 1, 0.3, seed=0)
    attend = partial(ringflash.attention, dropout=0.3, seed=0, return_lse=True)
    results = differentiate(attend, *tensors, sinks=sinks)
    assert_matches(results, *tensors, visible(1), sinks=sinks, kept=kept)
