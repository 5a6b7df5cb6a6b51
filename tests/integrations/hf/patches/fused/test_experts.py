"""Experts run on two grouped matmuls and get the gradients of Transformers' own loop over experts.

The models are float32, so that a wrong gradient shows.
"""

from unittest.mock import patch

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers.integrations import moe

import ringflash
from ringflash.integrations import hf
from ringflash.integrations.hf import internals
from ringflash.integrations.hf.patches.fused import conditions, grouped
from ringflash.kernels import tokenwise
from ringflash.ops.memory.activation_checkpoint import ActivationCheckpoint
from tests import ranks
from tests.integrations import test_engines
from tests.integrations.hf.models import assert_same, build, documents, gradients, stock_loss
from tests.integrations.hf.test_enabling import expected, flattened, step, through_a_file
from tests.ops.memory.peak import Allocations
from tests.reference import DEVICE, GPU, HALF

TEXTS = documents(9, 5)
pytestmark = pytest.mark.usefixtures("in_float32")


def pair(family="mixtral", **changes):
    """A model with Transformers' default experts, and the same with its loop over them."""
    changes = {
        "num_hidden_layers": 1,
        **({"layer_types": ["full_attention"]} if family == "gpt_oss" else {}),
        **changes,
    }
    models = [build(family, experts_implementation=name, **changes) for name in (None, "eager")]
    for model in models:
        for name, bias in experts_of(model).named_parameters():
            if name.endswith("bias"):
                nn.init.normal_(bias, generator=torch.Generator(DEVICE).manual_seed(0))
    return models


def experts_of(model):
    return model.model.layers[0].mlp.experts


def counting():
    return patch.object(grouped, "mixture", wraps=grouped.mixture)


@pytest.fixture
def mixture():
    with counting() as function:
        yield function


@pytest.mark.parametrize(
    ("family", "changes", "options", "has_kernel"),
    [
        ("mixtral", {}, {}, True),
        ("mixtral", {}, {"checkpointing": True, "tiled_mlp": True}, True),
        ("mixtral", {"hidden_act": "relu"}, {}, False),
        ("gpt_oss", {"initializer_range": 0.6}, {"checkpointing": True}, True),  # Some gates are clamped.
    ],
    ids=str,
)
def test_a_model_gets_stocks_gradients(mixture, family, changes, options, has_kernel):
    model, stock = pair(family, **changes)
    with test_engines.small_tiles():
        assert_same(step(hf.enable(model, **options), flattened(TEXTS)), expected(stock, TEXTS))
    assert isinstance(mixture.call_args.args[-1], tuple) == has_kernel


def routed(experts, chosen, frozen=(), function=None):
    """The result and all gradients for random tokens, with these choices."""
    generator, width = torch.Generator().manual_seed(0), experts.config.hidden_size
    x, dout = torch.randn(2, len(chosen), width, generator=generator).to(HALF).to(experts.down_proj)
    weights = torch.rand(chosen.shape, generator=generator).to(HALF).to(x)
    inputs = {"x": x, "weights": weights, **dict(experts.named_parameters())}
    inputs = {name: x for name, x in inputs.items() if x.requires_grad_(name not in frozen).requires_grad}
    out = (function or experts)(x, chosen.to(DEVICE), weights)
    found = torch.autograd.grad(out, list(inputs.values()), dout)
    return {"out": out.detach(), **dict(zip(inputs, found, strict=True))}


CHOSEN = torch.tensor([[0, 3], [3, 1], [1, 0], [3, 3], [0, 1]])  # One expert is unused, and one chosen twice.


@pytest.mark.parametrize(
    "frozen", [(), ("x",), ("gate_up_proj", "down_proj"), ("weights", "gate_up_proj_bias")]
)
def test_frozen_inputs_leave_the_other_gradients_as_they_are(mixture, frozen):
    model, stock = pair("gpt_oss")
    assert_same(
        routed(experts_of(hf.enable(model)), CHOSEN, frozen), routed(experts_of(stock), CHOSEN, frozen)
    )
    assert mixture.called


@pytest.mark.parametrize(
    ("family", "changes"), [("gpt_oss", {}), ("mixtral", {"hidden_act": "relu"})], ids=str
)
def test_choices_of_another_ranks_experts_add_nothing(monkeypatch, family, changes):
    def with_nans_in_unwritten_rows(rows, weight, offs):
        out = torch.nn.functional.grouped_mm(rows, weight, offs=offs)
        if out.ndim == 2:
            out[offs[-1] :] = torch.nan
        return out

    monkeypatch.setattr(grouped, "grouped_mm", with_nans_in_unwritten_rows)
    model, stock = pair(family, **changes)
    is_here = (CHOSEN != 1).to(DEVICE)
    want = routed(
        experts_of(stock), CHOSEN, function=lambda x, chosen, w: experts_of(stock)(x, chosen, w * is_here)
    )
    assert_same(routed(experts_of(hf.enable(model)), CHOSEN.where(CHOSEN != 1, 4)), want)


def test_experts_without_a_gate_run_their_own_activation(mixture):
    config = transformers.NemotronHConfig(hidden_size=32, moe_intermediate_size=16, n_routed_experts=4)
    experts = transformers.models.nemotron_h.modeling_nemotron_h.NemotronHExperts(config).to(DEVICE)
    for weight in experts.parameters():
        nn.init.normal_(weight)
    results = []
    for name in "ring", "eager":
        internals.set_experts_name(experts, name)
        results.append(routed(experts, CHOSEN))
    assert_same(*results)
    assert mixture.call_count == 1


def test_adapters_on_experts_get_stocks_gradients(mixture):
    targets, results = ["experts.gate_up_proj", "experts.down_proj"], []
    for model, run in zip(
        pair(), (lambda x: step(hf.enable(x), flattened(TEXTS)), lambda x: expected(x, TEXTS)), strict=True
    ):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=[], target_parameters=targets)
        results.append(run(peft.get_peft_model(model, config)))
    assert_same(*results)
    assert mixture.called


def double_the_result(monkeypatch, experts):
    """As a later Transformers might, for a new option of its experts."""
    for name in {internals.DEFAULT_EXPERTS, "grouped_mm"}:
        monkeypatch.setitem(
            moe.ExpertsInterface._global_mapping, name, lambda *x: 2 * moe.grouped_mm_experts_forward(*x)
        )
    monkeypatch.setattr(internals, "BATCHED_EXPERTS", lambda *x: 2 * moe.batched_mm_experts_forward(*x))


@pytest.mark.parametrize(
    ("changes", "change"),
    [
        ({}, double_the_result),
        ({}, lambda _, experts: experts.act_fn.register_forward_hook(lambda module, args, out: out / 2)),
        ({}, lambda _, experts: setattr(experts, "act_fn", nn.PReLU().to(DEVICE))),
        ({}, lambda _, experts: setattr(experts, "_apply_gate", lambda x: x[:, ::2].tanh())),
    ],
)
def test_experts_that_compute_something_else_run_as_they_are(mixture, monkeypatch, changes, change):
    models = hf.enable(pair(**changes)[0]), pair(**changes)[0]
    for model in models:
        change(monkeypatch, experts_of(model))
    assert_same(*(routed(experts_of(model), CHOSEN) for model in models))
    assert not mixture.called


def test_a_changed_limit_is_honoured():
    model, stock = pair("gpt_oss")
    routed(experts_of(hf.enable(model)), CHOSEN)
    experts_of(model).limit = experts_of(stock).limit = 0.5
    assert_same(routed(experts_of(model), CHOSEN), routed(experts_of(stock), CHOSEN))


def test_the_users_choice_stays_and_ours_is_not_saved(tmp_path):
    model, stock = pair()
    assert internals.experts_name(experts_of(hf.enable(stock))) == "eager"
    assert internals.experts_name(experts_of(through_a_file(hf.enable(model)))) == "ring"
    model.save_pretrained(tmp_path)
    assert '"ring"' not in (tmp_path / "config.json").read_text()
    assert internals.experts_name(experts_of(hf.enable(model, backend="eager"))) == internals.DEFAULT_EXPERTS


def test_no_copy_of_a_token_and_no_output_is_kept(monkeypatch):
    if not GPU:  # Triton's interpreter holds a launch's arguments until the next garbage collection.
        for kernel in "gate", "routing":
            monkeypatch.setattr(f"ringflash.kernels.tokenwise.{kernel}._launch", lambda *_: None)
    experts = experts_of(hf.enable(pair(hidden_size=512, intermediate_size=8)[0]))
    x = torch.randn(100, 512, device=DEVICE, requires_grad=True)
    chosen, weights = CHOSEN.repeat(20, 1).to(DEVICE), torch.rand(100, 2, device=DEVICE, requires_grad=True)
    with Allocations() as memory:
        out = experts(x, chosen, weights)
        assert out.nbytes <= memory.live < 1.5 * out.nbytes


def test_a_checkpoint_does_not_recompute_the_last_matmul():
    experts = experts_of(hf.enable(pair("gpt_oss")[0]))
    with patch.object(tokenwise, "from_experts", wraps=tokenwise.from_experts) as summing:
        routed(experts, CHOSEN, function=lambda *inputs: ActivationCheckpoint()(experts, *inputs))
    assert summing.call_count == 2  # for the result, and for the tokens' gradient


def updates(kind, options):
    ring, (model, stock) = ringflash.Ring(), pair("gpt_oss")
    before = test_engines.weights(model)
    forward, engine = test_engines.start(kind, hf.enable(model, **options), ring, 1, 1)
    with patch.object(conditions, "has_kernels", lambda *_: True), counting() as mixture:
        engine.backward(forward(**ring.shard(flattened(TEXTS))).loss)
    engine.step()
    stock_loss(stock, TEXTS).backward()
    after, want = test_engines.weights(model), gradients(stock)
    assert_same({name: (before[name] - after[name]) / test_engines.LR for name in want}, want, 1e-3)
    assert mixture.called


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"checkpointing": True, "tiled_mlp": True}], ids=["plain", "lean"])
@pytest.mark.parametrize("kind", ["fsdp", "zero2", "zero3"])
def test_every_engine_updates_the_experts_as_one_process(kind, options):
    if "zero" in kind:
        pytest.importorskip("deepspeed")
    ranks.run(2, updates, kind, options)
