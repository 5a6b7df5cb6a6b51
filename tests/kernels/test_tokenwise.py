"""The kernels for norms, gates and RoPE round once: each number is within an ulp of float64's."""

import pytest
import torch
from torch.nn.functional import gelu, rms_norm, silu

from ringflash.kernels import tokenwise
from ringflash.kernels.gating import GatedNorm, Gating
from ringflash.kernels.recurrent import choice
from ringflash.kernels.rotation import Rotation
from tests.reference import DEVICE, HALF

pytestmark = pytest.mark.gpu_gate


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, HALF)


def assert_rounded_once(kernel, formula, *inputs):
    results = []
    for function, cast in ((kernel, lambda x: x), (formula, torch.Tensor.double)):
        leaves = [cast(x).detach().requires_grad_() for x in inputs]
        out = function(*leaves)
        results.append([out, *torch.autograd.grad(out, leaves, cast(random(1, *out.shape)[0]))])
    for got, want in zip(*results, strict=True):
        torch.testing.assert_close(got.double(), want, rtol=torch.finfo(HALF).eps, atol=2e-5)


CLAMPED = Gating("interleaved", limit=1.5, slope=1.702, shift=1.0)
GATINGS = [Gating(), Gating("up first", gelu=True), CLAMPED]


def test_a_gatings_formula_is_torchs_own():
    gate, up = random(2, 5, 8).double()
    torch.testing.assert_close(Gating().formula([gate, up]), silu(gate) * up)
    both = torch.cat([up, gate], 1)
    torch.testing.assert_close(GATINGS[1].formula([both]), gelu(gate, approximate="tanh") * up)


@pytest.mark.parametrize("gating", GATINGS)
@pytest.mark.parametrize("tokens", [0, 11])
def test_the_gate(gating, tokens):
    both = random(2, tokens, 600)
    both[..., :4] = torch.tensor([-300.0, 300.0, 1.5, -1.5])
    parts = [both] if gating.order == "interleaved" else both.chunk(2, -1)
    assert_rounded_once(lambda *x: tokenwise.gated(x, gating), lambda *x: gating.formula(x), *parts)


@pytest.mark.parametrize("gating", [Gating(), CLAMPED])
def test_the_gate_adds_each_rows_bias_and_multiplies_by_its_weight(gating):
    bias, experts = random(3, 640), torch.arange(11, device=DEVICE, dtype=torch.int32) % 3
    assert_rounded_once(
        lambda x, weights: tokenwise.gated([x], gating, tokenwise.ExpertRows(weights, bias, experts)),
        lambda x, weights: gating.formula([x + bias[experts]]) * weights[:, None],
        random(11, 640),
        random(11),
    )


@pytest.mark.parametrize("gating", GATINGS)
@pytest.mark.parametrize(("tokens", "width"), [(0, 300), (11, 301), (70, 512)])
def test_the_gates_backward_in_place_leaves_the_gradients_and_the_result(gating, tokens, width):
    both, dout = random(tokens, 2 * width), random(tokens, width)
    out = gating.formula([exact := both.double().requires_grad_()])
    want = torch.cat([*torch.autograd.grad(out, exact, dout.double()), out], 1)
    tokenwise.gated_backward_([both], gating, dout)
    got = torch.cat([both, dout], 1).double()
    torch.testing.assert_close(got, want, rtol=torch.finfo(HALF).eps, atol=2e-5)


def test_tokens_go_to_their_places_and_are_summed_from_them():
    places = torch.randperm(15, generator=torch.Generator().manual_seed(0)).view(5, 3).to(DEVICE)
    places, x, rows = places.where(places < 12, -1), random(5, 600), random(15, 600)
    is_here = places >= 0
    assert torch.equal(tokenwise.to_experts(x, places)[places[is_here]], x[is_here.nonzero()[:, 0]])
    rows[12:] = torch.nan
    want = rows.double()[places].where(is_here[..., None], 0).sum(1)
    torch.testing.assert_close(
        tokenwise.from_experts(rows, places).double(), want, rtol=torch.finfo(HALF).eps, atol=2e-5
    )


@pytest.mark.parametrize(("shape", "offset"), [((3, 150, 40), 0), ((1, 7, 5000), 1), ((0, 40), 0)])
def test_the_norm(shape, offset):
    def formula(x, weight):
        return rms_norm(x, weight.shape, weight + offset, 0.1)

    x = random(*shape[:-1], 2 * shape[-1])[..., : shape[-1]]
    assert_rounded_once(lambda *args: tokenwise.rms_norm(*args, 0.1, offset), formula, x, random(shape[-1]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "form"),
    [(128, GatedNorm(128)), (128, GatedNorm(128, sigmoid=True)), (768, GatedNorm(384, gate_is_first=True))],
)
def test_flas_gated_norm(width, form):
    x, gate = random(2, 3, 101, width)
    kernel = choice.gated_norm_kernel(x, form)
    assert_rounded_once(
        lambda *args: kernel(*args, 0.1, form), lambda *args: form.formula(*args, 0.1), x, gate, random(width)
    )


@pytest.mark.parametrize(
    ("dim", "rotation", "rows"),
    [
        (64, Rotation(32, 32), 1),
        (80, Rotation(12, 12), 2),
        (24, Rotation(12, 0), 2),
        (64, Rotation(32, 0, reads_neighbours=True), 1),
        (40, Rotation(12, 0, reads_neighbours=True, writes_neighbours=True), 2),
    ],
)
def test_the_rotation(dim, rotation, rows):
    cos, sin = random(2, rows, 19, rotation.half + rotation.second)
    assert_rounded_once(
        lambda x: tokenwise.rotated(x, cos, sin, rotation, HALF),
        lambda x: rotation.formula(x, cos.double(), sin.double()),
        random(2, 3, 19, dim).transpose(1, 2),
    )
