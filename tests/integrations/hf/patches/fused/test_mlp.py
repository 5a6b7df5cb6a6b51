"""An MLP of plain linear layers reuses its activations' memory, and any other calls its projections.

The models are float32, so that a wrong gradient shows.
"""

from unittest.mock import patch

import pytest
import torch
from torch import nn

from ringflash.integrations import hf
from ringflash.integrations.hf.patches.fused import conditions
from ringflash.kernels import tokenwise
from ringflash.ops.memory.activation_checkpoint import ActivationCheckpoint
from tests import ranks
from tests.integrations import test_engines
from tests.integrations.hf.models import assert_same, build, documents, gradients, on_device
from tests.integrations.hf.test_enabling import expected, flattened, step
from tests.ops.memory.peak import Allocations
from tests.reference import DEVICE, GPU, HALF

TEXTS = documents(9, 5)


def counting():
    return patch.object(tokenwise, "gated_backward_", wraps=tokenwise.gated_backward_)


@pytest.fixture
def in_place(in_float32):
    with counting() as kernel:
        yield kernel


def first_mlp(model):
    return model.model.layers[0].mlp


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["llama", "phi3", "gemma3_text"])
def test_two_backward_passes_both_give_stocks_gradients(in_place, family, checkpointing):
    model, want = hf.enable(build(family), checkpointing=checkpointing), expected(build(family), TEXTS)
    loss = model(**on_device(flattened(TEXTS))).loss
    for retain_graph in (True, False):
        model.zero_grad()
        loss.backward(retain_graph=retain_graph)
        assert_same({"loss": loss.detach().cpu(), **gradients(model)}, want)
    assert in_place.call_count == 4


@pytest.mark.parametrize("frozen", ["gate_proj", "down_proj", "proj"])
def test_frozen_projections_leave_the_other_gradients_as_they_are(in_place, frozen):
    model, stock = hf.enable(build()), build()
    for name, x in (*model.named_parameters(), *stock.named_parameters()):
        x.requires_grad_(frozen not in name)
    assert_same(step(model, flattened(TEXTS)), expected(stock, TEXTS))
    assert in_place.call_count == 2


def test_the_input_may_be_strided_and_frozen_and_the_result_changed_in_place(in_place):
    x, models = torch.randn(5, 2, 32, device=DEVICE).transpose(0, 1), (hf.enable(build()), build())
    for model in models:
        first_mlp(model)(x).mul_(x).sum().backward()
    assert_same(*map(gradients, models))
    assert in_place.call_count == 1


@pytest.mark.parametrize("dtype", [HALF, torch.float32])
def test_under_autocast_weights_that_need_a_cast_stay_with_their_projections(in_place, dtype):
    mlp = first_mlp(hf.enable(build().to(dtype)))
    with torch.autocast(DEVICE.type, HALF):
        out = mlp(torch.randn(1, 5, 32, device=DEVICE, dtype=dtype))
    out.sum().backward()
    assert (out.dtype, in_place.called) == (HALF, dtype == HALF)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("name", ["gate_proj", "down_proj"])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.register_forward_hook(lambda module, args, out: out / 2),
        lambda x: x.register_full_backward_hook(lambda module, dx, dout: (dx[0] / 2,)),
        lambda x: setattr(x, "forward", lambda y: 2 * nn.Linear.forward(x, y)),
        lambda x: setattr(x, "__class__", Doubled),
        lambda x: setattr(x, "bias", nn.Parameter(x.weight.new_ones(x.out_features))),
    ],
    ids=["hook", "backward hook", "forward", "class", "bias"],
)
def test_a_changed_projection_is_called(in_place, change, name):
    model, stock = hf.enable(build()), build()
    model(**on_device(flattened(TEXTS)))
    for changed in (model, stock):
        change(getattr(first_mlp(changed), name))
    assert_same(step(model, flattened(TEXTS)), expected(stock, TEXTS))
    assert in_place.call_count == 1


def test_a_hook_may_be_removed_before_a_checkpoint_recomputes(in_place):
    model, want = hf.enable(build(), checkpointing=True), expected(build(), TEXTS)
    with first_mlp(model).up_proj.register_forward_hook(lambda *_: None):
        loss = model(**on_device(flattened(TEXTS))).loss
    loss.backward()
    assert_same({"loss": loss.detach().cpu(), **gradients(model)}, want)
    step(model, flattened(TEXTS))
    assert in_place.call_count == 1 + 2


def test_two_wide_tensors_are_kept_and_three_live_at_once(in_float32, monkeypatch):
    if not GPU:  # Triton's interpreter holds a launch's arguments until the next garbage collection.
        monkeypatch.setattr("ringflash.kernels.tokenwise.gate._launch", lambda *_: None)
    mlp = first_mlp(hf.enable(build(hidden_size=8, intermediate_size=256)))
    x, wide = torch.randn(1, 256, 8, device=DEVICE, requires_grad=True), 256 * 256 * 4
    mlp(x[:, :1])
    with Allocations() as memory:
        out = mlp(x)
        assert memory.live // wide == 2
        out.sum().backward()
    assert memory.peak // wide == 3


def test_a_checkpoint_recomputes_neither_the_product_nor_the_last_matmul(in_place):
    mlp, x = first_mlp(hf.enable(build())), torch.randn(1, 5, 32, device=DEVICE, requires_grad=True)
    out = ActivationCheckpoint()(mlp, x)
    with patch.object(tokenwise, "gated", side_effect=AssertionError):
        out.sum().backward()
    assert in_place.call_count == 1


def trained(kind, options):
    with counting() as kernel, patch.object(conditions, "has_kernels", lambda *_: True):
        return test_engines.trained(kind, 2, 1, (TEXTS, TEXTS), options), kernel.called


@pytest.mark.parametrize("tiled_mlp", [False, True])
@pytest.mark.parametrize("kind", ["fsdp", "ddp", "zero2", "zero3"])
def test_every_engine_updates_as_one_process_and_zero3_calls_the_projections(kind, tiled_mlp):
    if "zero" in kind:
        pytest.importorskip("deepspeed")
    got, is_in_place = ranks.run(2, trained, kind, {"checkpointing": True, "tiled_mlp": tiled_mlp})[0]
    test_engines.assert_follows(got, (TEXTS, TEXTS))
    assert is_in_place == (kind != "zero3")
