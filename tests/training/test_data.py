import gzip
import json
import logging
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from ringflash.training.data import records
from ringflash.training.data.cache import tokenised
from ringflash.training.data.tokenizer import BYTES, NO_TARGET, Tokenizer

TEXTS = ["Größe\nzwei Zeilen\n", "日本語 \u2028 🙂\n"]
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "2+2?"},
    {"role": "assistant", "content": "Four."},
    {"role": "user", "content": "Four."},
    {"role": "assistant", "content": "Yes."},
]
SAVED = {
    "clean": lambda text: text.encode(),
    "utf-8 mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.fixture
def load(tmp_path):
    def documents(*paths, tokenizer=None):
        files = records.find_files(map(str, paths))
        corpus = tokenised(files, tokenizer or Tokenizer(BYTES, 256), str(tmp_path / ".cache"))
        return [corpus[n] for n in range(len(corpus))]

    return documents


@pytest.fixture
def write(tmp_path):
    def file(name, content):
        (path := tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return file


def as_text(documents):
    return [bytes((document & ~NO_TARGET).tolist()).decode() for document in documents]


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them_give_the_same_tokens(load, write, save):
    assert as_text(load(write("a.txt", save(TEXTS[0])))) == TEXTS[:1]
    assert as_text(load(write("a.jsonl", save(LINES)))) == TEXTS


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.jsonl", "\n \n" + LINES.replace("}\n", "} \n\n")),
        ("a.jsonl", LINES.rstrip("\n")),
        ("a.jsonl", LINES.replace("}\n", "}\n\ufeff")),
        ("A.JSONL.GZ", gzip.compress(LINES.encode())),
        ("a.json", LINES),
        ("a.json", json.dumps([{"text": text, "id": 1} for text in TEXTS], indent=2)),
    ],
    ids=["blank lines", "no last newline", "joined files", "capitals", "lines as .json", "a list"],
)
def test_other_shapes_of_json_lines(load, write, name, content):
    assert as_text(load(write(name, content))) == TEXTS


def test_parquet_reads_as_json_lines_do(load, tmp_path):
    rows = [{"text": TEXTS[0]}, {"input_ids": [65, 66]}, {"messages": CHAT}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    table = pyarrow.table({key: [row.get(key) for row in rows] for key in ("text", "input_ids", "messages")})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    ours, theirs = (load(tmp_path / name) for name in ("a.parquet", "a.jsonl"))
    assert len(ours) == 3 and all(map(np.array_equal, ours, theirs))


def test_a_folder_gives_its_files_in_order_without_hidden_and_binary_ones(load, write, tmp_path, caplog):
    for name in ("data/b.md", "data/a/c.py", "data/.git/config", "data/.hidden"):
        write(name, name)
    write("data/picture.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    write("data/empty.txt", "")
    (tmp_path / "data/a/loop").symlink_to(tmp_path / "data")
    with caplog.at_level(logging.WARNING):
        assert as_text(load(tmp_path / "data")) == ["data/b.md", "data/a/c.py"]
    assert "picture.png" in caplog.text


def test_only_a_chats_answers_are_targets(load, write):
    [document] = load(write("a.jsonl", json.dumps({"messages": CHAT})))
    assert as_text([document])[0].startswith("<system>Be brief.<end><user>2+2?<end><assistant>")
    assert as_text([document[document < NO_TARGET]]) == ["Four.<end>Yes.<end>"]


@pytest.mark.hub
def test_a_real_tokenizer_ends_documents_and_finds_answers(load, write):
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    file = write("a.jsonl", LINES + json.dumps({"messages": CHAT}))
    text, _, chat = load(file, tokenizer=Tokenizer(name, 49152))
    stock = AutoTokenizer.from_pretrained(name)
    assert text.tolist() == [*stock(TEXTS[0])["input_ids"], stock.eos_token_id]
    assert (chat & ~NO_TARGET).tolist() == stock.apply_chat_template(CHAT, return_dict=False)
    assert stock.decode(chat[chat < NO_TARGET].tolist()) == "Four.<|im_end|>Yes.<|im_end|>"


def test_given_ids_keep_their_labels_and_lose_their_padding(load, write):
    row = {"input_ids": [0, 7, 8, 9], "labels": [-100, -100, 8, 9], "attention_mask": [0, 1, 1, 1]}
    [document] = load(write("a.jsonl", json.dumps(row)))
    assert document.tolist() == [7 | NO_TARGET, 8, 9]


@pytest.mark.parametrize(
    "line, complaint",
    [
        ('{"text": "cut', "not valid JSON"),
        ('"words"', "a record is an object"),
        ('{"txt": "a"}', "needs a value for text"),
        ('{"text": 5}', "must be a string"),
        ('{"text": "a", "text": "b"}', "appears twice"),
        ('{"text": "\\ud800"}', "half a character"),
        ('{"input_ids": [1, 256]}', "outside the model's vocabulary"),
        ('{"input_ids": [1, -1]}', "outside the model's vocabulary"),
        ('{"input_ids": [1, 2.0]}', "whole numbers"),
        ('{"input_ids": [1, 1000000000000000000000]}', "too large"),
        ('{"input_ids": [1, 2], "labels": [2, 3]}', "unshifted"),
        ('{"messages": [{"role": "asistant", "content": "a"}]}', "Did you mean 'assistant'"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "nothing to learn"),
        ('{"text": ' + "[" * 100_000, "nested deeper"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_bad_record_is_named_by_file_and_line(load, write, tmp_path, line, complaint):
    file = write("a.jsonl", f"{LINES}\n{line}\n{LINES}".encode(errors="surrogateescape"))
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 4.*{complaint}"):
        load(file)
    assert not [path for path in (tmp_path / ".cache").iterdir() if path.is_dir()]


@pytest.mark.parametrize(
    "name, content, complaint",
    [
        ("a.txt", "", "no document"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "is damaged"),
        ("a.parquet", "PAR1 and no more", "cannot be read as Parquet"),
        ("a.pkl", b"\x80\x04\x95\0\0", "not utf-8 text"),
    ],
    ids=["empty", "cut gzip", "cut parquet", "pickle"],
)
def test_a_bad_file_is_named(load, write, name, content, complaint):
    with pytest.raises(ValueError, match=f"{name}.*{complaint}"):
        load(write(name, content))


def test_a_line_past_the_limit_is_refused_before_it_is_read(load, write, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 1000)
    file = write("a.jsonl.gz", gzip.compress(b" " * 2**24) * 1000)
    with pytest.raises(ValueError, match="line 1: longer than the limit of 1,000"):
        load(file)


def test_the_cache_is_reused_until_a_file_changes(load, write, monkeypatch):
    file = write("a.txt", "first")
    load(file)
    with monkeypatch.context() as patch:
        patch.delattr(Tokenizer, "documents")
        assert as_text(load(file)) == ["first"]
    assert as_text(load(write("a.txt", "other"))) == ["other"]


def test_memory_does_not_grow_with_the_corpus(write, tmp_path):
    def peak(megabytes):
        file = write(f"{megabytes}.jsonl", (json.dumps({"text": "x" * 10_000}) + "\n") * 100 * megabytes)
        tracemalloc.start()
        tokenised([file], Tokenizer(BYTES, 256), str(tmp_path))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    small = peak(4)
    assert peak(32) < small + 2**20
