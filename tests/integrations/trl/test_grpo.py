"""GRPO on rings: sampling, groups of rewards, and the size of what is sampled at once."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import trl

from tests import ranks
from tests.integrations.trl.jobs import (
    assert_same_run,
    clean_state,
    fixed_rollouts,
    reward,
    save_model,
    trained,
    trainer_of,
)

SAMPLING = {"given": {"rollout_func": None}, "max_completion_length": 6}


def sampled(folder, engine, rows):
    """The completions and advantages of each micro-batch, and how many rows this rank sampled."""
    batches, generated = [], []
    settings = {
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": 2,
        "num_generations": 2 * rows,
    }
    given = SAMPLING["given"] | {
        "reward_funcs": lambda completions, **_: torch.rand(len(completions)).tolist()
    }
    with clean_state():
        trainer = trainer_of(folder, "GRPO", engine, **SAMPLING | settings | {"given": given})
        compute_loss, generate = trainer.compute_loss, trainer.model.generate

        def recording_loss(model, inputs, **options):
            batches.append(
                {name: inputs[name].tolist() for name in ("prompt_ids", "completion_ids", "advantages")}
            )
            return compute_loss(model, inputs, **options)

        trainer.compute_loss = recording_loss
        trainer.model.generate = lambda **inputs: (
            generated.append(len(inputs["input_ids"])) or generate(**inputs)
        )
        trainer.train()
    return batches, generated


@pytest.mark.parametrize(
    "engine", ["ddp", *(pytest.param(x, marks=pytest.mark.slow) for x in ("zero3", "fsdp"))]
)
def test_a_rings_ranks_share_the_sampling_and_get_the_same_completions_and_random_rewards(tmp_path, engine):
    results = ranks.run(4, sampled, save_model(tmp_path, "GRPO"), engine, rows=2)
    assert results[0] == results[1] != results[2] == results[3]
    batches, generated = results[0]
    assert generated == [2, 2]
    assert len({tuple(row) for batch in batches[:2] for row in batch["completion_ids"]}) == 4
    assert sum(batches[0]["advantages"] + batches[1]["advantages"]) == pytest.approx(0, abs=1e-4)


def reward_by_place(completion_ids, **_):
    return [x + i % 2 for i, x in enumerate(reward(completion_ids))]


@pytest.mark.slow
def test_a_ring_may_have_more_ranks_than_prompts(tmp_path):
    """Sampling only the likeliest token makes the completions those of one process."""
    given = SAMPLING["given"] | {"reward_funcs": reward_by_place}
    settings = SAMPLING | {"given": given, "top_k": 1, "per_device_train_batch_size": 2, "entropy_coef": 0.5}
    got = ranks.run(4, trained, save_model(tmp_path, "GRPO"), "GRPO", "ddp", ring_size=4, **settings)[0]
    assert_same_run(got, trained(tmp_path, "GRPO", **settings))


def numbered_rollouts(prompts, trainer):
    """A completion for each place in the whole batch, so that one group's differ from ring to ring."""
    first = trainer.accelerator.process_index * len(prompts)
    completions = [[5 + 3 * place, 1] for place in range(first, first + len(prompts))]
    return fixed_rollouts(prompts, trainer) | {"completion_ids": completions}


@pytest.mark.slow
def test_a_group_of_rewards_may_span_rings(tmp_path):
    settings = {"given": {"rollout_func": numbered_rollouts}, "num_generations": 4}
    save_model(tmp_path, "GRPO")
    got = ranks.run(4, trained, tmp_path, "GRPO", "ddp", per_device_train_batch_size=2, **settings)[0]
    assert_same_run(got, trained(tmp_path, "GRPO", per_device_train_batch_size=4, **settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "bnpo", "gradient_accumulation_steps": 2, "num_iterations": 2, "max_steps": 4},
        {"generation_batch_size": 8, "top_entropy_quantile": 0.2, "scale_rewards": "batch"},
    ],
    ids=["shuffled and reused", "a given generation batch"],
)
def test_one_ring_cuts_its_completions_into_the_micro_batches_of_one_process(tmp_path, settings):
    settings = settings | {"per_device_train_batch_size": 2}
    got = ranks.run(2, trained, save_model(tmp_path, "GRPO"), "GRPO", "ddp", **settings)[0]
    assert_same_run(got, trained(tmp_path, "GRPO", **settings))


def too_few(folder):
    with (
        clean_state(),
        pytest.raises(ValueError, match=r"1 ring\(s\) sample 1 completions.*num_generations=2"),
    ):
        trainer_of(folder, "GRPO", "ddp", per_device_train_batch_size=1)


@pytest.mark.slow
def test_a_batch_that_fills_a_group_only_if_ranks_are_counted_is_refused(tmp_path):
    ranks.run(2, too_few, save_model(tmp_path, "GRPO"))


def given_sizes(folder, kind):
    def sizes(config=None, **settings):
        name = f"ringflash.integrations.trl.{kind}Config"
        with clean_state(), patch(name, config) if config else nullcontext():
            args = trainer_of(folder, kind, "ddp", per_device_train_batch_size=2, **settings).args
        return args.generation_batch_size, args.steps_per_generation

    def made_before_the_import(*args, **settings):
        config = of_trl(*args, **settings)
        del config.given_generation_batch_size
        return config

    of_trl = getattr(trl, f"{kind}Config")
    assert sizes(generation_batch_size=6) == (6, 3)
    # TRL's own config has the same fields in these three cases.
    assert sizes(of_trl, gradient_accumulation_steps=2, generation_batch_size=8) == (8, 4)
    assert sizes(of_trl, gradient_accumulation_steps=2, steps_per_generation=2) == (4, 2)
    assert sizes(of_trl, gradient_accumulation_steps=2) == (4, 2)
    with pytest.raises(ValueError, match="generation_batch_size=5 is no multiple of the 2"):
        sizes(generation_batch_size=5)
    with pytest.raises(ValueError, match="generation_batch_size=8 was given or counted from the ranks"):
        sizes(made_before_the_import, generation_batch_size=8)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_a_given_generation_batch_holds_on_a_ring_in_trls_config_too(tmp_path, kind):
    ranks.run(2, given_sizes, save_model(tmp_path, kind), kind)
