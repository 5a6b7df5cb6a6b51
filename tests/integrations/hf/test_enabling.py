"""An enabled model without a ring, and what `enable` leaves alone."""

import copy
import io
import weakref
from itertools import pairwise

import pytest
import torch
import transformers

import ringflash
from ringflash.integrations import hf
from ringflash.ops import autograd
from ringflash.ops.memory import tiles
from tests.integrations.hf import models
from tests.integrations.hf.models import (
    assert_same,
    build,
    documents,
    gradients,
    on_device,
    packed,
    padded,
    stock_loss,
)
from tests.ops.memory.peak import Allocations
from tests.reference import BACKENDS, DEVICE

TEXTS = documents(23, 2, 14)


def step(model, batch):
    loss = model(**on_device(batch)).loss
    loss.backward()
    return {"loss": loss.detach().cpu(), **gradients(model)}


def expected(model, texts=TEXTS):
    loss = stock_loss(model, texts)
    loss.backward()
    return {"loss": loss.detach().cpu(), **gradients(model)}


def through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def flattened(texts=TEXTS):
    return dict(transformers.DataCollatorWithFlattening()([{"input_ids": text.tolist()} for text in texts]))


@pytest.mark.parametrize("family", models.ALL)
def test_plain_padded_and_packed_batches_equal_stock(family):
    models.require(family)
    ids = TEXTS[0][None]
    assert_same(
        step(hf.enable(build(family)), {"input_ids": ids, "labels": ids}), expected(build(family), TEXTS[:1])
    )
    for batch in (padded(TEXTS), flattened()):
        assert_same(step(hf.enable(build(family)), batch), expected(build(family)))


@pytest.mark.parametrize("family", ["llama", "mistral", "opt"])
def test_padding_on_the_left_and_in_the_middle_equals_stock(family):
    batch = on_device(padded(documents(23, 12, 17), side="left"))
    batch["attention_mask"][0, 5:8] = 0
    del batch["labels"]
    real = batch["attention_mask"].bool()
    ours, stock = hf.enable(build(family))(**batch).logits, build(family)(**batch).logits
    torch.testing.assert_close(ours[real], stock[real], rtol=1e-4, atol=1e-4)
    assert ours.isfinite().all()


def test_a_ring_of_one_needs_no_process_group():
    model = hf.enable(build())
    model(**ringflash.Ring().shard(padded(TEXTS, side="left"))).loss.backward()
    want = expected(build())
    del want["loss"]
    assert_same(gradients(model), want)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_chosen_back_end_runs(backend):
    seen = set()
    dtype, tolerance = (torch.bfloat16, 0.1) if backend == "hopper" else (torch.float32, 1e-4)
    changes = {"head_dim": 64, "initializer_range": 0.05}
    with autograd.intercept(lambda forward_pass, call: seen.add(call.backend) or forward_pass(call)):
        got = step(hf.enable(build(**changes).to(dtype), backend=backend), flattened())
    assert seen == {backend}
    assert_same(got, expected(build(**changes)), tolerance)


def test_with_labels_there_is_a_loss_and_no_logits():
    model, batch = hf.enable(build()), on_device(padded(TEXTS))
    assert model(**batch).logits is None
    assert hf.enable(model, tiled_loss=False)(**batch).logits.shape == (3, 23, models.VOCABULARY)


def test_a_batch_without_targets_gives_zeros():
    batch = padded(TEXTS)
    batch["labels"].fill_(-100)
    assert all(not x.any() for x in step(hf.enable(build()), batch).values())


@pytest.mark.parametrize("options", [{"checkpointing": True}, {"checkpointing": True, "offload": True}])
def test_checkpoints_keep_every_kind_of_dropout(options):
    changes = {"attn_pdrop": 0.3, "resid_pdrop": 0.3}
    got = step(hf.enable(build("gpt2", **changes), **options), flattened())
    assert_same(got, step(hf.enable(build("gpt2", **changes)), flattened()))


def test_transformers_own_checkpointing_still_works():
    model = hf.enable(build(), tiled_mlp=True)
    model.gradient_checkpointing_enable()
    assert_same(step(model, flattened()), expected(build()))


def test_each_memory_option_lowers_the_peak(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_TOKENS", 64)
    monkeypatch.setattr("ringflash.ops.memory.loss.TILE_BYTES", 1 << 20)
    peaks, options = [], {"tiled_loss": False}
    for more in ({}, {"tiled_loss": True}, {"checkpointing": True}, {"tiled_mlp": True}):
        options |= more
        model = hf.enable(build(vocab_size=2048, intermediate_size=512, num_hidden_layers=3), **options)
        with Allocations() as memory:
            step(model, flattened(documents(*[128] * 8)))
        peaks.append(memory.peak)
    assert all(after < 0.7 * before for before, after in pairwise(peaks)), peaks


def test_under_checkpointing_a_tiled_mlp_does_not_keep_its_input():
    model, inputs = hf.enable(build(), tiled_mlp=True, checkpointing=True), []
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda _, x: inputs.append(weakref.ref(x[0].untyped_storage())))
    ids = documents(20)[0][None].to(model.device)
    loss = model(input_ids=ids, labels=ids).loss
    assert loss.requires_grad and [storage() for storage in inputs] == [None, None]


def test_enabling_again_replaces_the_options():
    model = hf.enable(hf.enable(build(), tiled_mlp=True, checkpointing=True))
    assert not model.is_gradient_checkpointing
    assert_same(step(model, flattened()), expected(build()))


@pytest.mark.parametrize("checkpointing", [True, "auto"])
@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_oss", "qwen3_5_text", "bamba"])
def test_copies_are_enabled_and_use_their_own_weights(family, checkpointing):
    model = hf.enable(build(family), tiled_mlp=True, checkpointing=checkpointing)
    model(**on_device(flattened()))
    for twin in (copy.deepcopy(model), through_a_file(model)):
        assert_same(step(twin, flattened()), expected(through_a_file(build(family))))
    assert not gradients(model)


def test_a_saved_model_loads_as_a_stock_one(tmp_path):
    hf.enable(build(), tiled_mlp=True, checkpointing=True).save_pretrained(tmp_path)
    assert "ring" not in (tmp_path / "config.json").read_text()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert_same(expected(loaded), expected(build()))


def test_another_model_of_the_same_config_is_left_alone():
    config = models.config_of()
    first, second = (transformers.LlamaForCausalLM(config).to(DEVICE) for _ in range(2))
    before = expected(copy.deepcopy(second))
    hf.enable(first)
    assert_same(step(second, flattened() | {"use_cache": torch.tensor(False)}), before)


def test_the_base_model_alone_can_be_enabled():
    ids = TEXTS[0][None].to(DEVICE)
    ours, stock = hf.enable(build().model)(ids), build().model(ids)
    torch.testing.assert_close(ours.last_hidden_state, stock.last_hidden_state, rtol=1e-4, atol=1e-4)


def test_autocast_stays_close_to_float32():
    model = hf.enable(build(initializer_range=0.05), tiled_mlp=True, checkpointing=True)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        loss = model(**on_device(flattened())).loss
    loss.backward()
    assert_same({"loss": loss.detach(), **gradients(model)}, expected(build(initializer_range=0.05)), 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"checkpointing": True, "tiled_mlp": True}])
def test_a_compiled_model_gives_the_same_gradients(options):
    model = hf.enable(build(), **options)
    model.compile(backend="aot_eager")
    for texts in (TEXTS, documents(9, 30)):
        model.zero_grad()
        loss = model(**ringflash.Ring().shard(packed(texts))).loss
        loss.backward()
        assert_same({"loss": loss.detach(), **gradients(model)}, expected(build(), texts))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"offload": True}, ValueError, "needs checkpointing=True"),
        ({"backend": "flash"}, ValueError, "backend must be None or one of"),
        ({"tiled_loss": "no"}, TypeError, "tiled_loss must be True or False"),
        ({"tiled_mlp": True}, ValueError, "needs MLPs or experts that are modules"),
    ],
)
def test_a_wrong_option_is_named_and_changes_nothing(options, error, message):
    model = build("opt")
    with pytest.raises(error, match=message):
        hf.enable(model, **options)
    assert not hf.patches.attention.is_enabled(model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_mask": torch.ones(1, 1, 23, 23)}, r"must be \(batch, tokens\)"),
        ({"attention_mask": torch.ones(1, 20)}, "covers 20 tokens, but with the cache there are 23"),
        ({"output_attentions": True}, "weights, which are never stored"),
        ({"cu_seq_lens_q": torch.tensor([0, 9, 23])}, "Pass position_ids"),
        ({"labels": TEXTS[0][None], "logits_to_keep": 3}, "no logits to keep"),
        ({"labels": TEXTS[0][None] + 60}, "outside the vocabulary"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        hf.enable(build())(input_ids=TEXTS[0][None].to(DEVICE), **arguments)


def test_a_shard_needs_an_enabled_model_and_positions_that_it_has():
    shard = ringflash.Ring().shard(packed(documents(300)))
    with pytest.raises(ValueError, match="reaches position 299, but this gpt2 model has only 256"):
        hf.enable(build("gpt2"))(**shard)
    model = hf.enable(build())
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match=r"Call hf.enable\(model\) again"):
        model(**shard)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_model_that_was_never_enabled_refuses_a_shard(attention):
    (model := build()).set_attn_implementation(attention)
    with pytest.raises(ValueError, match=r"does not read its layout.*hf.enable\(model\)"):
        model(**ringflash.Ring().shard(packed(TEXTS)))


def test_a_keyword_that_a_layer_makes_for_attention_is_refused_and_the_callers_own_pass():
    model, ids = hf.enable(build()), TEXTS[0][None].to(DEVICE)
    model(input_ids=ids, callers_own=ids)
    hf.enable(build())(input_ids=ids, indices=ids)
    hf.layers(model)[0].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"indices": ids}), with_kwargs=True
    )
    with pytest.raises(ValueError, match="LlamaAttention passes indices to attention"):
        model(input_ids=ids)
