"""Rollouts, tools, environments and rewards run once for a completion, and give one device's results."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
from trl.models import unwrap_model_for_generation

from ringflash.integrations import hf
from tests import ranks
from tests.integrations.hf.models import build
from tests.integrations.trl.agents import Account, add, by_group, by_rank_in_batch, calls, played, save_agent
from tests.integrations.trl.jobs import (
    assert_same_run,
    clean_state,
    finish,
    fixed_rollouts,
    reward,
    save_model,
    tokenizer,
    trained,
    trainer_of,
)
from tests.integrations.trl.test_trainers import LORA

slow = pytest.mark.slow
ENGINES = [pytest.param(engine, marks=slow) for engine in ("zero3", "fsdp")]


def assert_played_as_one_process(folder, kind, engine, rings, ring_size, rows, spread_by=None, **settings):
    """`rows` are those of all rings. Returns each rank's calls."""
    want, want_calls, want_table = played(folder, kind, None, per_device_train_batch_size=rows, **settings)
    settings |= {"given": settings["given"] | {"spread_by": spread_by}, "ring_size": ring_size}
    results = ranks.run(
        rings * ring_size, played, folder, kind, engine, per_device_train_batch_size=rows // rings, **settings
    )
    for got, _, table in results:
        assert_same_run(got, want, but=["total_flos"])
        assert table == want_table
    total = sum((of_rank for _, of_rank, _ in results), Counter())
    del total["made"], want_calls["made"]  # TRL makes one environment on each rank, to list its tools.
    assert total == want_calls
    return [of_rank for _, of_rank, _ in results]


def count_sampled_rows(trainer):
    generate = trainer.model.generate

    def counting(**inputs):
        calls["sampled"] += len(inputs["input_ids"])
        return generate(**inputs)

    trainer.model.generate = counting


def test_tools_and_rewards_that_share_state_run_as_on_one_device_and_all_ranks_sample(tmp_path):
    given = {"tools": [add], "reward_funcs": by_rank_in_batch}
    first, *others = assert_played_as_one_process(
        save_agent(tmp_path), "GRPO", "ddp", 1, 4, 8, given=given, prepare_trainer=count_sampled_rows
    )
    assert first["reward"] == 16 < first["tool"]
    assert all(x.keys() == {"sampled"} and 4 < x["sampled"] <= first["sampled"] for x in others)


@pytest.mark.parametrize("engine", ["ddp", *ENGINES])
def test_environments_spread_by_group_over_two_rings_whose_rollouts_differ_in_turns(tmp_path, engine):
    given = {"environment_factory": Account, "reward_funcs": by_group}
    each = assert_played_as_one_process(save_agent(tmp_path), "GRPO", engine, 2, 2, 8, "group", given=given)
    assert all(x["made"] == 2 and x["reset"] == x["get_reward"] == x["reward"] == 4 for x in each)
    assert len({x["step"] for x in each}) > 1


@slow
@pytest.mark.parametrize(("engine", "spread_by"), [("ddp", "completion"), ("zero3", None), ("fsdp", None)])
def test_distillation_rolls_out_each_environment_once(tmp_path, engine, spread_by):
    settings = {"given": {"environment_factory": Account}, "log_completions": True}
    each = assert_played_as_one_process(
        save_agent(tmp_path), "Distillation", engine, 1, 4, 2, spread_by, **settings
    )
    assert sorted(x["reset"] for x in each) == ([0, 0, 2, 2] if spread_by else [0, 0, 0, 4])


def counted_rollouts(prompts, trainer):
    calls["rollout"] += len(prompts)
    output = fixed_rollouts(prompts, trainer)
    masks = [[int(i != 1) for i in range(len(ids))] for ids in output["completion_ids"]]
    sandboxes = [lambda ids=ids: sum(ids) % 7 for ids in output["completion_ids"]]  # They cannot be pickled.
    return output | {"env_mask": masks, "sandbox": sandboxes}


async def from_sandbox(sandbox, **_):
    calls["reward"] += len(sandbox)
    return [run() for run in sandbox]


@slow
@pytest.mark.parametrize(("spread_by", "rollouts"), [(None, [12, 0]), ("group", [8, 4])])
def test_a_rollout_func_hands_its_own_fields_to_the_rewards(tmp_path, spread_by, rollouts):
    given = {"rollout_func": counted_rollouts, "reward_funcs": [reward, from_sandbox]}
    each = assert_played_as_one_process(
        save_model(tmp_path, "GRPO"), "GRPO", "ddp", 1, 2, 6, spread_by, given=given, data=None
    )
    assert [x["rollout"] for x in each] == rollouts


def unlike_rollouts(folder):
    def roll_out(prompts, trainer):
        return (counted_rollouts if dist.get_rank() else fixed_rollouts)(prompts, trainer)

    given = {"rollout_func": roll_out, "spread_by": "group"}
    with pytest.raises(ValueError, match=r"rollout_func returned different fields.*env_mask"):
        trained(folder, "GRPO", "ddp", per_device_train_batch_size=4, given=given)


@slow
def test_a_mask_that_only_some_ranks_rollouts_return_is_refused(tmp_path):
    ranks.run(2, unlike_rollouts, save_model(tmp_path, "GRPO"))


def sampling_rollouts(prompts, trainer):
    """It samples each prompt in a thread of its own, as concurrent agents would."""
    prompt_ids = [[5 + row % 2, *ids] for row, ids in enumerate(trainer.processing_class(prompts).input_ids)]
    with (
        unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator) as model,
        ThreadPoolExecutor(2) as threads,
    ):
        rows = [torch.tensor([ids], device=trainer.accelerator.device) for ids in prompt_ids]
        whole = list(threads.map(partial(model.generate, max_new_tokens=3), rows))
    calls["rollout"] += len(prompts)
    completions = [row[0, len(ids) :].tolist() for row, ids in zip(whole, prompt_ids, strict=True)]
    return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None}


@slow
@pytest.mark.parametrize(("engine", "adapter"), [("zero3", {}), ("fsdp", {}), ("fsdp", LORA)])
def test_a_rollout_func_may_generate_with_sharded_weights(tmp_path, engine, adapter):
    given = {"rollout_func": sampling_rollouts} | adapter
    assert_played_as_one_process(
        save_model(tmp_path, "GRPO"), "GRPO", engine, 1, 2, 2, given=given, data=None
    )


def reward_with_collective(completion_ids, **_):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, completion_ids)
    return [x / sum(map(len, everyone)) for x in reward(completion_ids)]


def rollouts_with_collective(prompts, trainer):
    accelerator = trainer.accelerator
    places = accelerator.gather(torch.tensor([accelerator.process_index], device=accelerator.device))
    assert places.tolist() == list(range(accelerator.num_processes))
    assert accelerator.gather_for_metrics([accelerator.process_index]) == places.tolist()
    assert accelerator.num_processes * len(prompts) == 4
    return fixed_rollouts(prompts, trainer)


@slow
def test_a_collective_works_if_every_rank_has_rows_and_is_refused_otherwise(tmp_path):
    given = {"reward_funcs": reward_with_collective, "rollout_func": rollouts_with_collective}
    run = trained, save_model(tmp_path, "GRPO"), "GRPO", "ddp"
    got = ranks.run(2, *run, per_device_train_batch_size=4, given=given | {"spread_by": "group"})[0]
    assert any(x.any() for x in got.update.values())
    with pytest.raises(ValueError, match=r'torch.distributed.all_gather_object.*spread_by="completion"'):
        ranks.run(2, *run, per_device_train_batch_size=4, given=given)


def judged_by_model(folder, engine, on_ring=False):
    rows = []

    def count(_, __, inputs):
        rows.append(len(inputs["input_ids"]))

    with clean_state():
        given = {"reward_funcs": [str(folder / "judge"), reward]}
        settings = {"ring_size": 4, "per_device_train_batch_size": 2, "given": given}
        trainer = trainer_of(folder, "RLOO", engine, **settings)
        judge = trainer.reward_funcs[0]
        if on_ring:
            hf.enable(judge, ring=trainer.ring)
        judge.register_forward_pre_hook(count, with_kwargs=True)
        return finish(trainer, engine), sum(rows)


@slow
@pytest.mark.parametrize(
    ("engine", "on_ring", "rows"),
    [("ddp", False, [2, 0, 2, 0]), ("zero3", False, [2] * 4), ("ddp", True, [4] * 4)],
    ids=["whole weights", "sharded weights", "a ring of its own"],
)
def test_a_rings_ranks_share_a_reward_models_rows(tmp_path, engine, on_ring, rows):
    build("llama", "cpu", kind="ForSequenceClassification", num_labels=1).save_pretrained(tmp_path / "judge")
    tokenizer().save_pretrained(tmp_path / "judge")
    results = ranks.run(4, judged_by_model, save_model(tmp_path, "RLOO"), engine, on_ring)
    assert [count for _, count in results] == rows
    assert_same_run(results[0][0], judged_by_model(tmp_path, None)[0], but=["total_flos"])


def test_an_unknown_way_to_spread_is_refused(tmp_path):
    with clean_state(), pytest.raises(ValueError, match="spread_by is 'rank', but must be \"group\""):
        trainer_of(save_model(tmp_path, "GRPO"), "GRPO", "ddp", 1, given={"spread_by": "rank"})
