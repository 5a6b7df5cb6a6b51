"""`scaled_dot_product_attention` equals PyTorch's, and runs here whenever it can."""

import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention

from ringflash.compat import scaled_dot_product_attention, sdpa
from tests.reference import DEVICE

I, J = torch.arange(30, device=DEVICE)[:, None], torch.arange(30, device=DEVICE)
CAUSAL = J <= I
LEFT_PADDED = CAUSAL & (torch.tensor([0, 12], device=DEVICE).view(2, 1, 1, 1) <= J)
USUAL = (2, 4, 30, 16)


def additive(seen, penalty=-math.inf):
    return torch.where(seen, 0.0, penalty)


def runs_here(monkeypatch, q_shape=USUAL, k_shape=USUAL, dtype=torch.float32, **options):
    """Checks the output and the gradients against PyTorch's, and says who computed them."""
    handed_on = []

    def spy(*arguments, **keywords):
        handed_on.append(arguments)
        return pytorch_attention(*arguments, **keywords)

    monkeypatch.setattr(sdpa, "pytorch_attention", spy)
    torch.manual_seed(0)
    shapes = q_shape, k_shape, (*k_shape[:-1], 24)
    inputs = [torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True) for shape in shapes]
    with sdpa_kernel(SDPBackend.MATH):
        outs = [attend(*inputs, **options) for attend in (scaled_dot_product_attention, pytorch_attention)]
        dout = torch.randn_like(outs[1])
        ours, theirs = ([out, *torch.autograd.grad(out, inputs, dout)] for out in outs)
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-5)
    return not handed_on


@pytest.mark.parametrize("keys", [7, 30, 50])
def test_is_causal_starts_at_the_top_left(monkeypatch, keys):
    assert runs_here(monkeypatch, k_shape=(2, 2, keys, 16), is_causal=True, enable_gqa=True, scale=0.4)


@pytest.mark.parametrize(
    ("q_shape", "k_shape", "here"),
    [
        ((4, 30, 16), (4, 9, 16), True),
        ((2, 3, 4, 30, 16), (2, 3, 4, 9, 16), True),
        (USUAL, (2, 1, 9, 16), True),
        (USUAL, (1, 4, 9, 16), False),
        ((30, 16), (9, 16), False),
        ((2, 4, 0, 16), USUAL, False),
    ],
)
def test_any_batch_dimensions_match(monkeypatch, q_shape, k_shape, here):
    assert runs_here(monkeypatch, q_shape, k_shape) == here


SPAN_MASKS = {
    "window": CAUSAL & (I - J < 5),
    "documents": CAUSAL & (I // 11 == J // 11),
    "left padding, with empty rows": LEFT_PADDED,
    "expanded over heads": LEFT_PADDED.expand(2, 4, 30, 30),
    "keys alone": LEFT_PADDED[:, :, -1:],
    "queries alone": I < 20,
    "minus infinity": additive(LEFT_PADDED),
    "the lowest float": additive(CAUSAL, torch.finfo(torch.float32).min),
}
OTHER_MASKS = {
    "every other key": (I + J) % 2 == 0,
    "spans that shrink": I + J < 30,
    "a window a head": (I - J).abs() <= torch.arange(4, device=DEVICE).view(4, 1, 1),
    "a bias": -0.1 * (I - J).abs(),
    "a mild penalty": additive(CAUSAL, -5.0),
    "rows of only the lowest float": additive(LEFT_PADDED, torch.finfo(torch.float32).min),
    "a learnt mask": additive(CAUSAL).requires_grad_(),
    "a subclass": causal_lower_right(30, 30),
}


@pytest.mark.parametrize("name", [*SPAN_MASKS, *OTHER_MASKS])
def test_span_masks_run_here_and_others_in_pytorch(monkeypatch, name):
    assert runs_here(monkeypatch, attn_mask=(SPAN_MASKS | OTHER_MASKS)[name]) == (name in SPAN_MASKS)


def test_float64_goes_to_pytorch(monkeypatch):
    assert not runs_here(monkeypatch, dtype=torch.float64)


def test_what_pytorch_refuses_is_refused():
    q = torch.zeros(USUAL, device=DEVICE)
    for k, options in ((q[:, :2], {}), (q, {"attn_mask": CAUSAL[:7]}), (q, {"attn_mask": CAUSAL.int()})):
        with pytest.raises(RuntimeError):
            scaled_dot_product_attention(q, k, k, **options)


def test_it_can_stand_in_for_pytorchs_in_compiled_code(monkeypatch):
    q = torch.randn(USUAL, device=DEVICE)
    expected = pytorch_attention(q, q, q, CAUSAL)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", scaled_dot_product_attention)
    torch.testing.assert_close(scaled_dot_product_attention(q, q, q, CAUSAL), expected)
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(q, q, q, is_causal=True), expected)
