"""Every causal and image-to-text type of the installed Transformers is exact on a ring, or refused.

After an upgrade of Transformers, this says what to add to model_types.py and docs/models.md.
"""

import copy
import re
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers

import ringflash
from ringflash.commands.loading import model_class
from ringflash.commands.verify import samples, shrinking
from ringflash.commands.verify.gradients import gradient_errors
from ringflash.integrations import hf
from ringflash.integrations.hf import families, model_types
from ringflash.integrations.hf.parts import ModelParts
from ringflash.integrations.hf.patching import globals_of
from ringflash.integrations.hf.prefixes import has_relative_positions
from ringflash.integrations.hf.record import required_record
from ringflash.integrations.hf.shapes import shape_of
from ringflash.ops.memory import tiles
from tests import ranks, trees
from tests.integrations.hf import catalog, formulas, models
from tests.integrations.hf.test_prefixes import counting

PAGE = (Path(__file__).parents[3] / "docs/models.md").read_text()
IS_DOCUMENTED_VERSION = f"Transformers {transformers.__version__.rpartition('.')[0]}," in PAGE


def listed(heading):
    return set(re.search(f"## {heading}\n.*?```(.*?)```", PAGE, re.DOTALL)[1].split())


def documented_reason(kind):
    return next(why for why, kinds in re.findall(r"\| (.*)\. \| (.*) \|", PAGE) if kind in kinds.split())


def on_meta(kind):
    """The model without weights. Some configs do not shrink, which only the exact types need."""
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(catalog.SETTINGS.get(kind, {})))
    with torch.device("meta"):
        try:
            return model_class(config).from_config(shrinking.shrink(config))
        except Exception:
            return model_class(config).from_config(config)


def refusal(model):
    try:
        families.check(ModelParts(model), allow_untested=True)
    except ValueError as error:
        return re.search("cannot be computed exactly: (.*). docs", str(error))[1]
    return None


def new_logits(model, **options):
    prompts = models.on_device(models.padded([x + 48 for x in models.documents(9, 5)], side="left"))
    del prompts["labels"]
    settings = {"max_new_tokens": 2, "min_new_tokens": 2, "pad_token_id": 0, "output_logits": True}
    return torch.stack(model.generate(**prompts, **settings, **options, return_dict_in_generate=True).logits)


def compare_on_a_shard(stock, ring, tiled_mlp):
    """The shard fits one tile, and whatever matches a fused kernel is replaced."""
    rows = models.on_device(models.padded([x + 48 for x in models.documents(19, 2, 11)]))
    model, stock, shard = copy.deepcopy(stock), copy.deepcopy(stock), ring.shard(rows)
    with pytest.raises(ValueError, match="does not read its layout"):
        model(**shard)
    with formulas.as_kernels():
        hf.enable(model, tiled_mlp=tiled_mlp)(**shard).loss.backward()
    got = models.mean_gradients(model)
    if ring.rank == 0:
        stock(**rows, use_cache=False).loss.backward()
        models.assert_same(got, {name: 0 * x for name, x in got.items()} | models.gradients(stock))


def compare_on_a_tree(model, stock, ring):
    """The rows have unequal padding before them, so they share only where positions are relative."""
    texts = [torch.tensor(text) + 48 for text in trees.random_tree(0, leaves=4, longest=6)]
    kind = model.config.model_type  # Stock's Llama 4 counts the padding before a row into its temperatures.
    rows = models.on_device(models.padded(texts, "right" if kind.startswith("llama4") else "left"))
    rows["labels"][rows["attention_mask"].cumsum(1) == 1] = -100
    with torch.no_grad(), counting(model) as embedded, required_record(model, "").using_ring(ring):
        got = model(**rows).loss
    if has_relative_positions(ModelParts(model)):
        assert embedded[0] < sum(map(len, texts)) // 2 - 1
        if ring.rank == 0:
            check_that_only_rope_reads_positions(stock, texts[0])
    if ring.rank == 1:
        with torch.no_grad():
            torch.testing.assert_close(got, stock(**rows, use_cache=False).loss, rtol=1e-5, atol=1e-5)


def check_that_only_rope_reads_positions(stock, text, shift=1 << 20):
    def unshifted(_, args, kwargs):
        if "position_ids" in kwargs:
            return args, kwargs | {"position_ids": kwargs["position_ids"] - shift}
        return (args[0], args[1] - shift, *args[2:]), kwargs

    with torch.no_grad(), ExitStack() as hooks:
        want = models.stock_logits(stock, text)
        for rotary in ModelParts(stock).rotaries:
            hooks.enter_context(rotary.register_forward_pre_hook(unshifted, with_kwargs=True))
        got = models.stock_logits(stock, text, shift)
    assert torch.allclose(got, want, atol=1e-6), "Add it to model_types.WITH_ABSOLUTE_POSITIONS."


def compare_with_stock(kind):
    ring = ringflash.Ring(timeout=60)
    model = catalog.build(kind)
    stock = copy.deepcopy(model).eval()
    options = {"strategy": "zigzag", "checkpointing": bool(hf.layers(model))}
    options["tiled_mlp"] = kind not in ("biogpt", "ctrl", "jetmoe", "mamba2", "opt")
    with patch.object(tiles, "TILE_TOKENS", 16):
        errors = gradient_errors(model, ring, 48, **options)
    assert not {name: error for name, error in errors.items() if not error < 1e-4}
    compare_on_a_shard(stock, ring, options["tiled_mlp"])

    compare_on_a_tree(hf.enable(model).eval(), stock, ring)
    generated = {}
    try:
        generated["across the ring"] = new_logits(model, ring=ring)
    except ValueError as error:
        if "generate across a ring" not in str(error):
            raise
    if ring.rank == 0:
        generated["on one rank"] = new_logits(model)
        models.assert_same(generated, dict.fromkeys(generated, new_logits(stock)))
        return
    rows = samples.padded_documents(stock, 48)
    with torch.no_grad():
        torch.testing.assert_close(
            model(**samples.packed(model, rows)).loss, stock(**rows, use_cache=False).loss
        )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [kind for kind in catalog.TYPES if kind not in catalog.UNBUILT])
def test_a_type_is_exact_or_refused_with_a_reason(kind):
    model = on_meta(kind)
    if reason := refusal(model):
        assert kind not in model_types.EXACT or "later versions" in reason
        if IS_DOCUMENTED_VERSION:
            assert " ".join(documented_reason(kind).split()[-3:]) in reason
    else:
        assert families.is_tested(ModelParts(model)), "Add it to model_types.EXACT to see whether it is."
        assert shape_of(ModelParts(model)).largest_layer > 0
        assert "Indexer" not in " ".join(globals_of(ModelParts(model).decoder)), "A config could turn it on."
        ranks.run(2, compare_with_stock, kind)


def test_only_types_that_the_sweep_builds_are_accepted():
    assert model_types.EXACT.isdisjoint(catalog.UNBUILT)
    assert model_types.WITH_IMAGES <= model_types.EXACT
    assert len(model_types.EXACT.intersection(catalog.TYPES)) >= 80


def test_the_docs_list_the_accepted_types():
    assert listed("Exact") == model_types.EXACT and listed("With images") == model_types.WITH_IMAGES
    assert listed("Untested") == catalog.UNBUILT - model_types.REFUSED.keys()
