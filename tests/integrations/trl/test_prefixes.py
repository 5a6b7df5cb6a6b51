"""TRL's fused head and the trainers give stock's results when shared prefixes are computed once."""

import pytest
import torch
from trl.trainer.utils import add_fused_lm_head

import ringflash
from ringflash.integrations import hf
from ringflash.integrations.trl import fused_head
from tests import ranks
from tests.integrations.hf import models
from tests.integrations.hf.test_prefixes import assert_same_gradients, counting, texts_of
from tests.integrations.trl import jobs
from tests.trees import SHAPES, size_of


def compare(has_supports):
    ours, stock = hf.enable(models.build("mixtral")), models.build("mixtral")
    for model in (ours, stock):
        add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
    batch = models.padded(texts_of("random"))
    batch["labels"][::2, :15] = -100
    if has_supports:  # Each row was sampled from candidates of its own, also in a shared prefix.
        ids = batch["input_ids"]
        others = (ids + 1 + torch.arange(len(ids))[:, None]) % models.VOCABULARY
        batch["support_ids"] = torch.stack([ids, others], 2)
    options = {"fused_lm_head": True, "output_router_logits": True, "router_aux_loss_coef": 5.0}
    batch = models.on_device(batch) | options
    with counting(ours) as embedded, fused_head.on_ring(ours, ringflash.Ring()):
        got, want = ours(**batch), stock(**batch)
    for name in ("log_probs", "entropy", "is_top1", "label_mask", "aux_loss", "loss"):
        torch.testing.assert_close(got[name], want[name], rtol=1e-4, atol=1e-4)
    got.loss.backward()
    want.loss.backward()
    assert_same_gradients(ours, stock)
    return embedded[-1]


@pytest.mark.slow
@pytest.mark.parametrize("has_supports", [False, True])
def test_each_row_has_its_own_scores_and_counts_in_the_balancing_loss(has_supports):
    assert sum(ranks.run(2, compare, has_supports)) == size_of(SHAPES["random"])


DOCUMENT = jobs.texts(30)[0]
QUESTIONS = [DOCUMENT + question for question in jobs.texts(2, 5, 3, 1, 4, 2, 6, 3, seed=5)]


def trained_on_trees(folder, kind, **settings):
    """The run, and the tokens that this rank embedded in its last call."""
    with jobs.clean_state():
        trainer = jobs.trainer_of(folder, kind, "ddp", **settings)
        with counting(trainer.model) as embedded:
            return jobs.finish(trainer, "ddp"), embedded[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "family"),
    [("SFT", "qwen3_5_text"), ("Reward", "llama"), ("GRPO", "gemma3_text"), ("Distillation", "llama")],
)
def test_a_trainer_computes_a_document_once_for_all_questions_on_it(tmp_path, kind, family):
    settings = {"data": jobs.data_for(kind) | {"prompt": QUESTIONS}, "per_device_train_batch_size": 4}
    (got, first), (_, second) = ranks.run(
        2, trained_on_trees, jobs.save_model(tmp_path, kind, family), kind, **settings
    )
    jobs.assert_same_run(got, jobs.trained(tmp_path, kind, **settings))
    assert first + second < 4 * 30
