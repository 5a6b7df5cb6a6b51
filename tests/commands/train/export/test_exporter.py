"""What a run exports, and the checks that come before step 1."""

import errno
import itertools
import json
import os
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path

import peft
import pytest
import torch
import transformers

from ringflash.commands import export, storage
from ringflash.commands.loading import Pretrained
from ringflash.commands.train.loop import Loop
from tests import ranks
from tests.commands.train import published
from tests.commands.train.published import IDS, assert_equal, json_in, tensors_in
from tests.commands.train.runs import engine, pretrained, refusal, saved, settings, train, train_here

TEMPLATE = (
    "{% for x in messages %}{{ x.role }}:{{ x.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
slow = pytest.mark.slow


@pytest.mark.parametrize("name", ["ddp", "fsdp", *(pytest.param(x, marks=slow) for x in ("zero2", "zero3"))])
def test_a_vision_language_model_trains_on_text_and_is_exported_whole(tmp_path, name):
    given = pretrained(tmp_path, "gemma3", max_position_embeddings=48) | engine(name, tmp_path)
    (tmp_path / "base/preprocessor_config.json").write_text("{}")
    given |= {"weight_decay": 0.1, "rope_scaling": {"rope_type": "yarn"}, "resume": True}
    for steps in (1, 2):
        train(2, tmp_path, **given, steps=steps)
    before, after = tensors_in(tmp_path / "base"), tensors_in(tmp_path / "run/model")
    assert after.keys() == before.keys() and any("vision" in key for key in after)
    assert all(torch.equal(x, before[key]) != ("language_model" in key) for key, x in after.items())
    assert all("language_model" in key for key in saved(tmp_path / "run", 2))
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "run/model")
    assert model.config.text_config.rope_parameters["full_attention"]["factor"] == 2
    assert (tmp_path / "run/model/preprocessor_config.json").exists()


def test_a_new_export_keeps_a_users_files_and_none_of_the_old_weights(tmp_path):
    train(1, tmp_path, steps=1, file_bytes=1 << 16)
    model = tmp_path / "run/model"
    (model / "onnx").mkdir()
    for name in ("README.md", "onnx/model.safetensors", "onnx/config.json"):
        (model / name).write_text(name)
    train(1, tmp_path, steps=2, resume=True)
    assert all(
        (model / x).read_text() == x for x in ("README.md", "onnx/model.safetensors", "onnx/config.json")
    )
    assert [path.name for path in model.glob("model*")] == ["model.safetensors"]
    torch.testing.assert_close(tensors_in(model), saved(tmp_path / "run", 2), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "config"), [("model", "config.json"), ("adapter", "base_config/config.json")]
)
def test_a_new_export_sets_aside_each_version_of_the_files_that_a_user_edited(tmp_path, name, config):
    given = published.write(tmp_path, *published.checkpoint("llama")) | {"lora_rank": 2, "lora_merge": True}
    for steps in (1, 2):
        train(1, tmp_path, **given, steps=steps, resume=True)
    folder, edited = tmp_path / "run" / name, [config, "generation_config.json", "tokenizer_config.json"]
    assert not list(folder.glob("replaced*"))
    written = {x: json_in(folder / x) for x in edited}
    for edit in (1, 2):
        for x in edited:
            (folder / x).write_text(json.dumps(written[x] | {"mine": edit}))
        export.main(export.Options(str(tmp_path / "run")))
    for x in edited:
        assert json_in(folder / x) == written[x]
        assert [json_in(folder / f"replaced-{edit}" / x)["mine"] for edit in (1, 2)] == [1, 2]


def with_the_base_replaced_during_the_run(options):
    base, train_steps = Path(options["model"]), Loop.train

    def train_and_replace(*arguments):
        train_steps(*arguments)
        shutil.copytree(base, base.with_name("original"))
        config, tensors = published.checkpoint("llama")
        other = published.write(base.parent / "other", config, {name: 2 * x for name, x in tensors.items()})
        shutil.copytree(other["model"], base, dirs_exist_ok=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Loop, "train", train_and_replace)
        refusal(options, "has changed since it was first read")


def test_an_adapter_is_not_merged_into_a_base_that_was_replaced_during_the_run(tmp_path):
    given = published.write(tmp_path, *published.checkpoint("llama")) | {"lora_rank": 2, "lora_merge": True}
    ranks.run(1, with_the_base_replaced_during_the_run, settings(tmp_path, **given, steps=1, lr=0.0))
    assert not (tmp_path / "run/model").exists()
    export.main(export.Options(str(tmp_path / "run"), model=str(tmp_path / "original")))
    assert_equal(tensors_in(tmp_path / "run/model"), tensors_in(tmp_path / "original"))


def test_resuming_without_checkpoints_does_not_replace_the_model(tmp_path):
    train(1, tmp_path, steps=1)
    shutil.rmtree(tmp_path / "run/checkpoints")
    before = (tmp_path / "run/model/model.safetensors").read_bytes()
    ranks.run(1, refusal, settings(tmp_path, resume=True), "would start anew and replace")
    assert (tmp_path / "run/model/model.safetensors").read_bytes() == before


def test_the_bases_other_files_are_copied_but_not_its_stale_weights_or_over_a_users_edits(tmp_path):
    given = published.write(tmp_path, *published.checkpoint("llama")) | {"resume": True}
    base, model = tmp_path / "base", tmp_path / "run/model"
    stale = ["consolidated.safetensors", "pytorch_model.bin", "pytorch_model.bin.index.json", "README.md"]
    for name in stale:
        (base / name).write_text("{}")
    unsaveable = {"eos_token_id": 2, "temperature": 0.6, "do_sample": False, "pad_token_id": -1}
    (base / "generation_config.json").write_text(json.dumps(unsaveable))
    train(1, tmp_path, **given, steps=1)
    assert (model / "LICENSE").read_text() == "Its terms." and not any((model / x).exists() for x in stale)
    assert json_in(model / "generation_config.json") == unsaveable
    (model / "LICENSE").write_text("And mine.")
    train(1, tmp_path, **given, steps=2)
    assert (model / "LICENSE").read_text() == "And mine."


def test_a_model_that_cannot_be_exported_is_refused_before_step_1(tmp_path):
    given = pretrained(tmp_path) | {"model_config": {"hidden_size": 33, "head_dim": 8}}
    (tmp_path / "base/model.safetensors").unlink()
    ranks.run(2, refusal, settings(tmp_path, **given), "could not be exported.*hidden size")
    assert not (tmp_path / "run/metrics.jsonl").exists()


def with_little_room(options):
    with pytest.MonkeyPatch.context() as patch:
        usage = shutil.disk_usage(".")._replace(free=400_000)
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        with pytest.raises(ValueError, match=r"0\.0004 GB free, and the last checkpoint and the export need"):
            train_here(options)


def test_a_disk_without_room_for_the_export_is_refused_before_step_1(tmp_path):
    ranks.run(1, with_little_room, settings(tmp_path))


def test_a_base_model_tuned_with_an_instruct_tokenizer_stops_at_the_templates_end_token(tmp_path):
    given = pretrained(tmp_path, eos_token_id=255)
    tokenizer = transformers.AutoTokenizer.from_pretrained(given["model"])
    model = transformers.AutoModelForCausalLM.from_pretrained(given["model"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<end>"]})
    tokenizer.save_pretrained(tmp_path / "instruct")
    model.resize_token_embeddings(257, mean_resizing=False)
    model.save_pretrained(tmp_path / "base257")
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": chat}))
    given |= {"model": str(tmp_path / "base257"), "tokenizer": str(tmp_path / "instruct")}
    train(1, tmp_path, **given, data=(str(tmp_path / "chat.jsonl"),), tokens=32, batch=1, steps=15)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_tensors="pt")[
        "input_ids"
    ]
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    assert tuned.generate(prompt, max_new_tokens=9)[0, prompt.shape[1] :].tolist() == [ord("b"), 256]


def with_a_new_template(folder, config, tensors):
    """The options that teach chats whose answers end in <end>, token 3, at which the base does not stop."""
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    given = published.write(folder, config, tensors)
    (folder / "chat.jsonl").write_text(json.dumps({"messages": chat}))
    (folder / "new.jinja").write_text(TEMPLATE)
    return given | {"data": (str(folder / "chat.jsonl"),), "chat_template": str(folder / "new.jinja")}


def test_a_new_template_is_in_the_file_that_held_the_old_one(tmp_path):
    given = with_a_new_template(tmp_path, *published.checkpoint("llama")) | {"tokens": 128}
    train(1, tmp_path, **given, steps=1)
    before, after = (json_in(tmp_path / x / "tokenizer_config.json") for x in ("base", "run/model"))
    assert after == before | {"chat_template": TEMPLATE, "model_max_length": 128}
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model").chat_template == TEMPLATE


def test_a_run_that_resumes_without_naming_its_template_exports_it(tmp_path):
    given = with_a_new_template(tmp_path, *published.checkpoint("llama"))
    train(1, tmp_path, **given, steps=1)
    train(1, tmp_path, **given | {"chat_template": None}, steps=2, resume=True, cached_data=True)
    assert json_in(tmp_path / "run/model/tokenizer_config.json")["chat_template"] == TEMPLATE


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_peft_loads_an_adapter_with_the_rope_and_the_stop_tokens_that_it_was_trained_with(tmp_path, family):
    given = with_a_new_template(tmp_path, *published.checkpoint(family))
    given |= {
        "lora_rank": 2,
        "rope_scaling": {"rope_theta": 1e8},
        "eval_data": (str(tmp_path / "ids.jsonl"),),
    }
    for steps in (1, 2):
        rows = train(1, tmp_path, **given, steps=steps, resume=True)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/adapter", dtype=torch.float32)
    assert model.config.get_text_config().rope_parameters["rope_theta"] == 1e8
    assert model.generation_config.eos_token_id == [2, 3]
    assert model(input_ids=IDS, labels=IDS).loss.item() == pytest.approx(rows[-1]["eval_loss"], rel=1e-5)
    moved = Pretrained(str((tmp_path / "run").rename(tmp_path / "moved"))).model("float32")
    assert moved(input_ids=IDS, labels=IDS).loss.item() == pytest.approx(rows[-1]["eval_loss"], rel=1e-5)


def test_an_adapter_that_changes_no_setting_names_the_base_itself(tmp_path):
    train(1, tmp_path, **published.write(tmp_path, *published.checkpoint("llama")), lora_rank=2, steps=1)
    named = json_in(tmp_path / "run/adapter/adapter_config.json")["base_model_name_or_path"]
    assert named == str(tmp_path / "base") and not list(tmp_path.glob("run/adapter/*/*.safetensors"))


def test_an_adapters_tokenizer_has_the_class_that_the_bases_config_chose(tmp_path):
    given = published.write(tmp_path, *published.checkpoint("qwen3_5"))
    (tmp_path / "base/tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    train(1, tmp_path, **given, lora_rank=2, steps=1)
    own, exported = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / x) for x in ("base", "run/adapter")
    )
    assert type(exported) is type(own)


def test_lora_is_refused_if_the_frozen_head_could_never_write_the_stop_token(tmp_path):
    config, tensors = published.checkpoint("llama")
    head = tensors["lm_head.weight"]
    head[3] = head[4] + 0.018 * head[5]  # as in SmolLM2-135M
    given = with_a_new_template(tmp_path, config, tensors) | {"lora_rank": 2, "steps": 1}
    ranks.run(1, refusal, settings(tmp_path, **given), "answers end in <end>.*never learn to stop")
    train(1, tmp_path, **given | {"data": (str(tmp_path / "ids.jsonl"),)})  # Text does not end in it.

    head[3] = head[4] + 0.17 * head[5]  # as in its instruction-tuned version
    train(1, tmp_path / "tuned", **given | with_a_new_template(tmp_path / "tuned", config, tensors))


STEPS = {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink"}


def export_until(run, last, ending):
    """Export in a child process, which ends before its `last` step in the run's folder. True if it did."""
    steps = itertools.count(1)

    def audit(event, arguments):
        is_step = event in STEPS and str(arguments[0]).startswith(f"{run}/.model")
        if (is_step or event in ("os.rename", "os.remove", "os.rmdir")) and next(steps) == last:
            signal.raise_signal(ending)

    child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            sys.addaudithook(audit)
            export.main(export.Options(str(run)))
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] != 0


def kill_at_every_step(folder, ending):
    run, clean = folder / "run", folder / "clean"
    old = tensors_in(run / "model")
    shutil.copytree(run, clean)
    export.main(export.Options(str(run)))
    new, files = tensors_in(run / "model"), sorted(x.name for x in (run / "model").iterdir())
    seen = Counter()
    for step in itertools.count(1):
        shutil.rmtree(run)
        shutil.copytree(clean, run)
        if not export_until(run, step, ending):
            return seen
        whole = storage.whole_version_of(run / "model")
        is_new = json_in(whole / "export.json")["step"] == 2
        assert_equal(tensors_in(whole), new if is_new else old)
        assert sorted(x.name for x in whole.iterdir()) == files
        assert (whole / "notes/mine.txt").read_text() == "Mine."
        seen[whole.name, is_new] += 1
        if {x.name for x in run.glob(".model.*")} - {".model.partial"}:  # The next export tidies up.
            export.main(export.Options(str(run)))
            assert (run / "model/notes/mine.txt").read_text() == "Mine." and not list(run.glob(".model.*"))


def with_a_stale_export(folder):
    given = published.write(folder, *published.checkpoint("llama")) | {"resume": True}
    train(1, folder, **given, steps=1)
    (folder / "run/model/notes").mkdir()
    (folder / "run/model/notes/mine.txt").write_text("Mine.")
    (folder / "run/model").rename(folder / "first")
    train(1, folder, **given, steps=2)
    shutil.rmtree(folder / "run/model")
    (folder / "first").rename(folder / "run/model")


@slow
@pytest.mark.parametrize(("ending", "between_renames"), [(signal.SIGKILL, 1), (signal.SIGINT, 0)])
def test_a_kill_at_any_step_of_a_second_export_leaves_a_whole_export_and_the_users_files(
    tmp_path, ending, between_renames
):
    with_a_stale_export(tmp_path)
    [seen] = ranks.run(1, kill_at_every_step, tmp_path, ending)
    assert seen["model", False] > 20 and seen["model", True] > 5
    assert seen[".model.replaced", False] == between_renames


def test_an_old_export_that_a_reader_keeps_from_being_deleted_does_not_stop_new_ones(tmp_path, monkeypatch):
    def busy(*_, **__):
        raise OSError(errno.ENOTEMPTY, "NFS keeps a file that is open")

    with_a_stale_export(tmp_path)
    run, remove = tmp_path / "run", os.rmdir
    with monkeypatch.context() as patch:
        patch.setattr(os, "rmdir", lambda x, **y: (busy if ".model." in str(x) else remove)(x, **y))
        for _ in range(2):
            export.main(export.Options(str(run)))
    assert json_in(run / "model/export.json")["step"] == 2 and (run / "model/notes/mine.txt").exists()
    export.main(export.Options(str(run)))
    assert not list(run.glob(".model.*"))
