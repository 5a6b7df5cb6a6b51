import sys

import pytest

from ringflash.commands import main as command_line
from ringflash.commands.options import parse
from ringflash.commands.train.options import Options

RECIPE = """\
# A comment.
model: 007
data: [a b.txt, "no"]
lr: 1e-5
save-every: 10
checkpointing: yes
rope_scaling:
  rope_theta: 5e6
"""
MEANT = {
    "model": "007",
    "data": ("a b.txt", "no"),
    "lr": 1e-5,
    "save_every": 10,
    "checkpointing": True,
    "rope_scaling": {"rope_theta": 5e6},
}


@pytest.fixture
def read(tmp_path):
    def given(recipe, *flags):
        (path := tmp_path / "recipe.yaml").write_bytes(
            recipe if isinstance(recipe, bytes) else recipe.encode()
        )
        return parse(Options, [str(path), *flags], "train", takes_recipe=True)

    return given


@pytest.mark.parametrize(
    "recipe",
    [
        RECIPE,
        RECIPE.encode("utf-8-sig"),
        RECIPE.replace("\n", "\r\n").encode("utf-16"),
        RECIPE.replace("  ", "\t").replace("lr: ", "lr:\t").replace("\n", "\t\n"),
        f"---\n{RECIPE}steps:\n",
    ],
    ids=["clean", "mark", "utf-16", "tabs", "a key without a value"],
)
def test_a_recipe_reads_the_same_however_it_is_saved(read, recipe):
    assert read(recipe) == MEANT


def test_the_options_type_decides_what_a_value_means(read):
    given = read("out: 1e5\nsteps: '5'\nresume: 'on'\ndata: 1.0\nkeep: [3]", "--offload")
    assert given == {"out": "1e5", "steps": 5, "resume": True, "data": ("1.0",), "keep": 3, "offload": True}


def test_a_tilde_is_the_home_folder_in_every_path(read, monkeypatch):
    monkeypatch.setenv("HOME", "/home/a")
    given = read("model: ~/m\ndata: [~/d, e]\nexclude: ~/x", "--tokenizer=~/t")
    paths = {"model": "/home/a/m", "data": ("/home/a/d", "e"), "tokenizer": "/home/a/t"}
    assert given == paths | {"exclude": ("~/x",)}


def test_a_repeated_flag_adds_to_a_list_and_replaces_a_pair(read):
    given = read(RECIPE, "--data", "a", "--betas", "0", "0", "--data=007", "--betas", "0.5", "0.9")
    assert (given["data"], given["betas"]) == (("a", "007"), (0.5, 0.9))


def test_flags_win_over_the_recipe(read):
    for words in (["--checkpointing", "auto"], ["--checkpointing=auto"]):
        assert read(RECIPE, *words) == MEANT | {"checkpointing": "auto"}
    assert read("checkpointing: auto", "--checkpointing") == {"checkpointing": True}
    assert read("checkpointing: auto") == {"checkpointing": "auto"}
    given = read(RECIPE, "--lr", "0.5", "--no-checkpointing", "--out=null", "--data", "[x]", "a: b")
    assert given == MEANT | {"lr": 0.5, "checkpointing": False, "out": "null", "data": ("[x]", "a: b")}


@pytest.mark.parametrize(
    "line, complaint",
    [
        ("tokns: 5", "Did you mean 'tokens'"),
        ("learning_rate: 5", "Did you mean 'lr'"),
        ("steps: many", "steps"),
        ("steps: 1.5", "steps"),
        ("engine: zero", "engine"),
        ("resume: maybe", "not boolean"),
        ("out: [a", "not a valid recipe"),
        ("out: !!python/name:os.sep", "python/name"),
        ("out: {a: b}", "Expected str"),
        ("out: [a, b]", "Expected str"),
        ("model_config: 5", "model_config"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_in_a_recipe_is_named_with_its_line(read, line, complaint):
    with pytest.raises(ValueError, match=rf"recipe\.yaml, line 9.*{complaint}"):
        read(RECIPE + line)


ALIASES = ", ".join(f"k{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(40))


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("lr: 1", "'lr' appears twice"),
        ("save_every: 1", "'save_every' appears twice"),
        ("model_config: {a: 1, a: 2}", "'a' appears twice"),
        ("model_config: " + "[" * 30_000, "recursion"),
        (f"model_config: {{k: &a0 x, {ALIASES}}}", "aliases"),
    ],
    ids=lambda value: value[:20],
)
def test_a_recipe_that_repeats_a_key_or_would_grow_huge_is_refused(read, line, complaint):
    with pytest.raises(ValueError, match=rf"recipe\.yaml.*{complaint}"):
        read(RECIPE + line)


def test_help_shows_each_fields_docstring_and_default(capsys):
    with pytest.raises(SystemExit):
        command_line.main(["train", "--help"])
    assert "--keep KEEP How many checkpoints to keep. (type: int, default: 2)" in " ".join(
        capsys.readouterr().out.split()
    )


def test_an_empty_recipe_is_refused(tmp_path):
    (tmp_path / "recipe.yaml").write_text("# nothing yet\n")
    with pytest.raises(ValueError, match="is not a recipe"):
        parse(Options, [str(tmp_path / "recipe.yaml")], "train", takes_recipe=True)


def test_a_huge_recipe_is_refused(read):
    with pytest.raises(ValueError, match="more than 65,536 characters"):
        read("#" * 100_000)


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        ("trian", "Did you mean 'train'"),
        ("train --ring_size 2", "Did you mean --ring-size"),
        ("train --learning-rate 1", "Did you mean '--lr'"),
        ("train --lora 8", "Did you mean '--lora-rank'"),
        ("train owner/model", "recipe owner/model does not exist. Name a model after --model"),
        ("train --tokens 1", "tokens is 1, and must be at least 2"),
        ("train --lr -1", "lr is -1"),
        ("train --held-out 1", "less than 1"),
        ("train --data a recipe.yaml", "Put a recipe before the options"),
        ("train --lora-merge", "need --lora-rank"),
        ("train --offload --no-checkpointing", "Leave that on"),
        ("train --engine ddp --deepspeed a.json", "Drop one"),
        ("train --out=", "empty name"),
    ],
)
def test_a_mistake_on_the_command_line_gets_one_line(arguments, complaint, capsys):
    with pytest.raises(SystemExit, match="1"):
        command_line.main(arguments.split())
    [line] = capsys.readouterr().err.replace("'--ring-size'", "--ring-size").splitlines()
    assert line.startswith("ringflash: error: ") and complaint in line


@pytest.mark.parametrize(("module", "remedy"), [("triton", "builds for GPUs"), ("rich", "ringflash[train]")])
def test_a_missing_package_is_named_with_where_it_comes_from(module, remedy, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(command_line, "_run", lambda _: __import__(module))
    with pytest.raises(SystemExit, match="1"):
        command_line.main(["tune"])
    assert module in (said := capsys.readouterr().err) and remedy in said


@pytest.mark.parametrize("command", command_line.COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        command_line.main([*command.split(), "--help"])
    assert f"usage: ringflash {command}" in capsys.readouterr().out
