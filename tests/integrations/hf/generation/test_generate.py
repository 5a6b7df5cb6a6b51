"""`model.generate` after `hf.enable`: every step's logits equal stock Transformers'."""

import pytest
import torch

import ringflash
from ringflash.integrations import hf
from ringflash.integrations.hf.generation import ring_cache
from tests import ranks
from tests.integrations.hf import models
from tests.integrations.hf.models import build, documents, on_device, padded

PROMPTS = {"single": (21,), "padded": (21, 4, 13), "one token": (1,)}


def prompts(kind):
    batch = on_device(padded(documents(*PROMPTS[kind]), side="left"))
    return {name: batch[name] for name in ("input_ids", "attention_mask")}


def generated(model, kind, **settings):
    """The tokens, and the logits that each was chosen from."""
    settings = {"max_new_tokens": 10, "do_sample": False} | settings
    result = model.eval().generate(
        **prompts(kind), output_logits=True, return_dict_in_generate=True, **settings
    )
    return result.sequences.cpu(), torch.stack(result.logits).cpu()


def assert_as_stock(got, family, kind, changes=None, **settings):
    want = generated(build(family, **changes or {}), kind, **settings)
    assert torch.equal(got[0], want[0])
    torch.testing.assert_close(got[1], want[1], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("family", models.ALL)
def test_every_family_generates_as_stock(family, cache):
    models.require(family)
    for kind in ("single", "padded"):
        assert_as_stock(generated(hf.enable(build(family)), kind, cache_implementation=cache), family, kind)


@pytest.mark.parametrize(
    "settings",
    [{"num_beams": 3}, {"use_cache": False}, {"prefill_chunk_size": 5}, {"prefill_chunk_size": 17}],
    ids=str,
)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_other_ways_to_generate_equal_stock(family, settings):
    model = hf.enable(build(family), tiled_mlp=True, checkpointing=True)
    assert_as_stock(generated(model, "padded", **settings), family, "padded", **settings)


def test_chunks_fill_a_static_cache():
    got = generated(hf.enable(build()), "padded", prefill_chunk_size=5, cache_implementation="static")
    assert_as_stock(got, "llama", "padded")


def test_speculative_decoding_equals_stock():
    got = generated(
        hf.enable(build()), "single", assistant_model=hf.enable(build(num_hidden_layers=1)).eval()
    )
    assert torch.equal(got[0], generated(build(), "single")[0])


def test_the_triton_kernels_generate_as_stock():
    got = generated(
        hf.enable(build(), backend="portable"), "padded", max_new_tokens=3, cache_implementation="static"
    )
    assert_as_stock(got, "llama", "padded", max_new_tokens=3)


@pytest.mark.gpu
def test_a_static_cache_replays_a_graph_in_every_call():
    model, calls = hf.enable(build()), []
    model.model.norm.register_forward_hook(lambda *_: calls.append(None))
    for kind in ("padded", "padded", "single"):
        assert_as_stock(generated(model, kind, cache_implementation="static"), "llama", kind)
    assert len(calls) == 3 * 3  # The prompt, one plain step and the capture.


def across(family, kind, changes=None, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ring_cache, "_ROOM", 2)
        return generated(hf.enable(build(family, **changes or {})), kind, ring=ringflash.Ring(), **settings)


@pytest.mark.parametrize("family", models.ALL)
def test_two_ranks_generate_as_stock(family):
    models.require(family)
    for got in ranks.run(2, across, family, "padded"):
        assert_as_stock(got, family, "padded")


@pytest.mark.parametrize("kind", PROMPTS)
def test_four_ranks_take_prompts_of_any_length(kind):
    assert_as_stock(ranks.run(4, across, "gpt_oss", kind)[3], "gpt_oss", kind)


@pytest.mark.parametrize("settings", [{"num_beams": 3}, {"prefill_chunk_size": 8}], ids=str)
def test_beams_and_chunks_work_across_a_ring(settings):
    assert_as_stock(ranks.run(2, across, "gemma2", "padded", **settings)[1], "gemma2", "padded", **settings)


def test_dynamic_rope_follows_the_whole_length_across_a_ring():
    changes = {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}
    assert_as_stock(ranks.run(2, across, "llama", "single", changes)[0], "llama", "single", changes)


def shares_and_exchanges():
    ring, model = ringflash.Ring(), hf.enable(build()).eval()
    result = model.generate(**prompts("single"), max_new_tokens=4, ring=ring, return_dict_in_generate=True)
    cache = result[hf.internals.CACHE]
    longer = torch.cat([result.sequences, result.sequences[:, :5]], 1)
    held = cache.layers[0].own_tokens
    more = model.generate(
        longer, attention_mask=torch.ones_like(longer), max_new_tokens=3, **{hf.internals.CACHE: cache}
    )
    with pytest.raises(ValueError, match=r"only inside model\.generate"):
        model(longer[:, -1:], **{hf.internals.CACHE: cache})
    return held, longer.cpu(), more.cpu()


def test_each_rank_keeps_its_share_and_a_conversation_can_go_on():
    (first, longer, more), (second, *_) = ranks.run(2, shares_and_exchanges)
    assert (first, second) == (12, 12)
    assert torch.equal(more, build().eval().generate(longer.to(models.DEVICE), max_new_tokens=3).cpu())


def sampled():
    ring, model = ringflash.Ring(), hf.enable(build())
    torch.manual_seed(ring.rank)
    return [generated(model, "single", do_sample=True, temperature=3.0, ring=ring)[0] for _ in range(2)]


def test_ranks_sample_alike_whatever_their_seeds_and_anew_in_each_call():
    ours, theirs = ranks.run(2, sampled)
    assert torch.equal(torch.stack(ours), torch.stack(theirs))
    assert not torch.equal(*ours)


def refusals():
    ring, model = ringflash.Ring(), hf.enable(build()).eval()
    ids = prompts("single")["input_ids"]
    with pytest.raises(ringflash.RingMismatchError, match="rank 1"):
        model.generate(ids.roll(ring.rank), max_new_tokens=2, ring=ring)
    with pytest.raises(ringflash.RingMismatchError, match="max_new_tokens"):
        model.generate(ids, max_new_tokens=2 + ring.rank, ring=ring)
    with pytest.raises(ValueError, match="cache_implementation='static' does not work across a ring"):
        model.generate(ids, max_new_tokens=2, ring=ring, cache_implementation="static")
    with pytest.raises(ValueError, match="padded on the left"):
        model.generate(ids, attention_mask=(torch.arange(21) < 9)[None].to(ids), max_new_tokens=2, ring=ring)
    model.generation_config.update(max_time=60.0, cache_implementation="static")
    with pytest.raises(ValueError, match=r"max_time=60\.0 does not work across a ring"):
        model.generate(ids, max_new_tokens=2, ring=ring)
    assert model.generate(ids, max_new_tokens=2, ring=ring, max_time=None).shape == (1, 23)


def test_what_cannot_work_across_a_ring_is_refused_on_every_rank():
    ranks.run(2, refusals)
