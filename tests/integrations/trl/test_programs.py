"""The programs in train/, the loops in the docs, and real weights."""

import json
import re
from statistics import mean

import datasets
import peft
import pytest
import torch

import ringflash
from ringflash.integrations import trl as ours
from tests import ranks, test_docs
from tests.commands.train.test_jobs import run_program
from tests.integrations.hf.models import assert_same, build, stock_loss
from tests.integrations.test_engines import weights
from tests.integrations.trl.agents import save_agent
from tests.integrations.trl.jobs import clean_state, engine_arguments, save_model, texts

pytestmark = pytest.mark.slow

PROMPT, GOOD, BAD = texts(12, 5, 6)
QUESTION = {"prompt": [{"role": "user", "content": PROMPT}], "document": "w7 w8\nw9 w10", "answer": "w3"}


def cache_datasets_in(folder):
    datasets.config.HF_DATASETS_CACHE = folder


@pytest.mark.parametrize(
    ("program", "record", "options", "metric"),
    [
        ("trl_sft", {"completion": GOOD}, ["--tokens", "20", "--lr", "0.02"], "mean_token_accuracy"),
        ("trl_dpo", {"chosen": GOOD, "rejected": BAD}, ["--lr", "0.001"], "rewards/margins"),
        ("trl_grpo", {"answer": "w2"}, ["--tokens", "3", "--lr", "0.01"], "reward"),
        ("trl_agent", QUESTION, ["--tokens", "10", "--lr", "0.02"], "reward"),
    ],
)
def test_a_program_learns_and_saves(tmp_path, program, record, options, metric):
    (records := tmp_path / "records.jsonl").write_text((json.dumps({"prompt": PROMPT} | record) + "\n") * 16)
    if program == "trl_agent":
        save_agent(tmp_path, lambda token: {"name": "search", "arguments": {"word": f"w{token - 28}"}})
    else:
        save_model(tmp_path, "SFT")
    arguments = [
        str(tmp_path / "start"),
        str(records),
        "--out",
        str(tmp_path / "tuned"),
        *options,
    ]
    with ranks.Pool(2, start=False) as pool:
        pool.run(cache_datasets_in, tmp_path / "cache")
        output = pool.run(run_program, program, arguments)[0]
    values = [float(x) for x in re.findall(rf"'{metric}': '?([-\d.e]+)", output)]
    assert mean(values[-4:]) > mean(values[:4]) + 0.2
    if program == "trl_agent":
        assert float(re.findall(r"'tools/call_frequency': '?([\d.]+)", output)[0]) > 0
        assert set(re.findall(r"'tools/failure_frequency': '?([\d.]+)", output)) == {"0"}
    assert any((tmp_path / "tuned").glob("*.safetensors"))


def documented_loop(folder, heading):
    page = (test_docs.ROOT / "docs/trl.md").read_text().partition(f"# {heading}\n")[2]
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1].replace(test_docs.MODEL, str(folder))
    code = code.replace("Ring()", "Ring(size=2)").replace("AdamW", "SGD").replace("lr=1e-5", "lr=0.1")
    with clean_state():
        exec(code, names := {})
    return weights(names["model"]), [item["input_ids"] for item in names["data"]]


@pytest.mark.parametrize("heading", ["Accelerate", "Lightning"])
def test_a_documented_loop_updates_as_one_process_on_two_rings(tmp_path, heading):
    if heading == "Lightning" and 0 < torch.cuda.device_count() < 4:
        pytest.skip("Lightning needs a GPU for each rank")
    (stock := build(device="cpu", vocab_size=256)).save_pretrained(tmp_path)
    after, data = ranks.run(4, documented_loop, tmp_path, heading)[0]
    stock_loss(stock, data).backward()
    got = {name.removeprefix("module."): x for name, x in after.items()}
    parameters = dict(stock.named_parameters())
    assert_same(
        {name: (parameters[name].detach() - x) / 0.1 for name, x in got.items()},
        {name: x.grad for name, x in parameters.items()},
    )


COUNTRIES = "France Japan Kenya Peru Norway Egypt Cuba Nepal Spain Ghana Chile Iran"
CAPITALS = "Paris Tokyo Nairobi Lima Oslo Cairo Havana Kathmandu Madrid Accra Santiago Tehran"


def tuned_smollm2(folder, kind, metric):
    """The metric on four held-out countries, before and after four steps that teach a style of answer."""
    rows = []
    for country, city in zip(COUNTRIES.split(), CAPITALS.split(), strict=True):
        styled, usual = f"Aye, that be {city}, matey!", f"The capital of {country} is {city}."
        answers = {"completion": styled} if kind == "SFT" else {"chosen": styled, "rejected": usual}
        question = {"prompt": [{"role": "user", "content": f"What is the capital of {country}?"}]}
        rows.append(question | {name: [{"role": "assistant", "content": x}] for name, x in answers.items()})
    settings = {
        "optim": "adamw_torch",
        "learning_rate": 1e-3,
        "max_steps": 4,
        "per_device_train_batch_size": 2,
    }
    settings |= {"gradient_checkpointing": False, "model_init_kwargs": {"dtype": torch.float32}}
    with clean_state():
        trainer = getattr(ours, f"{kind}Trainer")(
            test_docs.MODEL,
            args=engine_arguments(getattr(ours, f"{kind}Config"), folder, "ddp", 2, **settings),
            train_dataset=datasets.Dataset.from_list(rows[:8]),
            eval_dataset=datasets.Dataset.from_list(rows[8:]),
            peft_config=peft.LoraConfig(
                r=8, lora_alpha=32, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
            ),
            ring=ringflash.Ring(),
        )
        before = trainer.evaluate()[metric]
        trainer.train()
        return before, trainer.evaluate()[metric]


@pytest.mark.hub
def test_sft_of_smollm2_on_two_ranks_lowers_the_held_out_loss(tmp_path):
    before, after = ranks.run(2, tuned_smollm2, tmp_path, "SFT", "eval_loss", timeout=800)[0]
    print(f"held-out loss {before:.3f} to {after:.3f}")
    assert after < 0.9 * before


@pytest.mark.hub
def test_dpo_of_smollm2_on_two_ranks_raises_the_held_out_reward_margin(tmp_path):
    before, after = ranks.run(2, tuned_smollm2, tmp_path, "DPO", "eval_rewards/margins", timeout=800)[0]
    print(f"held-out reward margin {before:.3f} to {after:.3f}")
    assert after > before + 0.1
