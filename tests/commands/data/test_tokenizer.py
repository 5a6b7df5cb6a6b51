"""`--tokenizer` and `--chat-template`, on a model with weights."""

import json

import pytest
import tokenizers
import transformers

from ringflash.commands.train import model
from ringflash.commands.train.options import Options
from tests.commands.data.published import answer, user

TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <stop> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
WORDS = ["<unk>", "user", "assistant", "Q", "A"]


@pytest.fixture
def saved(tmp_path):
    def folder(name, words=WORDS, special=("<stop>",), template=None):
        inner = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({x: n for n, x in enumerate(words)}, "<unk>")
        )
        inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        inner.add_special_tokens(list(special))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template)
        tokenizer.save_pretrained(tmp_path / name)
        (tmp_path / name / "model.safetensors").touch()
        return str(tmp_path / name)

    return folder


def tokenizer_of(is_resumed=False, **given):
    return model.tokenizer_of(Options(**given), transformers.LlamaConfig(vocab_size=256), is_resumed)


def test_a_tokenizer_of_another_vocabulary_is_refused_on_pretrained_weights(saved, tmp_path):
    base, other = saved("base"), saved("other", WORDS[::-1], template=TEMPLATE)
    for name in (other, "bytes"):
        with pytest.raises(ValueError, match=f"another vocabulary.*pass --chat-template {name}"):
            tokenizer_of(model=base, tokenizer=name)
    assert tokenizer_of(model=base, tokenizer=other, is_resumed=True).decode([0]) == "A"
    (tmp_path / "base/model.safetensors").unlink()
    assert tokenizer_of(model=base, tokenizer=other).decode([0]) == "A"


def test_a_tokenizer_may_rename_and_add_special_tokens(saved):
    tuned = saved("tuned", special=("<end>", "<call>"))
    assert tokenizer_of(model=saved("base"), tokenizer=tuned).decode([3, 5, 6]) == "Q <end> <call>"


@pytest.mark.parametrize("kind", ["a model", "a Jinja file", "a JSON file"])
def test_another_template_is_written_with_the_models_own_tokens(saved, load, write, tmp_path, kind):
    name = {
        "a model": saved("other", WORDS[::-1], template=TEMPLATE),
        "a Jinja file": write("chat.jinja", TEMPLATE),
        "a JSON file": write("tokenizer_config.json", json.dumps({"chat_template": TEMPLATE})),
    }[kind]
    base = saved("base", template=TEMPLATE.replace("{{ m.role }}", "assistant"))
    file = write("a.jsonl", [{"messages": [user("Q"), answer("A")]}])
    load(file, tokenizer=tokenizer_of(model=base))  # Its cache must not be served for the other template.
    tokenizer = tokenizer_of(model=base, chat_template=str(name))
    document = load(file, tokenizer=tokenizer).parts[0].corpus[0].tolist()
    assert document == [*(token + 2**31 for token in (1, 3, 5, 2)), 4, 5]
    tokenizer.save(tmp_path / "export", 64)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "export").chat_template == TEMPLATE
    assert tokenizer.stop_tokens() == [5]


def test_a_template_that_cannot_serve_is_refused(saved, write, tmp_path):
    base = saved("base", special=("<end>",))
    for name, complaint in [
        (write("chat.jinja", TEMPLATE), "'<stop>', which is not a special token"),
        (base, "holds no chat template"),
        (write("list.json", '{"chat_template": [{"name": "default"}]}'), "holds no chat template"),
        (tmp_path / "missing.jinja", "does not exist"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=complaint):
            tokenizer_of(model=base, chat_template=str(name))
