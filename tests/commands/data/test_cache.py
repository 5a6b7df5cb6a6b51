import json
import os
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from ringflash.commands.data import reading
from ringflash.commands.data.cache import Cache, Corpus
from ringflash.commands.data.files import formats
from ringflash.commands.data.files.request import Request
from ringflash.commands.data.reading import Reading


def test_the_cache_is_reused_until_a_file_or_an_option_changes(read, write, monkeypatch):
    file = write("a.jsonl", [{"text": "first", "body": "body", "content": "content"}])
    read(file)
    with monkeypatch.context() as patch:
        patch.delattr(Reading, "documents")
        assert read(file) == ["first"]
    assert read(file, text_column=("body",)) == ["body"]
    assert read(file, ignore_fields=("text",)) == ["content"]
    assert read(file, data_format="text") == [file.read_text()]
    assert read(write("a.jsonl", [{"text": "other"}])) == ["other"]


def test_another_version_of_the_reading_has_another_cache(load, write, monkeypatch):
    before = load(file := write("a.txt", "text")).parts[0].corpus.folder
    monkeypatch.setattr(reading, "VERSION", reading.VERSION + 1)
    assert load(file).parts[0].corpus.folder != before


@pytest.mark.parametrize("name", ["tokens.bin", "edges.bin", "corpus.json"])
@pytest.mark.parametrize(
    "damage", [lambda x: x[:16] + bytes(8) + x[24:], lambda x: x[:-4]], ids=["zeros", "cut"]
)
def test_a_damaged_file_is_refused_by_name(load, write, name, damage):
    data = load(file := write("a.jsonl", [{"text": "some text"}] * 4))
    path = data.parts[0].corpus.folder / name
    path.write_bytes(damage(path.read_bytes()))
    for began in (None, data.identity):
        with pytest.raises(ValueError, match=f"{name} is damaged"):
            load(file, began=began)


def test_a_later_format_is_refused(load, write):
    data = load(file := write("a.txt", "text"))
    path = data.parts[0].corpus.folder / "corpus.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    with pytest.raises(ValueError, match="has format 2, and this ringflash reads up to 1"):
        load(file, began=data.identity)


def test_each_job_checks_a_corpus_once(load, write, monkeypatch):
    corpus, checks = load(write("a.txt", "text")).parts[0].corpus, []
    monkeypatch.setattr(Corpus, "verify", lambda _: checks.append(1))
    for job in ("one", "one", "two", "two"):
        Cache(str(corpus.folder.parent), job).find(corpus.digest)
    assert len(checks) == 2


@pytest.mark.parametrize(
    ("name", "around"),
    [("a.jsonl", ("", "\n", "")), ("a.json", ("[", ",", "]")), ("a.csv", ("text\n", "\n", ""))],
)
def test_memory_does_not_grow_with_the_corpus(load, write, name, around):
    record = "x" * 10_000 if name == "a.csv" else json.dumps({"text": "x" * 10_000})

    def peak(megabytes):
        file = write(name, around[0] + around[1].join([record] * 100 * megabytes) + around[2])
        tracemalloc.start()
        load(file)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    small = peak(4)
    assert peak(24) < small + 2**20


def test_a_large_row_group_of_parquet_is_not_held_in_memory(tmp_path):
    texts = [os.urandom(500).hex() for _ in range(40_000)]
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path := tmp_path / "a.parquet")
    before = pyarrow.total_allocated_bytes()
    most = max(pyarrow.total_allocated_bytes() for _ in formats.rows(path, "parquet", Request(path.name)))
    assert most - before < 10 * 2**20
