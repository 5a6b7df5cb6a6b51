"""Prefixes that documents share are computed once, and the results stay those of stock."""

from contextlib import contextmanager
from unittest.mock import patch

import peft
import pytest
import torch
import transformers

import ringflash
from ringflash.distributed.transport import Communicator
from ringflash.integrations import hf
from ringflash.integrations.hf import prefixes
from ringflash.integrations.hf.parts import ModelParts
from ringflash.integrations.hf.shapes import shape_of
from ringflash.ring.group import RingGroup
from tests import ranks
from tests.integrations.hf import catalog, models
from tests.integrations.hf.models import assert_same, gradients, packed, padded
from tests.trees import SHAPES, size_of

_NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 4, "head_dim": 8}
FAMILIES = {
    **{name: {} for name in ("llama", "gemma3", "gpt_oss", "qwen3_5_text")},
    "nemotron_h": _NEMOTRON | {"hybrid_override_pattern": "M*-M", "num_hidden_layers": 4, "chunk_size": 8},
}


def build(family):
    return models.build(family, **FAMILIES.get(family, {}))


def texts_of(shape):
    return [torch.tensor(text) for text in SHAPES[shape]]


def left_padded(texts):
    return padded(texts, "left")


@contextmanager
def counting(model):
    """Yield the number of tokens that this rank embeds in each call. A tiny model shares on a GPU too."""
    counts = []
    with (
        model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: counts.append(ids[0].numel())),
        patch.object(prefixes, "_LAUNCHES", 0),
    ):
        yield counts


def assert_same_gradients(ours, stock):
    found = models.mean_gradients(ours) if torch.distributed.is_initialized() else gradients(ours)
    assert_same(found, {name: torch.zeros_like(x) for name, x in found.items()} | gradients(stock))
    ours.zero_grad()
    stock.zero_grad()


def compare(make, family, collate, shapes, head_parallel=1, **options):
    """Returns how many tokens this rank embedded for each shape."""
    ours, stock = hf.enable(make(family), **options), make(family)
    ring = ringflash.Ring(head_parallel=head_parallel)
    with counting(ours) as embedded:
        for texts in map(texts_of, shapes):
            batch = models.on_device(collate(texts))
            got = hf.log_probs(ours, batch, ring)
            got = got[batch["attention_mask"].bool()] if "attention_mask" in batch else got[0]
            rows = models.on_device(padded(texts))
            scores = stock(rows["input_ids"], use_cache=False).logits[:, :-1].log_softmax(-1)
            scores = scores.gather(2, rows["input_ids"][:, 1:, None])[..., 0]
            want = torch.nn.functional.pad(scores, (1, 0))[rows["attention_mask"].bool()]
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
            for log_probs in (got, want):  # Each copy of a token has a weight of its own.
                (log_probs * torch.arange(len(want), device=want.device).cos()).sum().backward()
            assert_same_gradients(ours, stock)
    return torch.tensor(embedded)


def check(size, make, family, collate, shapes=tuple(SHAPES), **options):
    embedded = sum(ranks.run(size, compare, make, family, collate, shapes, **options))
    assert embedded.tolist() == [size_of(SHAPES[shape]) for shape in shapes]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("size", "collate"),
    [
        pytest.param(2, packed, marks=pytest.mark.slow),
        (3, left_padded),
        pytest.param(4, padded, marks=pytest.mark.slow),
    ],
)
def test_trees_give_stocks_scores_and_gradients_from_one_copy_of_each_token(size, collate, family):
    check(size, build, family, collate)


@pytest.mark.parametrize(
    ("size", "family", "options"),
    [
        (1, "gpt_oss", {"checkpointing": True}),
        (1, "qwen3_5_text", {}),
        pytest.param(
            3, "qwen3_5_text", {"strategy": "zigzag", "checkpointing": True}, marks=pytest.mark.gpu_gate
        ),
        pytest.param(3, "mistral", {"strategy": "striped"}, marks=pytest.mark.gpu_gate),
        (2, "gemma2", {"head_parallel": 2}),
        (2, "bamba", {"head_parallel": 2, "strategy": "contiguous"}),
    ],
)
def test_trees_work_with_every_option(size, family, options):
    check(size, build, family, padded, ["bushy"], **options)


def from_catalog(kind):
    return catalog.build(kind).to(models.DEVICE)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama4_text", "gemma4", "qwen3_vl", "deepseek_v3", "lfm2", "kimi_linear"])
def test_chunks_temperatures_shared_keys_and_other_mixers_follow_the_path(kind):
    check(3, from_catalog, kind, padded, ["random"])


def losses(family, side, **options):
    """Each row has targets of its own, so a shared token is one in some rows and not in others."""
    texts, ring = texts_of("bushy"), ringflash.Ring()
    labels = [text.masked_fill(torch.arange(len(text)) < n % 5, -100) for n, text in enumerate(texts)]
    labels[3][-4:] = 7
    ours, stock = hf.enable(build(family), ring=ring, **options), build(family)
    batch = padded(texts, side, labels)
    batch["labels"][(batch["attention_mask"].cumsum(1) == 1)] = -100  # Stock would predict it from padding.
    batch = models.on_device(batch) | ({"output_router_logits": True} if family == "mixtral" else {})
    with counting(ours) as embedded:
        got, want = ours(**batch).loss, stock(**batch).loss
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5)
    got.backward()
    want.backward()
    assert_same_gradients(ours, stock)
    return embedded[0]


@pytest.mark.parametrize(
    ("family", "side", "options"),
    [
        ("llama", "left", {}),
        ("llama", "right", {"tiled_loss": False}),
        ("cohere", "right", {}),  # Its head scales the logits, and so is no plain linear layer.
        ("mixtral", "right", {}),
    ],
)
def test_a_whole_batchs_loss_counts_every_rows_own_targets(family, side, options):
    assert sum(ranks.run(2, losses, family, side, **options)) == size_of(SHAPES["bushy"])


def test_a_model_that_counts_positions_from_its_mask_shares_and_skips_padding_within_a_row():
    """Under Transformers 5.17, this model also embeds its tokens before it calls its decoder."""
    (text,) = models.documents(20)
    batch = models.on_device(padded([text + 48, text[:17] + 48], "left"))
    mask = batch["attention_mask"]
    mask[0, 8:13] = 0
    batch["labels"][mask * mask.roll(1, 1) == 0] = -100
    ours, stock = (from_catalog("qwen2_5_omni_thinker") for _ in range(2))
    with counting(hf.enable(ours, ring=ringflash.Ring())) as embedded:
        got = ours(**batch).loss
    torch.testing.assert_close(got, stock(**batch).loss, rtol=1e-5, atol=1e-5)
    assert embedded[0] == mask.sum() - 8


def test_in_bfloat16_the_gradients_of_a_thousand_copies_of_a_token_all_count():
    ids = torch.cat([torch.arange(1, 21).expand(1000, -1), 1 + torch.arange(1000)[:, None] % 60], 1)
    batch, found = models.on_device({"input_ids": ids, "labels": ids}), []
    for dtype in (torch.bfloat16, torch.float32):
        model = hf.enable(build("llama").bfloat16().to(dtype), ring=ringflash.Ring(), tiled_loss=False)
        with counting(model) as embedded:
            model(**batch).loss.backward()
        found.append(gradients(model))
    assert embedded == [20 + 60]
    assert_same(*found, tolerance=0.1)


def lora_on(family_and_modules):
    family, modules = family_and_modules
    model = build(family)
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=modules, init_lora_weights=False))


@pytest.mark.slow
@pytest.mark.parametrize("adapted", [("gpt_oss", ["v_proj", "lm_head"]), ("qwen3_5_text", ["in_proj_b"])])
def test_adapters_get_stocks_gradients_from_a_tree_that_is_recomputed(adapted):
    check(3, lora_on, adapted, left_padded, ["fan"], checkpointing=True, tiled_mlp=True, offload=True)


def test_padding_keeps_rows_apart_where_positions_are_absolute():
    assert sum(ranks.run(2, losses, "gpt2", "left")) > size_of(SHAPES["bushy"])


def test_only_plain_text_is_shared():
    ids, parts = torch.ones(2, 4, dtype=torch.int64), ModelParts(build("llama"))
    others = {"token_type_ids": 0 * ids, "use_cache": False, "num_items_in_batch": ids.sum()}
    assert prefixes.is_plain_text(parts, {"input_ids": ids} | others)
    for name, value in [
        ("token_type_ids", ids),
        ("pixel_values", torch.zeros(2, 4)),
        ("inputs_embeds", torch.zeros(2, 4, 8)),
        ("position_ids", ids.expand(3, 2, 4)),
    ]:
        assert not prefixes.is_plain_text(parts, {"input_ids": ids, name: value}), name


def test_an_untested_models_token_types_keep_its_rows_apart():
    """In PaliGemma, a type of 0 marks a prefix that sees later tokens."""
    ids, parts = torch.ones(2, 4, dtype=torch.int64), ModelParts(from_catalog("paligemma"))
    assert prefixes.is_plain_text(parts, {"input_ids": ids})
    assert not prefixes.is_plain_text(parts, {"input_ids": ids, "token_type_ids": 0 * ids})


def test_a_hybrid_needs_longer_prefixes_and_a_larger_ring_a_larger_saving():
    def least(kind, size):
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(kind, num_hidden_layers=4)
            )
        ring = RingGroup(Communicator(tuple(range(size)), 0), torch.device("cuda"), 1)
        return prefixes.thresholds(shape_of(ModelParts(model)), ring)

    llama, on_eight, hybrid = least("llama", 1), least("llama", 8), least("qwen3_5_text", 1)
    assert llama.prefix == 0 and hybrid.prefix == 32
    assert 1 < llama.saving < on_eight.saving and hybrid.saving < 2048
