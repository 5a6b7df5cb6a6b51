"""PEFT's plain adapters run in few passes and get stock's gradients, and all other adapters run as they are.

The models are float32, so that a wrong gradient shows.
"""

import copy
from collections import Counter
from unittest.mock import patch

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import ringflash
from ringflash.integrations import hf
from ringflash.integrations.hf.patches.fused import conditions, lora
from ringflash.kernels import tokenwise
from tests import ranks
from tests.integrations import test_engines
from tests.integrations.hf.models import assert_same, build, documents, gradients, on_device, stock_loss
from tests.integrations.hf.test_enabling import expected, flattened, step, through_a_file
from tests.reference import DEVICE

TEXTS = documents(9, 5)
pytestmark = pytest.mark.usefixtures("in_float32")


def adapted(model, **options):
    torch.manual_seed(1)
    options = {"r": 2, "lora_alpha": 3, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options)).train()


def with_one_layer(family="llama", **changes):
    return build(family, num_hidden_layers=1, **changes)


@pytest.fixture
def fused():
    """It counts the adapters that run without PEFT's forward."""
    with patch.object(lora._Adapter, "weights", autospec=True, side_effect=lora._Adapter.weights) as weights:
        yield weights


def query_layer(model):
    return model.get_base_model().model.layers[0].self_attn.q_proj


@pytest.mark.parametrize(
    ("family", "changes", "options", "adapters"),
    [
        ("llama", {}, {}, 7),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"use_rslora": True}, 7),
        ("llama", {}, {"target_modules": ["v_proj", "up_proj"]}, 2),
        ("phi3", {}, {}, 4),
        ("gpt2", {}, {"fan_in_fan_out": True}, 4),
    ],
    ids=str,
)
def test_plain_adapters_get_stocks_gradients(fused, family, changes, options, adapters):
    model, stock = (
        adapted(wrap(with_one_layer(family, **changes)), **options) for wrap in (hf.enable, copy.copy)
    )
    assert_same(step(model, flattened(TEXTS)), expected(stock, TEXTS))
    assert fused.call_count == adapters


@pytest.mark.parametrize("options", [{}, {"checkpointing": True}, {"tiled_mlp": True}], ids=str)
def test_dropout_draws_stocks_masks_also_in_a_recomputation(fused, options):
    batch, results = {"input_ids": TEXTS[0][None], "labels": TEXTS[0][None]}, []
    for model in hf.enable(with_one_layer(), **options), with_one_layer():
        results.append(step(adapted(model, lora_dropout=0.3), batch))
    assert_same(*results)
    assert fused.call_count >= 7


def test_an_adapted_mlp_reuses_its_memory_in_two_backward_passes_with_trained_base_weights():
    model, stock = (adapted(x).requires_grad_() for x in (hf.enable(with_one_layer()), with_one_layer()))
    loss, want = model(**on_device(flattened(TEXTS))).loss, expected(stock, TEXTS)
    with patch.object(tokenwise, "gated_backward_", wraps=tokenwise.gated_backward_) as kernel:
        for retain_graph in (True, False):
            model.zero_grad()
            loss.backward(retain_graph=retain_graph)
            assert_same({"loss": loss.detach().cpu(), **gradients(model)}, want)
    assert kernel.call_count == 2


def add_second_adapter(model):
    torch.manual_seed(2)
    model.add_adapter("other", model.peft_config["default"])
    model.base_model.set_adapter(["default", "other"])


def halve(module):
    module.register_forward_hook(lambda module, args, out: out / 2)


@pytest.mark.parametrize(
    ("options", "change", "is_fused"),
    [
        ({"use_dora": True}, id, False),
        ({"lora_bias": True}, id, False),
        ({}, add_second_adapter, False),
        ({}, lambda model: model.merge_adapter(), False),
        ({}, lambda model: model.disable_adapter_layers(), False),
        ({}, lambda model: halve(query_layer(model).lora_A["default"]), False),
        ({}, lambda model: halve(query_layer(model).lora_dropout["default"]), False),
        ({}, lambda model: setattr(query_layer(model).lora_dropout["default"], "forward", torch.tanh), False),
        ({}, lambda model: halve(query_layer(model).base_layer), False),
        ({}, lambda model: halve(query_layer(model)), True),
        ({}, lambda model: query_layer(model).scale_layer(0.5), True),
    ],
)
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_what_changes_after_a_call_is_honoured(fused, options, change, is_fused):
    layers = [hf.enable(with_one_layer()), with_one_layer()]
    models = [adapted(model, target_modules=["q_proj"], **options) for model in layers]
    models[0](input_ids=TEXTS[1][None].to(DEVICE))
    fused.reset_mock()
    x, results = torch.randn(1, 5, 32, device=DEVICE, requires_grad=True), []
    for model in models:
        change(model)
        out = query_layer(model)(x)
        results.append({"out": out.detach(), "dx": torch.autograd.grad(out.square().sum(), x)[0]})
    assert_same(*results)
    assert fused.called == is_fused


def test_a_class_that_computes_something_else_fails_its_trial(fused, monkeypatch):
    forward = peft.tuners.lora.Linear.forward
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", lambda layer, x: forward(layer, x.clamp(max=0.5)))
    monkeypatch.setattr(lora, "_verdicts", {})
    model = adapted(hf.enable(with_one_layer()))
    assert_same(step(model, flattened(TEXTS)), expected(adapted(with_one_layer()), TEXTS))
    assert not fused.called


def test_a_hook_may_be_removed_before_a_checkpoint_recomputes():
    model = adapted(hf.enable(with_one_layer(), checkpointing=True))
    layer = query_layer(model)
    for hooked in layer.lora_B["default"], layer.base_layer:
        model.zero_grad()
        with hooked.register_forward_hook(lambda *_: None):
            loss = model(**on_device(flattened(TEXTS))).loss
        loss.backward()
        assert_same(
            {"loss": loss.detach().cpu(), **gradients(model)}, expected(adapted(with_one_layer()), TEXTS)
        )


def test_a_pass_without_the_adapters_may_come_between_forward_and_backward():
    model, batch = adapted(hf.enable(with_one_layer(), checkpointing=True)), on_device(flattened(TEXTS))
    loss = model(**batch).loss
    with model.disable_adapter():
        model(**batch)
    loss.backward()
    assert_same({"loss": loss.detach().cpu(), **gradients(model)}, expected(adapted(with_one_layer()), TEXTS))


def test_a_model_can_be_copied_enabled_again_and_unloaded(fused):
    model, want = adapted(hf.enable(with_one_layer())), expected(adapted(with_one_layer()), TEXTS)
    model(**on_device(flattened(TEXTS)))
    for other, adapters in (through_a_file(model), 7), (hf.enable(copy.deepcopy(model), backend="eager"), 0):
        fused.reset_mock()
        assert_same(step(other, flattened(TEXTS)), want)
        assert fused.call_count == adapters
    plain = model.unload()
    plain(**on_device(flattened(TEXTS)))
    assert not any(isinstance(x.module, peft.tuners.lora.Linear) for x in plain.ringflash.patches._patches)


class Passes(TorchDispatchMode):
    """It counts the operations that make or change a tensor of at least `size` numbers."""

    def __init__(self, size):
        super().__init__()
        self.size, self.counts = size, Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        is_work = (
            not function.is_view and "empty" not in function.__name__ and "view" not in function.__name__
        )
        if is_work and isinstance(out, torch.Tensor) and out.numel() >= self.size:
            self.counts[function.overloadpacket.__name__, out.dtype] += 1
        return out


@pytest.mark.parametrize(
    ("dtype", "autocast", "is_fused"),
    [(torch.bfloat16, False, True), (torch.float16, True, True), (torch.float16, False, False)],
)
def test_an_fp32_adapter_takes_only_16_bit_matmuls_where_those_have_its_range(dtype, autocast, is_fused):
    model = adapted(hf.enable(with_one_layer().to(dtype)), target_modules=["q_proj"])
    record, layer = model.ringflash, query_layer(model)
    record.lora_layers.follow(record.patches, record.parts)
    x = torch.randn(1, 64, 32, device=DEVICE, dtype=dtype)
    with torch.autocast(DEVICE.type, dtype, enabled=autocast), Passes(x.numel()) as passes:
        out = layer(x)
    assert (passes.counts == {("addmm_", dtype): 2}) == is_fused
    out.sum().backward()
    assert layer.lora_A["default"].weight.grad.dtype == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
def test_adapters_on_a_4_bit_base_get_stocks_gradients(fused, tmp_path, autocast):
    pytest.importorskip("bitsandbytes")  # It has no build for some systems.
    with_one_layer().save_pretrained(tmp_path)
    options = {
        "quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True),
        "device_map": {"": DEVICE},
    }
    model, stock = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options) for _ in range(2))
    with torch.autocast(DEVICE.type, torch.float16, enabled=autocast):
        got, want = step(adapted(hf.enable(model)), flattened(TEXTS)), expected(adapted(stock), TEXTS)
    assert_same(got, want, 0.02 if autocast else 1e-4)
    assert fused.call_count == 7


def updates(kind, options):
    """The adapters' change in one step under an engine, and in one stock process."""
    ring, stock = ringflash.Ring(), adapted(with_one_layer())
    model = adapted(hf.enable(with_one_layer(), **options))
    before = test_engines.weights(model)
    forward, engine = test_engines.start(kind, model, ring, 1, 1)
    with (
        patch.object(conditions, "has_kernels", lambda *_: True),
        patch.object(lora._Adapter, "weights", autospec=True, side_effect=lora._Adapter.weights) as fused,
    ):
        engine.backward(forward(**ring.shard(flattened(TEXTS))).loss)
    engine.step()
    stock_loss(stock, TEXTS).backward()
    after, want = test_engines.weights(model), gradients(stock)
    assert_same({name: (before[name] - after[name]) / test_engines.LR for name in want}, want, 1e-3)
    assert fused.call_count >= 7


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"checkpointing": True, "tiled_mlp": True}], ids=["plain", "lean"])
@pytest.mark.parametrize("kind", ["fsdp", "ddp", "zero2", "zero3"])
def test_every_engine_updates_the_adapters_as_one_process(kind, options):
    if "zero" in kind:
        pytest.importorskip("deepspeed")
    ranks.run(2, updates, kind, options)
