import pytest
import torch

import ringflash
from ringflash.integrations import hf
from tests import ranks
from tests.integrations.hf import models
from tests.integrations.hf.models import assert_same, build, documents, packed
from tests.integrations.hf.test_families import TEXTS, sharded_step, stock_step

_SCALED = {"factor": 4.0, "original_max_position_embeddings": 30}
ROPES = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "yarn": _SCALED,
    "llama3": _SCALED | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "longrope": _SCALED | {"short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 4.0, 8.0]},
}


@pytest.mark.parametrize("kind", ROPES)
def test_rope_scales_by_the_whole_sequence(kind):
    """One rank stops before position 30, where `dynamic` and `longrope` begin to scale."""
    rope = {"rope_type": kind, "rope_theta": 100.0, **ROPES[kind]}
    changes = {"rope_parameters": rope, "max_position_embeddings": 30 if kind == "dynamic" else 120}
    texts = documents(36)
    assert_same(
        ranks.run(2, sharded_step, "llama", changes, packed(texts))[0], stock_step("llama", changes, texts)
    )


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_a_whole_batchs_padding_counts_into_its_length_as_in_stock(kind):
    """Only the rows' padding reaches past position 30."""
    rope = {"rope_type": kind, "rope_theta": 100.0, **ROPES[kind]}
    changes = {"rope_parameters": rope, "max_position_embeddings": 30 if kind == "dynamic" else 120}
    batch = {name: x[:2].to(models.DEVICE) for name, x in models.padded(documents(20, 14, 40)).items()}
    ours, stock = hf.enable(build(**changes), ring=ringflash.Ring()), build(**changes)
    torch.testing.assert_close(ours(**batch).loss, stock(**batch).loss, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_positions_that_start_at_100_are_kept(family):
    got = ranks.run(2, sharded_step, family, {}, packed(TEXTS, first_position=100))[0]
    assert_same(got, stock_step(family, {}, first_position=100))


@pytest.mark.parametrize("cast_first", [False, True])
def test_angles_near_a_million_survive_a_cast_to_bfloat16(cast_first):
    positions = torch.arange(999_990, 1_000_000, device=models.DEVICE)[None]
    like = torch.zeros(1, dtype=torch.bfloat16, device=models.DEVICE)
    exact = build().model.rotary_emb(like, positions)
    model = hf.enable(build().bfloat16()) if cast_first else hf.enable(build()).bfloat16()
    cos, sin = model.model.rotary_emb(like, positions)
    torch.testing.assert_close((cos, sin), exact)
    assert (cos[0, 1:] != cos[0, :-1]).any(1).all()


@pytest.mark.parametrize(
    "change", [lambda x: x.inv_freq.div_(4), lambda x: setattr(x, "inv_freq", x.inv_freq / 4)]
)
@pytest.mark.parametrize("afterwards", [lambda x: x, lambda x: x.bfloat16().float(), hf.enable])
def test_frequencies_that_are_changed_after_enable_are_used(change, afterwards):
    ours, stock = hf.enable(build()), build()
    for model in (ours, stock):
        change(model.model.rotary_emb)
    positions, like = torch.arange(200, device=models.DEVICE)[None], torch.zeros(1, device=models.DEVICE)
    got, want = (x.model.rotary_emb(like, positions) for x in (afterwards(ours), stock))
    torch.testing.assert_close(got, want)
