"""What a run computes, whatever its engine and ranks, and what it leaves in its folder."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
import yaml

from ringflash.commands.options import parse
from ringflash.commands.train.options import Options
from tests import ranks
from tests.commands.train.runs import (
    TINY,
    assert_follows,
    column,
    engine,
    pretrained,
    refusal,
    rows,
    settings,
    train,
    train_here,
)
from tests.reference import HOPPER

CONFIGS = Path(__file__).parents[3] / "configs"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return folder, train(1, folder)


@pytest.mark.parametrize(
    ("name", "size", "changes"),
    [
        ("zero2", 2, {}),
        ("fsdp", 2, {"ring_size": 1, "checkpointing": True, "tiled_mlp": True}),
        pytest.param("zero3", 4, {"ring_size": 2, "checkpointing": True, "offload": True}, marks=slow),
        pytest.param("ddp", 4, {"ring_size": 1}, marks=slow),
        pytest.param("zero1", 4, {"head_parallel": 2}, marks=slow),
    ],
)
def test_no_engine_and_no_number_of_ranks_changes_a_result(tmp_path, alone, name, size, changes):
    assert_follows(train(size, tmp_path, **engine(name, tmp_path), **changes), alone[1])


@pytest.mark.parametrize(
    ("first", "then"),
    [
        (("zero2", 2), ("ddp", 1)),
        (("fsdp", 2), ("zero2", 2)),
        pytest.param(("ddp", 1), ("zero3", 4), marks=slow),
        pytest.param(("zero3", 2), ("fsdp", 4), marks=slow),
    ],
    ids=str,
)
def test_a_run_resumes_under_another_engine_and_number_of_ranks(tmp_path, alone, first, then):
    train(first[1], tmp_path, steps=3, resume=True, **engine(first[0], tmp_path))
    run_id = json.loads((tmp_path / "run/run.json").read_text())["id"]
    assert_follows(train(then[1], tmp_path, resume=True, **engine(then[0], tmp_path)), alone[1])
    assert json.loads((tmp_path / "run/run.json").read_text())["id"] == run_id


def test_a_run_learns_and_counts_each_token_once(alone):
    _, rows = alone
    assert column(rows, "tokens") == [2 * 96] * 6
    assert rows[0]["loss"] == pytest.approx(math.log(256), rel=0.02)
    assert rows[-1]["loss"] < 0.8 * rows[0]["loss"]


def test_epochs_count_tokens_however_few_or_uneven_the_documents(tmp_path):
    (tmp_path / "data").mkdir()
    for name, length in (("long.txt", 1900), ("short.txt", 100)):
        (tmp_path / "data" / name).write_text("x" * length)
    for steps in (1, 3):
        rows = train(1, tmp_path, tokens=90, steps=steps, resume=True)
    assert column(rows, "epochs") == pytest.approx([0.09, 0.18, 0.27], abs=0.001)


def test_the_export_is_a_trained_stock_model(alone):
    folder, rows = alone
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "run/model")
    ids = transformers.AutoTokenizer.from_pretrained(folder / "run/model")(
        (folder / "data/dedent.txt").read_text()[:96], return_tensors="pt"
    )["input_ids"]
    assert model(ids, labels=ids).loss < 0.8 * rows[0]["loss"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "holds another run. Pass --resume"),
        ({"resume": True, "seed": 1}, "would change the data's order"),
        ({"resume": True, "model_config": TINY | {"rms_norm_eps": 0.1}}, "rms_norm_eps is 0.1"),
        ({"resume": True, "data": (__file__,)}, "data is not what"),
        ({"resume": True, "model_config": None, "data": ()}, "the run's own --model"),
        ({"resume": True, "steps": 2}, "further on"),
        ({"resume": True, "model_config": {"hiden_size": 8}}, "Did you mean 'hidden_size'"),
    ],
)
def test_what_would_spoil_a_run_is_refused_and_changes_nothing(alone, changes, message):
    folder, _ = alone

    def contents():
        return {path: path.read_bytes() for path in (folder / "run").rglob("[!.]*") if path.is_file()}

    before = contents()
    assert ranks.run(1, refusal, settings(folder, **changes), message) and contents() == before


def test_held_out_loss_is_that_of_the_exported_model(tmp_path):
    (tmp_path / "held.txt").write_text(text := "import textwrap\nprint(textwrap.dedent(text))\n")
    rows = train(2, tmp_path, eval_data=(str(tmp_path / "held.txt"),), eval_every=2, save_every=2, keep=2)
    ids = torch.tensor([list(text.encode())])
    logits = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")(ids).logits
    losses = torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:], reduction="none").detach()
    loss = losses.mean().item()
    assert [rows[-1][f"eval_loss_from_{first}"] for first in (0, 16, 32)] == pytest.approx(
        [part.mean().item() for part in (losses[:15], losses[15:31], losses[31:])], rel=1e-4
    )
    assert [row["step"] for row in rows if "eval_loss" in row] == [2, 4, 6]
    assert (rows[-1]["eval_loss"], rows[-1]["eval_perplexity"]) == pytest.approx(
        (loss, math.exp(loss)), rel=1e-4
    )
    assert sorted(path.name[-1] for path in (tmp_path / "run/checkpoints").iterdir()) == ["4", "6"]


def test_rope_scaling_extends_the_context_and_is_exported(tmp_path):
    short = TINY | {"max_position_embeddings": 24}
    train(2, tmp_path, steps=1, model_config=short, rope_scaling={"rope_type": "yarn"})
    config = transformers.AutoConfig.from_pretrained(tmp_path / "run/model")
    assert (config.rope_parameters["rope_type"], config.rope_parameters["factor"]) == ("yarn", 4)
    assert config.max_position_embeddings == 96


@slow
@pytest.mark.parametrize(
    "path",
    sorted(CONFIGS.glob("recipes/*")) + sorted(CONFIGS.glob("deepspeed/*")),
    ids=lambda path: path.name,
)
def test_every_config_runs_on_a_tiny_model(tmp_path, path):
    given = (
        parse(Options, [str(path)], "train", takes_recipe=True)
        if path.suffix == ".yaml"
        else {"deepspeed": path}
    )
    Options(**given)
    assert path.suffix == ".json" or "\n# GPUs: " in path.read_text()
    given |= {"held_out": 0.2, "eval_data": (), "join": False}
    if "deepspeed" in given:
        given |= {"deepspeed": str(CONFIGS.parent / given["deepspeed"]), "engine": "deepspeed"}
    if given.get("lora_rank"):
        given |= pretrained(tmp_path)
    small = {
        "model": given["model"] if given.get("lora_rank") else None,
        "ring_size": None,
        "head_parallel": None,
        "steps": 2,
    }
    rows = train(
        2, tmp_path, **{k: v for k, v in given.items() if k not in ("data", "tokens", "batch")} | small
    )
    assert len(rows) == 2 and math.isfinite(rows[-1]["eval_loss"])


def test_the_sweeps_command_and_parameters_are_options_of_train(monkeypatch):
    monkeypatch.chdir(CONFIGS.parent)
    sweep = yaml.safe_load((CONFIGS / "sweep.yaml").read_text())
    flags = [f"--{name}={x.get('min') or x['values'][-1]}" for name, x in sweep["parameters"].items()]
    options = Options(**parse(Options, [*sweep["command"][2:-1], *flags], "train", takes_recipe=True))
    assert (options.lr, options.steps, options.weight_decay) == (2e-6, 100, 0.1) and options.held_out


def losses_of(size, out, **options):
    """The run that `ringflash train` makes with no other arguments."""
    ranks.run(size, train_here, {"out": str(out), **options})
    return torch.tensor(column(rows(out)))


@pytest.mark.gpu
@pytest.mark.gpu_gate
def test_at_32k_tokens_4_ranks_follow_one_ranks_loss(tmp_path):
    one, four = (losses_of(size, tmp_path / str(size), steps=20) for size in (1, 4))
    gap = (four / one - 1).abs().max()
    print(f"loss {one[0]:.3f} to {one[-1]:.3f}; 4 ranks differ by at most {gap:.3%}")
    assert gap < 0.01 and one[-1] < 0.7 * one[0]


@pytest.mark.skipif(not HOPPER, reason="needs an H100 or H200")
def test_a_run_in_fp8_ends_within_1_percent_of_bfloat16s_loss(tmp_path):
    usual, fp8 = (losses_of(1, tmp_path / str(p), steps=100, precision=p)[-10:].mean() for p in (None, "fp8"))
    print(f"mean loss of steps 91 to 100: {usual:.4f} in bfloat16, {fp8:.4f} in FP8")
    assert 0 < abs(fp8 / usual - 1) < 0.01
