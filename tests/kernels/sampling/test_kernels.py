"""The kernels' part in a sampled backward pass: recording the shares, and computing the tiles drawn."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from torch.nn.functional import pad

import ringflash
from ringflash.kernels import local
from ringflash.kernels.contract import SKIPPED
from ringflash.kernels.sampling import record
from ringflash.ops import autograd
from tests import calls, reference
from tests.kernels.sampling import peaked
from tests.reference import BACKENDS, DEVICE, GPU, HALF, HOPPER

pytestmark = pytest.mark.usefixtures("however_small")

OPTIONS = ("softcap", "alibi", "sinks", "dropout")
# Between them, these run each of hopper's backward loops, and every option.
KINDS = [
    pytest.param(((128, 128), HALF, ()), marks=[pytest.mark.gpu_gate, pytest.mark.slow]),
    ((64, 64), HALF, OPTIONS),
    pytest.param(((24, 40), torch.float32, ("alibi",)), marks=pytest.mark.slow),
    *[((256, 256), HALF, ()), ((192, 128), HALF, ()), ((328, 400), torch.float16, OPTIONS)] * GPU,
]


@contextmanager
def random_levels(seed):
    """Half of the tiles are skipped, and the others count 1, 2 or 4 times. Yields a list for the levels."""
    drawn = []

    def draw(inputs, sums, params, lengths, peers):
        if inputs.record is None:  # Some queries see no key, so the call stays exact.
            return [None]
        shape = record.Table(inputs.record, inputs.q, lengths).read().shape
        levels = torch.randint(6, shape, generator=torch.Generator().manual_seed(seed))
        drawn.append(levels.masked_fill(levels > 2, SKIPPED).to(DEVICE, torch.uint8))
        return drawn[-1:]

    with patch.object(local, "draw_levels", draw):
        yield drawn


def first_output_throughout():
    """Later calls get the first one's output. If few rows are drawn, its rounding can outweigh their dQ."""
    outputs = []

    def swap(forward_pass, call):
        out, *rest = forward_pass(call)
        outputs.append(out.detach())
        return [outputs[0].to(out.dtype, copy=True), *rest]

    return autograd.intercept(swap)


def recorded_shares(q, k, v, **options):
    """The share that forward recorded for each tile, as (batch, heads, tiles of queries, tiles of keys)."""
    records = []

    def keep(forward_pass, call):
        results = forward_pass(call)
        records.append(results[-1])
        return results

    with autograd.intercept(keep):
        ringflash.attention(q, k, v, sampled_backward=True, **options)
    codes = record.Table(records[0], q, [k.shape[1]]).read().float()
    return torch.where(codes > 0, ((codes - record.WHOLE_CODE) / record.CODES_PER_OCTAVE).exp2(), 0)


def test_eager_counts_each_tile_as_often_as_its_level_says():
    q, k, v, dout = reference.inputs(300, heads=(2, 2), dims=(16, 16), dtype=torch.float32)
    with random_levels(0) as drawn:
        found = peaked.results(q, k, v, dout, sampled_backward=True, backend="eager")
    factors = torch.where(drawn[0] == SKIPPED, 0, 2.0 ** drawn[0].double())
    factors = factors.repeat_interleave(64, 2).repeat_interleave(128, 3)[..., :300, :300]
    q, k, v, dout = (x.transpose(1, 2).double() for x in (q, k, v, dout))
    p = (q @ k.mT / 4).masked_fill(~reference.visible(300, causal=True).to(DEVICE), -torch.inf).softmax(3)
    ds = factors * p * (dout @ v.mT - (dout * (p @ v)).sum(3, keepdim=True)) / 4
    expected = {"dq": ds @ k, "dk": ds.mT @ q, "dv": (factors * p).mT @ dout}
    assert peaked.errors(found, {name: x.transpose(1, 2) for name, x in expected.items()}).max() < 1e-5


@pytest.mark.parametrize("kind", KINDS, ids=calls.kind_name)
@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_any_call_keeps_its_output_and_computes_the_tiles_that_eager_does(backend, kind):
    if not calls.takes(backend, kind):
        pytest.skip("hopper does not take float32")

    def run(*tensors, **options):
        exact = peaked.results(*tensors, **options)
        with random_levels(1), first_output_throughout():
            found = peaked.results(*tensors, **options, sampled_backward=True)
            widened = (None if x is None else x.float() for x in tensors)
            expected = peaked.results(*widened, **options | {"backend": "eager"}, sampled_backward=True)
        assert torch.equal(found["out"], exact["out"]) and torch.equal(found["lse"], exact["lse"])
        for name in peaked.GRADIENTS:  # A wrong tile is off by its whole size, and rounding by under 1%.
            error, size = (x.float().norm(dim=(1, 3)) for x in (found[name] - expected[name], expected[name]))
            assert (error <= 0.02 * size + 0.05).all(), name
        return exact

    @settings(max_examples=25 if GPU else 2)
    @given(calls.calls(kind, 1500 if GPU else 280))
    def check(call):
        calls.check(call, backend, run)

    check()


@pytest.mark.parametrize("backend", [pytest.param(name, marks=pytest.mark.gpu_gate) for name in BACKENDS])
def test_forward_records_each_tiles_share_of_the_weight_so_far(backend):
    q, k, v, _ = peaked.inputs(600, dims=(128, 128), dtype=HALF)
    found = recorded_shares(q, k, v, causal=True, backend=backend)
    scores = q.transpose(1, 2).double() @ k.transpose(1, 2).double().mT * 128**-0.5
    weights = scores.masked_fill(~reference.visible(600, causal=True).to(DEVICE), -torch.inf).softmax(3)
    tiles = pad(weights, (0, 40, 0, 40)).unflatten(3, (5, 128)).sum(4)
    shares = (tiles / tiles.flip(3).cumsum(3).flip(3)).nan_to_num()
    expected = shares.unflatten(2, (10, 4, 16)).square().mean(4).sqrt().mean(3).float()
    torch.testing.assert_close(found, expected, rtol=0.09, atol=1e-6)  # A code is rounded down by up to 8.3%.


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_document_that_starts_within_a_tile_marks_the_tiles_that_hold_its_weight(backend):
    q, k, v, _ = reference.inputs(640, heads=(1, 1), dims=(64, 64))
    q[:, 576:], k[:, 250] = 1.0, 3.0  # The last queries put all their weight on a key late in tile 1.
    found = recorded_shares(q, k, v, causal=True, documents=[70, 570], backend=backend)[0, 0]
    assert found[9, 1] > 0.6 and found[1, 2:].max() == 0


@pytest.mark.gpu
@pytest.mark.skipif(not HOPPER, reason="needs hopper")
@pytest.mark.parametrize("way", ["fp8", "overflow", "pairs of heads"])
def test_hoppers_other_paths_stay_within_the_tolerance(way):
    heads = (32, 8) if way == "pairs of heads" else (4, 2)
    q, k, v, dout = peaked.inputs(8192, heads=heads, dims=(128, 128), dtype=HALF)
    if way == "overflow":  # A late key's score is too high for the frozen maximum, so forward runs twice.
        q[:, 4096:4200, :, 20], k[:, 100, :, 20] = 40.0, 40.0
    run = partial(peaked.results, q, k, v, dout, precision="fp8" if way == "fp8" else None)
    with peaked.kept_shares() as kept:
        found, exact = run(sampled_backward=0.05), run()
    assert torch.equal(found["out"], exact["out"]) and kept[0] < 0.9
    assert peaked.errors(found, exact).max() < 0.1
