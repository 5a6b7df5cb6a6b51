"""`--sampled-backward` in train and verify, and its benchmark."""

import contextlib
import io
import json
import re

import pytest
from transformers import AutoModelForCausalLM

from ringflash.commands import main as command_line
from ringflash.commands.options import parse
from ringflash.commands.train.options import Options
from ringflash.commands.verify import command as verify
from tests import ranks
from tests.commands.bench.test_commands import entrants, figures
from tests.commands.train import runs
from tests.kernels.sampling import peaked

TOKENS = 768


@pytest.fixture
def recipe(tmp_path):
    """A run on one long document, whose model attends to nearby tokens."""
    model = runs.pretrained(tmp_path, max_position_embeddings=TOKENS, attention_bias=True)
    peaked.attending_nearby(AutoModelForCausalLM.from_pretrained(model["model"])).save_pretrained(
        model["model"]
    )
    options = runs.settings(tmp_path, **model, tokens=TOKENS, join=True, batch=1, steps=3, lr=1e-3)
    (tmp_path / "recipe.yaml").write_text(json.dumps(options | {"save_every": 2}))
    return str(tmp_path / "recipe.yaml")


def run(*arguments):
    with peaked.however_small(), contextlib.redirect_stdout(io.StringIO()) as out:
        command_line._run([*map(str, arguments)])
    return out.getvalue()


@pytest.mark.parametrize(
    ("flags", "value"),
    [
        ("", False),
        ("--sampled-backward", True),
        ("--sampled-backward 1e-2", 0.01),
        ("--sampled-backward=.05", 0.05),
    ],
)
def test_the_flag_takes_a_tolerance_or_none_and_swallows_no_recipe(flags, value, tmp_path):
    (tmp_path / "r.yaml").write_text("steps: 7")
    options = Options(
        **parse(Options, [*flags.split(), str(tmp_path / "r.yaml")], "train", takes_recipe=True)
    )
    assert (options.sampled_backward, options.steps) == (value, 7)


@pytest.mark.parametrize(("text", "value"), [("yes", True), ("false", False), ("0.01", 0.01), ("1e-2", 0.01)])
def test_a_recipe_gives_it_too_and_a_flag_turns_it_off(text, value, tmp_path):
    (tmp_path / "r.yaml").write_text(f"sampled_backward: {text}")
    for flags, expected in ([], value), (["--no-sampled-backward"], False):
        given = parse(Options, [str(tmp_path / "r.yaml"), *flags], "train", takes_recipe=True)
        assert given == {"sampled_backward": expected}


@pytest.mark.parametrize("value", ["2", "1", "2%", "-0.1"])
def test_a_value_that_is_no_tolerance_is_refused(value):
    with pytest.raises(ValueError, match=r"sampled.backward"):
        Options(**parse(Options, ["--sampled-backward", value], "train", takes_recipe=True))


def test_a_run_has_the_exact_loss_counts_only_what_it_computes_and_resumes_the_same(recipe, tmp_path):
    def train(out, *flags):
        ranks.run(2, run, "train", recipe, "--out", tmp_path / out, *flags)
        return [json.loads(line) for line in (tmp_path / out / "metrics.jsonl").read_text().splitlines()]

    def flops(row):
        return row["tflops"] * row["step_seconds"]

    exact, sampled = train("exact", "--steps", 1)[-1], train("whole", "--sampled-backward", 0.5)
    first = next(row for row in sampled if row["step"] == 1)
    assert first["loss"] == exact["loss"] and first["grad_norm"] != exact["grad_norm"]
    assert first["tiles_kept"] < 0.95 and "tiles_kept" not in exact and flops(first) < flops(exact)
    train("parts", "--sampled-backward", 0.5, "--steps", 2)
    resumed = train("parts", "--sampled-backward", 0.5, "--resume", "--steps", 3)
    assert resumed[-1]["grad_norm"] == pytest.approx(sampled[-1]["grad_norm"], rel=1e-5)


def test_verify_shows_the_share_kept_and_the_errors(recipe):
    def percentages(tolerance):
        text = ranks.run(2, run, "verify", recipe, "--sampled-backward", tolerance)[0]
        assert f"{TOKENS} tokens in 1 document(s)" in text
        return [float(x) for x in re.findall(r"([\d.]+)%", text)]

    (kept, sampling, rounding, _), tight = percentages(0.5), percentages(1e-6)
    assert kept < tight[0] and sampling > 2 * tight[1] and rounding > 0


def test_verify_says_why_nothing_is_skipped(recipe, capsys):
    command_line._run(["verify", recipe, "--ranks", "1", "--tokens", "64", "--sampled-backward"])
    assert (
        "100% of attention's tiles. Attention is flat, or its calls on 1 rank(s)" in capsys.readouterr().out
    )


@pytest.mark.parametrize(("gpus", "flag", "expected"), [(1, True, 1), (8, True, 8), (8, False, 2)])
def test_verify_samples_on_the_ranks_that_train_would_start(gpus, flag, expected, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    assert verify.Options(model="any", sampled_backward=flag).ranks == expected


def test_verify_refuses_weights_that_would_be_random(tmp_path):
    runs.pretrained(tmp_path)
    (tmp_path / "base/model.safetensors").unlink()
    with pytest.raises(ValueError, match="these would be random"):
        run("verify", "--model", tmp_path / "base", "--ranks", 1, "--sampled-backward")


def test_the_benchmark_compares_errors_and_times_with_the_exact_pass(recipe, tmp_path, however_small):
    flags = ["--model", str(tmp_path / "base"), "--data", str(tmp_path / "data"), "--tokens", str(TOKENS)]
    flags += ["--tolerances", "0.2", "--rounds", "1", "--ring-size", "2"]
    found = figures(tmp_path, "sampling", *flags, "--tasks", "errors", "attention", "ring", "step")
    assert entrants(found) >= {"tolerance 0.2", "exact"}
    assert 0 < found[f"{TOKENS} tokens", "tolerance 0.2", "% error of dQ, worst layer"] < 40
    assert found[f"{TOKENS} tokens", "tolerance 0.2", "% of tiles kept"] < 100
