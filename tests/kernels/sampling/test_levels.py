"""A sampled backward pass is unbiased, and its error stays near the tolerance."""

from functools import partial

import pytest
import torch

from ringflash.kernels import local
from ringflash.kernels.sampling import levels, record
from ringflash.kernels.sampling.importance import CODE_OF_ONE, CODES
from tests import reference
from tests.kernels.sampling import peaked
from tests.reference import DEVICE, GPU, HALF

pytestmark = pytest.mark.usefixtures("however_small")


def sample(*tensors, tolerance=0.02, draws=1, **options):
    """The root mean square errors of dQ, dK and dV, and the share of the tiles that was kept."""
    run = partial(peaked.results, *tensors, **options)
    with peaked.kept_shares() as kept:
        exact, found = run(), [run(sampled_backward=tolerance, seed=seed) for seed in range(draws)]
    return torch.stack([peaked.errors(x, exact) for x in found]).square().mean(0).sqrt(), kept[0]


@pytest.mark.gpu_gate
def test_the_mean_of_many_draws_converges_to_the_exact_gradient_only_with_the_reweighting():
    tokens, dim, dtype, draws = (8192, 128, HALF, 400) if GPU else (1280, 32, torch.float32, 50)
    tensors = peaked.inputs(tokens, dims=(dim, dim), dtype=dtype)
    draw, exact = partial(peaked.results, *tensors, sampled_backward=0.3), peaked.results(*tensors)
    assert peaked.convergence(draw, exact, draws).max() < 1.5
    with peaked.without_reweighting(local):
        assert peaked.convergence(draw, exact, draws // 2).min() > 2.5


@pytest.mark.parametrize("tokens", [8192, 32768, 131072] if GPU else [8192])
def test_flat_attention_keeps_nearly_every_tile(tokens):
    shape = {"heads": (4, 2), "dims": (128, 128)} if GPU else {"heads": (1, 1), "dims": (16, 16)}
    errors, kept = sample(*reference.inputs(tokens, **shape))
    print(f"{tokens} random tokens: kept {kept:.1%}, errors {errors}")
    assert errors.max() <= 0.04 and kept > 0.95


@pytest.mark.parametrize("tolerance", [0.02, 0.1])
@pytest.mark.parametrize("way", ["plain", "common key", "small keys", "packed", "pooled", "tiny dout"])
def test_peaked_attention_skips_tiles_within_the_tolerance(way, tolerance, monkeypatch):
    q, k, v, dout = peaked.inputs(2048, heads=(2, 2))
    if way == "common key":  # It changes no weight, and cancels in dQ only if every tile is summed.
        k[..., 16:] += 6.0
    if way == "small keys":  # The same weights, and a head whose dQ is negligible but whose dK is not.
        q[:, :, 1], k[:, :, 1] = q[:, :, 1] * 100, k[:, :, 1] / 100
    if way == "pooled":  # As past 256K tokens, three tiles share a byte.
        monkeypatch.setattr("ringflash.ops.attention.record_size", lambda *_: 2 * 32 * 6)
    options = {"documents": [70, 1900]} if way == "packed" else {}
    errors, kept = sample(
        q, k, v, dout * (1e-12 if way == "tiny dout" else 1), tolerance=tolerance, **options
    )
    assert errors.max() <= 2 * tolerance and kept < (0.8 if tolerance > 0.02 else 1)


@pytest.mark.parametrize(("tokens", "targets"), [(2048, 64), (2049, 64), (2049, 1), (2030, 3)])
def test_a_prompt_without_targets_costs_little_and_a_lone_target_stays_within_the_tolerance(tokens, targets):
    q, k, v, dout = peaked.inputs(tokens)
    dout[:, :-targets] = 0
    errors, kept = sample(q, k, v, dout, draws=4)
    assert errors.max() <= 0.04 and kept < 0.4


def test_a_gradient_through_the_lse_alone_counts():
    q, k, v, dout = peaked.inputs(2048)
    errors, kept = sample(q, k, v, 0 * dout, dout[..., 0].mT, tolerance=0.05)
    assert errors[:2].max() <= 0.1 and kept < 0.9


@pytest.mark.parametrize("fault", [torch.inf, torch.nan])
def test_a_fault_in_dout_reaches_the_gradients(fault):
    q, k, v, dout = peaked.inputs(1024)
    dout[0, 700, 0, 0] = fault
    found = peaked.results(q, k, v, dout, sampled_backward=0.3)
    assert not any(found[name].isfinite().all() for name in peaked.GRADIENTS)


def test_ranks_with_slack_in_a_step_keep_more_tiles_so_that_the_busiest_keeps_fewer():
    codes = torch.arange(CODES, device=DEVICE)
    near, far = (((CODE_OF_ONE - codes - n).abs() < 40) * 10.0 for n in (80, 110))
    counts = torch.stack([torch.stack([near, far]), torch.stack([far, near])]).double()  # (rank, step, code)
    chances, variances = levels._outcomes(DEVICE)[:, 0]
    chosen = [levels._thresholds(counts, 0.02, rank)[0] for rank in range(2)]
    work, variance = (
        torch.stack([(counts[rank] * x[:, chosen[rank]].T).sum(1) for rank in range(2)])
        for x in (chances, variances)
    )
    assert variance.sum() <= 0.02**2 and (work.amin(0) > 0.9 * work.amax(0)).all()
    common, _ = levels._thresholds(counts.sum(0, keepdim=True), 0.02, 0)
    assert work.max() < near.double() @ chances[:, common[0]]


@pytest.mark.parametrize("ranks", [1, 8, 64])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("tokens", [2**15, 2**17, 2**20])
def test_the_record_is_at_most_a_quarter_of_the_output(tokens, dim, ranks):
    q = torch.empty(1, tokens // ranks, 8, dim, dtype=torch.bfloat16, device="meta")
    size = record.record_size(q, q, ranks)
    assert size <= q.nbytes / 4
    table = record.Table(torch.empty(size, dtype=torch.uint8, device="meta"), q, [tokens // ranks] * ranks)
    assert table.read().shape == (1, 8, tokens // ranks // 64, tokens // 128)
    assert table._pool == 1 or tokens > 2**17
