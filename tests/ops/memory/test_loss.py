import pytest
import torch
from torch.nn.functional import cross_entropy, linear

from ringflash.ops.memory import loss, softmax
from ringflash.ops.memory.loss import IGNORED, Head, summed_loss, target_log_probs
from tests.ops.memory.peak import Allocations
from tests.reference import DEVICE, HALF


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(loss, "TILE_BYTES", 20_000)
    monkeypatch.setattr(loss, "_SLAB", 40)


def problem(tokens=70, *, vocabulary=101, width=16, share=0.9, dtype=torch.float32, device=DEVICE):
    """Hidden states, a head's weight and bias, and targets at `share` of the tokens."""
    torch.manual_seed(0)
    leaves = [torch.randn(2, tokens, width), torch.randn(vocabulary, width) / 2, torch.randn(vocabulary)]
    targets = torch.randint(vocabulary, (2, tokens)).masked_fill(torch.rand(2, tokens) >= share, IGNORED)
    return [x.to(device, dtype).requires_grad_() for x in leaves], targets.to(device)


def whole_log_probs(hidden, targets, head):
    logits = linear(hidden, head.weight, head.bias)
    if head.softcap:
        logits = head.softcap * torch.tanh(logits / head.softcap)
    exact = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return -cross_entropy(exact.mT, targets, reduction="none")


def whole_loss(hidden, targets, head):
    return -whole_log_probs(hidden, targets, head).sum()


def results(function, leaves, targets, softcap=None):
    hidden, weight, bias = leaves
    value = function(hidden, targets, Head(weight, bias, softcap))
    upstream = torch.linspace(0.3, 2, value.numel(), device=value.device).view_as(value)
    return [value, *torch.autograd.grad(value, leaves, upstream.to(value.dtype))]


PAIRS = [(summed_loss, whole_loss), (target_log_probs, whole_log_probs)]


@pytest.mark.parametrize("share", [1.0, 0.9, 0.2, 0.0])
@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize(("tiled", "whole"), PAIRS)
def test_tiles_give_the_values_and_gradients_of_whole_logits(small_tiles, tiled, whole, softcap, share):
    leaves, targets = problem(share=share)
    torch.testing.assert_close(
        results(tiled, leaves, targets, softcap),
        results(whole, leaves, targets, softcap),
        rtol=1e-4,
        atol=1e-5,
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("tiled", "whole"), PAIRS)
def test_many_half_precision_tiles_round_no_worse_than_whole_logits(small_tiles, tiled, whole, dtype):
    leaves, targets = problem(2000, dtype=dtype)
    exact = results(whole, [x.detach().double().requires_grad_() for x in leaves], targets)
    ours, usual = results(tiled, leaves, targets), results(whole, leaves, targets)
    for got, rounded, want in zip(ours, usual, exact, strict=True):
        assert got.dtype == rounded.dtype
        assert (got - want).norm() <= 2 * (rounded - want).norm() + 1e-4 * want.norm()


def test_autocast_computes_in_its_dtype_and_returns_float32_gradients():
    leaves, targets = problem()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        ours = results(summed_loss, leaves, targets)
    for got, want in zip(ours, results(whole_loss, leaves, targets), strict=True):
        assert got.dtype == torch.float32
        assert 0 < (got - want).norm() < 0.02 * want.norm()


def test_a_frozen_head_gets_no_gradient_buffer():
    (hidden, weight, _), targets = problem(4, vocabulary=5000, width=256)
    with Allocations() as memory:
        summed_loss(hidden, targets, Head(weight.detach())).backward()
    assert memory.peak < weight.nbytes / 2
    torch.testing.assert_close(
        hidden.grad, torch.autograd.grad(whole_loss(hidden, targets, Head(weight)), hidden)[0]
    )


def test_backward_can_run_twice():
    (hidden, weight, _), targets = problem()
    value = summed_loss(hidden, targets, Head(weight))
    first = torch.autograd.grad(value, weight, retain_graph=True)[0].clone()
    torch.testing.assert_close(torch.autograd.grad(3 * value, weight)[0], 3 * first)


@pytest.mark.parametrize("label", [101, -1])
def test_a_label_outside_the_vocabulary_is_named(label):
    (hidden, weight, _), targets = problem()
    targets[1, 5] = label
    with pytest.raises(ValueError, match=f"label {label} is outside the vocabulary of 101"):
        summed_loss(hidden, targets, Head(weight))


def test_labels_of_another_shape_are_refused():
    (hidden, weight, _), targets = problem()
    with pytest.raises(ValueError, match=r"one integer per token, shape \(2, 70\)"):
        summed_loss(hidden, targets[:, 1:], Head(weight))


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("dtype", [HALF, torch.float32])
@pytest.mark.gpu_gate
def test_the_kernel_equals_plain_pytorch(dtype, softcap):
    kernel = pytest.importorskip("ringflash.kernels.softmax")
    torch.manual_seed(0)
    logits = (4 * torch.randn(4, kernel.BLOCK + 77)).to(dtype)
    targets, upstream = torch.tensor([0, IGNORED, kernel.BLOCK + 76, 9]), torch.tensor([1.0, 2.0, -3.0, 0.5])
    gradient = logits.double()
    picked = softmax.pick(gradient, targets, softcap, upstream.double())

    ours, targets, upstream = (x.to(DEVICE, copy=True) for x in (logits, targets, upstream))
    torch.testing.assert_close(kernel.pick_fused(ours, targets, softcap, None).cpu(), picked.float())
    assert torch.equal(ours.cpu(), logits)
    torch.testing.assert_close(kernel.pick_fused(ours, targets, softcap, upstream).cpu(), picked.float())
    torch.testing.assert_close(ours.cpu(), gradient.to(dtype))


def test_the_logits_are_never_whole(monkeypatch):
    monkeypatch.setattr(loss, "TILE_BYTES", 1 << 20)
    (hidden, weight, _), targets = problem(1024, vocabulary=2048)
    with Allocations() as memory:
        summed_loss(hidden, targets, Head(weight)).backward()
    assert memory.peak < 2 << 20  # The logits take 16 MiB.


@pytest.mark.slow
def test_a_vocabulary_of_152064_takes_under_3_gib():
    """Whole logits in fp32 would take 9.3 GiB on a GPU, and 3.5 GiB on CPU."""
    tokens, width, dtype = (
        (8192, 1024, torch.bfloat16) if DEVICE.type == "cuda" else (3072, 16, torch.float32)
    )
    (hidden, weight, _), targets = problem(tokens, vocabulary=152_064, width=width, share=1.0, dtype=dtype)
    with Allocations() as memory:
        value = summed_loss(hidden, targets, Head(weight))
        value.backward()
    assert memory.peak < 3 << 30
    with torch.no_grad():
        parts = zip(hidden.flatten(0, 1).split(256), targets.flatten().split(256), strict=True)
        expected = sum(cross_entropy(linear(x, weight).float(), y, reduction="sum").item() for x, y in parts)
    assert value.item() == pytest.approx(expected, rel=1e-5)
