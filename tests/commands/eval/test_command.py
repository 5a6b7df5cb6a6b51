"""`ringflash eval`."""

import contextlib
import io
import json
import shutil
from unittest.mock import Mock

import peft
import pytest
import torch
import transformers

from ringflash.commands import main as command_line
from ringflash.commands.eval import plot
from ringflash.commands.eval.options import Options
from ringflash.commands.eval.report import Report, Result
from ringflash.commands.eval.retrieval import Cell, Prompts
from ringflash.commands.options import parse
from ringflash.commands.train.evaluation import Range
from tests import ranks
from tests.commands.train.runs import logged_to_wandb, pretrained, recipe, settings, train

ROWS = [torch.randint(256, (n,), generator=torch.Generator().manual_seed(n)) for n in (9, 50, 300)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model, an adapter of it as PEFT saves one, and data of which every third token is no target."""
    pretrained(folder := tmp_path_factory.mktemp("eval"))
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(stock(folder / "base"), config).save_pretrained(folder / "adapter")
    records = [{"input_ids": row.tolist(), "labels": labels_of(row).tolist()} for row in ROWS]
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def labels_of(row):
    return row.masked_fill(torch.arange(len(row)) % 3 == 2, -100)


def output(*flags):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        command_line._run(["eval", *map(str, flags)])
    return out.getvalue()


@pytest.mark.parametrize(("size", "name"), [(2, "base"), (1, "adapter")])
def test_its_figures_are_those_of_a_stock_computation(folder, tmp_path, size, name):
    flags = ["--model", folder / name, "--data", folder / "data.jsonl", "--tokens", 150, "--documents", 2]
    flags += ["--depths", 0, 1, "--trials", 1, "--dtype", "float32", "--json", tmp_path / "eval.json"]
    table, *others = ranks.run(size, output, *flags)
    results, model = json.loads((tmp_path / "eval.json").read_text()), stock(folder / name)

    by_position = [[] for _ in range(150)]
    for row in (ROWS[1], ROWS[2][:150]):
        log_probs = model(row[None]).logits[0].log_softmax(1)
        for position in (n for n in range(1, len(row)) if n % 3 != 2):
            by_position[position].append(-log_probs[position - 1, row[position]].item())
    edges = [(0, 15), (16, 31), (32, 63), (64, 127), (128, 149)]
    assert [(x["first"], x["last"]) for x in results["loss_by_position"]] == [*edges[:-1], (128, 148)]
    for x, (first, last) in zip(results["loss_by_position"], edges, strict=True):
        losses = [loss for found in by_position[first : last + 1] for loss in found]
        assert (x["targets"], x["loss"]) == (len(losses), pytest.approx(sum(losses) / len(losses), rel=1e-4))
        assert f"{x['loss']:.4f}" in table

    prompts = Prompts(transformers.AutoTokenizer.from_pretrained(folder / "base"), seed=0)
    for x, depth in zip(results["retrieval"], (0, 1), strict=True):
        ids = torch.tensor([prompts.make(150, depth, 0).ids])
        loss = model(ids, labels=ids.masked_fill(torch.arange(150) < 144, -100)).loss.item()
        assert x == {
            "length": 150,
            "depth": depth,
            "trials": 1,
            "found": 0,
            "loss": pytest.approx(loss, rel=1e-4),
        }
    assert not any(others)


RESULT = Result("$a_b$", 20, [Range(0, 15, 1, 3.0), Range(16, 31, 3, 2.0)], [Cell(512, 0.5, 4, 3, 0.1)])
REPORT = Report([RESULT])


def test_the_plot_has_both_panels(tmp_path):
    plot.draw(REPORT, tmp_path / "plot.svg")
    drawing = (tmp_path / "plot.svg").read_text()
    assert all(text in drawing for text in ("Loss by position", "the model's context", "3/4", "$a_b$"))


@pytest.mark.slow
def test_wandb_gets_the_same_figures(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    with ranks.Pool(1, start=False) as pool:  # W&B reads its variables once a process.
        pool.run(REPORT.log_to_wandb, "project", {})
    first, second, last = logged_to_wandb(tmp_path)
    assert [(float(x["position"]), float(x["loss_by_position"])) for x in (first, second)] == [
        (15, 3),
        (31, 2),
    ]
    assert (float(last["loss"]), float(last["retrieval/512/0.5"])) == (2.25, 0.75)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tokens", 1], "--tokens is 1"),
        (["--depths", 50], "from 0 to 1"),
        (["--lengths", 200], "from 1 to --tokens"),
        (["--tasks", "retrieval", "--lengths", 9], "cannot hold the fact"),
        (["--tasks", "retrieval", "--data", "a"], "--tasks leaves out"),
        (["--split", "test"], "--split and --text-column choose from --data"),
        (["--tasks", "los"], "los"),
        (["--plot", "a.txt"], "must end in"),
    ],
)
def test_a_bad_option_is_named(folder, flags, message):
    with pytest.raises(ValueError, match=message):
        output("--model", folder / "base", "--tokens", 150, "--ranks", 1, *flags)


@pytest.mark.parametrize(
    ("flag", "message"), [("--exclude", "leaves nothing out"), ("--text-column", "is read as prose")]
)
def test_a_reading_option_without_effect_is_refused(folder, tmp_path, flag, message):
    (tmp_path / "a.txt").write_text("Some text.")
    with pytest.raises(ValueError, match=message):
        output("--model", folder / "base", "--tokens", 150, "--ranks", 1, "--data", tmp_path, flag, "typo")


def loss_of(model, ids):
    return model(ids[None], labels=labels_of(ids)[None]).loss.item()


def test_several_models_and_a_scaling_stand_in_one_table_and_one_plot(folder, tmp_path):
    base, adapter, scaling = folder / "base", folder / "adapter", {"rope_type": "linear", "factor": 8.0}
    flags = ["--model", base, adapter, "--rope-scaling", json.dumps(scaling), "--data", folder / "data.jsonl"]
    flags += ["--tokens", 150, "--documents", 1, "--depths", 0, "--trials", 1, "--dtype", "float32"]
    [table] = ranks.run(1, output, *flags, "--json", tmp_path / "eval.json", "--plot", tmp_path / "plot.svg")

    rope = stock(base).config.rope_parameters | scaling
    scaled = transformers.AutoModelForCausalLM.from_pretrained(base, rope_parameters=rope)
    losses = [loss_of(model, ROWS[2][:150]) for model in (stock(base), scaled, stock(adapter))]
    results = json.loads((tmp_path / "eval.json").read_text())
    assert [x["loss"] for x in results] == pytest.approx(losses, rel=2e-6) and abs(
        losses[1] / losses[0] - 1
    ) > 1e-5
    [last_row] = (line.split() for line in table.splitlines() if line.split()[0] == "all")
    assert last_row[2:] == [f"{x['loss']:.4f}" for x in results]
    names = [str(base), f"{base} + rope_type linear, factor 8.0", str(adapter)]
    assert [x["model"] for x in results] == names
    assert all(name in (tmp_path / "plot.svg").read_text() for name in names)


def results_of(folder, *flags):
    ranks.run(1, output, *flags, "--tasks", "loss", "--dtype", "float32", "--json", folder / "eval.json")
    return json.loads((folder / "eval.json").read_text())


def test_a_runs_own_data_is_measured_only_where_it_was_held_out(tmp_path):
    given = pretrained(tmp_path) | {
        "held_out": 0.2,
        "steps": 1,
        "tokens": 2048,
        "batch": 1,
        "tokenizer": None,
    }
    [row] = train(1, tmp_path, **given)
    before, after = results_of(tmp_path, recipe(tmp_path, **given))
    assert (before["loss"], after["loss"]) == pytest.approx(
        (row["initial_eval_loss"], row["eval_loss"]), rel=1e-4
    )
    flags = ["--model", tmp_path / "run/model", "--data", *settings(tmp_path)["data"], "--tokens", 2048]
    assert results_of(tmp_path, *flags)["loss"] == pytest.approx(row["eval_loss"], rel=1e-4)


def test_data_that_was_all_trained_on_is_refused(tmp_path):
    train(1, tmp_path, steps=1)
    flags = ["--model", tmp_path / "run/model", "--tokens", 96, "--tasks", "loss"]
    by_flag, by_recipe = [*flags, "--data", tmp_path / "data"], [recipe(tmp_path), *flags]
    of_a_step = shutil.copytree(tmp_path / "run/model", tmp_path / "run/exports/step-00000001/model")
    for arguments, message in (
        (by_flag, "trained on all of this"),
        (["--model", of_a_step, *by_flag[2:]], "trained on all of this"),
        (by_recipe, "neither eval_data nor held_out"),
    ):
        with pytest.raises(ValueError, match=message):
            output(*arguments, "--ranks", 1)


def test_no_document_that_a_run_was_trained_on_is_measured(tmp_path):
    """The run cuts its examples, and the file to evaluate on only overlaps with its data."""
    records = [json.dumps({"prompt": x, "completion": x * n}) for x, n in (("a", 200), ("b", 150), ("c", 20))]
    (tmp_path / "a.jsonl").write_text("\n".join(records[:2]))
    (tmp_path / "b.jsonl").write_text("\n".join(records[1:]))
    train(1, tmp_path, steps=1, data=(str(tmp_path / "a.jsonl"),), cache=str(tmp_path / "cache"))
    flags = ["--model", tmp_path / "run/model", "--tokens", 96, "--cache", tmp_path / "cache"]
    ranges = results_of(tmp_path, *flags, "--data", tmp_path / "b.jsonl")["loss_by_position"]
    assert sum(x["targets"] for x in ranges) == 20
    by_recipe = recipe(tmp_path, data=[str(tmp_path / "a.jsonl")], held_out=0.5)
    for arguments in (["--data", tmp_path / "a.jsonl", "--cache", tmp_path / "empty"], []):
        with pytest.raises(ValueError, match="trained on all of this"):
            output(*([] if arguments else [by_recipe]), *flags, *arguments, "--tasks", "loss", "--ranks", 1)


def test_a_recipes_tokenizer_reads_its_data_for_evaluation(folder, tmp_path):
    base = shutil.copytree(folder / "base", tmp_path / "base", ignore=shutil.ignore_patterns("tokenizer*"))
    (tmp_path / "held.txt").write_text("twelve bytes")
    changes = {"model": str(base), "model_config": None, "tokenizer": str(folder / "base")}
    path = recipe(tmp_path, **changes, eval_data=[str(tmp_path / "held.txt")], held_out=None)
    assert sum(x["targets"] for x in results_of(tmp_path, path)["loss_by_position"]) == 11


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (MemoryError("the weights do not fit"), "weights do not fit"),
        (torch.OutOfMemoryError(), "more --ranks"),
    ],
)
def test_running_out_of_memory_gets_the_advice_for_its_cause(folder, monkeypatch, error, advice):
    monkeypatch.setattr("ringflash.commands.loading.Pretrained.enabled_on", Mock(side_effect=error))
    with pytest.raises(MemoryError, match=advice):
        output("--model", folder / "base", "--data", folder / "data.jsonl", "--tokens", 150, "--ranks", 1)


def test_a_recipes_scaling_is_not_applied_again_to_its_trained_model(tmp_path):
    path = recipe(
        tmp_path, model="base", model_config=None, rope_scaling={"rope_theta": 1e6}, eval_data=["held"]
    )
    untrained, trained = (
        parse(Options, [path, *x], "eval", takes_recipe=True) for x in ([], ["--model", "run"])
    )
    assert (untrained["model"], untrained["data"], untrained["tokens"]) == (("base",), ("held",), 96)
    assert untrained["rope_scaling"] and "rope_scaling" not in trained


def test_the_losses_of_different_vocabularies_are_not_compared(folder, tmp_path):
    shutil.copytree(folder / "base", tmp_path, dirs_exist_ok=True)
    content = json.loads((tmp_path / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    first, second = list(vocabulary)[100:102]
    vocabulary[first], vocabulary[second] = vocabulary[second], vocabulary[first]
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match="cannot be compared"):
        output(
            "--model",
            folder / "base",
            tmp_path,
            "--data",
            folder / "data.jsonl",
            "--tokens",
            150,
            "--ranks",
            1,
        )
