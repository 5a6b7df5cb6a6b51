"""Distillation keeps both models' hidden states on their shards."""

from unittest.mock import patch

import pytest

from ringflash.integrations import hf
from ringflash.integrations.trl import internals
from ringflash.ring.layout import Layout
from tests import ranks
from tests.integrations.hf.models import build
from tests.integrations.trl.jobs import (
    assert_same_run,
    clean_state,
    data_for,
    finish,
    save_model,
    trained,
    trainer_of,
)


def watched(folder, **settings):
    """Also returns how many tokens went through the heads here, and the widths of all that was gathered."""
    with (
        clean_state(),
        patch.object(
            internals, "divergence_loss", autospec=True, side_effect=internals.divergence_loss
        ) as loss,
        patch.object(Layout, "gather", autospec=True, side_effect=Layout.gather) as gather,
    ):
        trainer = trainer_of(folder, "Distillation", "ddp", 4, **settings)
        hf.enable(trainer.teacher_models[None], strategy="striped")
        result = finish(trainer, "ddp")
    tokens = sum(call.kwargs["teacher_hidden_states"].shape[1] for call in loss.call_args_list)
    return result, tokens, {call.args[1].shape[-1] for call in gather.call_args_list}


def test_each_token_meets_the_heads_on_one_rank_even_if_the_teacher_holds_it_on_another(tmp_path):
    settings = {"per_device_train_batch_size": 3, "max_completion_length": 9}
    results = ranks.run(4, watched, save_model(tmp_path, "Distillation"), **settings)
    want = trained(tmp_path, "Distillation", **settings)
    assert_same_run(results[0][0], want)
    completions = round(sum(3 * line.get("completions/mean_length", 0) for line in want.logs))
    assert max(tokens for _, tokens, _ in results) < sum(tokens for _, tokens, _ in results) == completions
    assert all(widths == {1} for _, _, widths in results)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "zero3"])
def test_each_row_learns_from_its_own_teacher_though_a_ring_may_have_none_for_one(tmp_path, engine):
    build("gemma2", "cpu").save_pretrained(save_model(tmp_path, "Distillation") / "other")
    settings = {
        "data": data_for("Distillation") | {"teacher_id": list("aaabbabb")},
        "given": {"teacher_model": {"a": str(tmp_path / "teacher"), "b": str(tmp_path / "other")}},
    }
    got = ranks.run(4, trained, tmp_path, "Distillation", engine, per_device_train_batch_size=2, **settings)[
        0
    ]
    want = trained(tmp_path, "Distillation", per_device_train_batch_size=4, **settings)
    assert_same_run(got, want, but=["total_flos"])
