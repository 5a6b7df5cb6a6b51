"""Each trainer's SGD updates and logs on rings equal those of TRL's own in one process."""

import functools
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import trl

from tests import ranks
from tests.integrations.hf import catalog
from tests.integrations.trl.jobs import (
    KINDS,
    ONLINE,
    assert_same_run,
    clean_state,
    data_for,
    finish,
    save_model,
    tokenizer,
    trained,
    trainer_of,
)

HYBRID = "qwen3_5_text"


def settings_of(kind, rings, rows):
    """With two rings, two micro-batches a step. An evaluation ends with a short batch, on one ring."""
    settings = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": rings}
    if (kind, rings) == ("Reward", 1):  # Steps on two pairs amplify TRL's own rounding past the tolerance.
        settings["per_device_train_batch_size"] = 8
    if kind in ("GRPO", "RLOO"):
        return settings | {"held_out": data_for(kind, 4), "per_device_eval_batch_size": rows}
    return settings | {"held_out": data_for(kind, 5), "per_device_eval_batch_size": 2}


def kl_pairs_among(rows):
    """KTO mismatches prompts and completions within a device's rows, which are a ring's on our side."""
    prepare = trl.KTOTrainer._prepare_dataset

    def in_blocks(trainer, dataset, tokenizer, args, name):
        with patch.object(args, "per_device_train_batch_size", rows):
            return prepare(trainer, dataset, tokenizer, args, name)

    return patch.object(trl.KTOTrainer, "_prepare_dataset", in_blocks)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    @functools.cache
    def run(kind, family, rings):
        folder = save_model(tmp_path_factory.mktemp("job"), kind, family)
        with clean_state(), kl_pairs_among(2) if kind == "KTO" else nullcontext():
            return folder, finish(trainer_of(folder, kind, None, **settings_of(kind, rings, 2 * rings)), None)

    return run


def cases():
    for rings in (2, 1):
        for family in ("llama", HYBRID):
            for engine in ("ddp", "zero3", "fsdp"):
                if family == HYBRID and (rings, engine) in [(2, "ddp"), (1, "zero3"), (1, "fsdp")]:
                    continue  # A hybrid runs once under each engine.
                is_quick = (rings, family, engine) == (2, "llama", "ddp")
                yield pytest.param(rings, family, engine, marks=() if is_quick else pytest.mark.slow)


def cases_of_trainers():
    """The last three trainers run a hybrid as the first four do, so they try it under one engine."""
    for kind in KINDS:
        for case in cases():
            rings, family, engine = case.values
            if kind in KINDS[:4] or family != HYBRID or (rings, engine) == (1, "ddp"):
                yield pytest.param(kind, *case.values, marks=case.marks)


@pytest.mark.parametrize(("kind", "rings", "family", "engine"), list(cases_of_trainers()))
def test_rings_of_two_update_and_log_as_one_process(stock, kind, rings, family, engine):
    folder, want = stock(kind, family, rings)
    got = ranks.run(2 * rings, trained, folder, kind, engine, **settings_of(kind, rings, 2))[0]
    # Rows are padded to the longest of a ring's batch, and samples are sorted into micro-batches by ring.
    by_batch = ["total_flos", *(["entropy", "kl"] if kind in ONLINE else [])] if rings > 1 else []
    by_engine = (
        ["total_flos"] if engine == "zero3" else []
    )  # Trainer counts no weights that ZeRO 3 has split.
    assert_same_run(got, want, but=by_batch + by_engine)


@pytest.mark.parametrize(("rings", "family", "engine"), list(cases()))
def test_packed_documents_update_as_if_each_ran_alone(tmp_path, rings, family, engine):
    """The eight documents fill four rows, and each step sees them all."""
    save_model(tmp_path, "SFT", family)
    packing = {"packing": True, "padding_free": True, "max_length": 35, "gradient_accumulation_steps": rings}
    got = ranks.run(
        2 * rings, trained, tmp_path, "SFT", engine, per_device_train_batch_size=4 // rings**2, **packing
    )
    want = trained(tmp_path, "SFT", per_device_train_batch_size=1, gradient_accumulation_steps=8)
    assert_same_run(got[0], want, compared={"loss", "num_tokens", "epoch"})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO", "Distillation"])
def test_under_fsdp_a_multimodal_models_untied_head_updates_as_in_one_process(tmp_path, kind):
    """Accelerate makes such a head a unit of its own, which TRL never calls."""
    model = catalog.build("qwen3_5", tie_word_embeddings=False)
    model.save_pretrained(tmp_path / "start")
    model.lm_head.weight.data *= 2
    model.save_pretrained(tmp_path / "teacher")
    settings = {"per_device_train_batch_size": 4, "given": {"processing_class": tokenizer()}}
    if kind == "Distillation":  # Sampling leaves the head gathered for the first micro-batch.
        settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    got, want = (
        ranks.run(2, trained, tmp_path, kind, "fsdp", **settings)[0],
        trained(tmp_path, kind, **settings),
    )
    assert want.update["lm_head.weight"].any()
    assert_same_run(got, want)
