"""Which files of a folder are read. Unless a test says otherwise, a file's one document is its name."""

import json

import pytest

from ringflash.commands.data.files import text
from tests.commands.data.test_files import parquet

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        ("train/a.txt", "validation/a.txt", "test/a.txt"),
        ("wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"),
        ("Train.txt", "Val.txt", "TEST.txt"),
        ("ptb/train", "ptb/dev", "ptb/test"),
        ("corpus.txt", "valid.txt", "test/a.txt"),
        ("train.jsonl", "valid.jsonl", "test/a.jsonl"),
        ("train/test/a.py", "dev/a.py", "test/train/a.py"),
    ],
)
def test_held_out_files_are_read_only_when_their_split_is_asked_for(read, folder, train, validation, test):
    data = folder("README.md", train, validation, test)
    assert read(data) == [train]
    assert read(data, eval_data=(str(data),)) == [validation]
    assert read(data, split=("test",)) == [test]
    assert set(read(data, split=("all",))) - {"README.md"} == {train, validation, test}


@pytest.mark.parametrize("suffix", ["txt", "jsonl"])
def test_a_script_beside_the_splits_is_not_data(read, folder, suffix):
    assert read(folder("prepare.py", f"train.{suffix}", f"val.{suffix}")) == [f"train.{suffix}"]


@pytest.mark.parametrize("name", ["test.jsonl", "test/a.txt", "data/test_sft-00000-of-00001.parquet"])
def test_a_folders_only_split_is_not_trained_on_if_it_is_held_out(read, folder, name):
    data, split = folder(name), "test_sft" if "sft" in name else "test"
    with pytest.raises(ValueError, match=f"is held out. To train on it, pass --split {split}"):
        read(data)
    assert read(data, split=(split,)) == read(data / name) == [name]


def test_a_shells_glob_does_not_bring_in_the_test_split(read, folder):
    names = ["wiki.test.tokens", "wiki.train.tokens"]
    files = [folder(*names) / name for name in names]
    with pytest.raises(ValueError, match=r"wiki\.test\.tokens, whose name marks it as held out"):
        read(*files)
    assert read(*files, split=("all",)) == read(*files, split=("test", "auto")) == names


@pytest.mark.parametrize(
    ("names", "complaint", "train"),
    [
        (["books.jsonl", "night-train.jsonl"], "books.jsonl is in none", "night-train.jsonl"),
        (["emma.txt", "night train.txt"], "emma.txt is in none", "night train.txt"),
        (["emma.txt", "the test of time.txt"], "time.txt may be the split test", "emma.txt"),
    ],
)
def test_a_name_that_may_not_mean_a_split_loses_no_file(read, folder, names, complaint, train):
    with pytest.raises(ValueError, match=f"{complaint}.*--split train.*--split all"):
        read(data := folder(*names))
    assert read(data, split=("all",)) == names and read(data, split=("train",)) == [train]


@pytest.mark.parametrize(
    "names",
    [
        ["README.md", "index.js", "package.json", "docs/training.md", "test/a.js", "test/cases.csv"],
        ["model.py", "test.py", "train.py"],
        ["README.md", "src/a.c", "test/a.c", "test/input.txt"],
        ["one/package.json", "one/test/a.js", "two/main.go"],
    ],
)
def test_a_source_repository_is_read_whole_as_text(read, folder, names):
    assert read(folder(*names, **{"logo.png": PNG})) == names


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train/a.txt", "ab"),
        ("wiki.train.tokens", "ab"),
        ("a.json", '[{"text": "ab"}]'),
        ("a.csv", "text\nab"),
    ],
)
def test_a_makefile_does_not_turn_a_dataset_into_source_code(read, folder, name, content):
    data = folder("Makefile", **{name: content})
    with pytest.raises(ValueError, match=f"Makefile, as source code does, and {name}, as a dataset does"):
        read(data)
    assert read(data, split=("train",), exclude=("Makefile",)) == ["ab"]


def test_a_repository_that_holds_a_dataset_is_refused_with_the_flags_that_choose(read, folder):
    data = folder("setup.py", "data/test.jsonl", "data/train.jsonl")
    with pytest.raises(
        ValueError, match=r"setup\.py, as source code does.*--data-format text.*--split train"
    ):
        read(data)
    assert read(data, split=("train",)) == ["data/train.jsonl"]
    assert read(data, exclude=("data",)) == ["setup.py"]
    assert read(data, data_format="text")[::2] == ["setup.py", '{"text": "data/train.jsonl"}']


@pytest.mark.parametrize(
    ("kept", "other", "complaint"),
    [
        ("a.jsonl", "convert.py", "holds records, such as a.jsonl, and other files"),
        ("train.jsonl", "parquet/train.parquet", "the same data in two formats"),
        ("a.jsonl", "a.jsonl.zst", "the same data in two formats"),
        ("a.txt", "book.pdf", "book.pdf cannot be read"),
    ],
)
def test_a_stray_file_is_refused_until_it_is_excluded(read, folder, kept, other, complaint):
    data = folder(kept, **{other: PNG}) if other == "book.pdf" else folder(kept, other)
    with pytest.raises(ValueError, match=f"{complaint}.*--exclude"):
        read(data)
    assert read(data, exclude=(other,)) == [kept]


def test_plain_text_beside_records_is_data_too(read, folder):
    assert read(folder("README.md", "a.jsonl", "notes.txt")) == ["a.jsonl", "notes.txt"]


def test_a_copy_of_records_is_refused_under_any_name_and_in_shards(read, write):
    records = [{"text": f"record {n}"} for n in range(30)]
    write("data/parts/0.parquet", parquet(records[:15]))
    write("data/parts/1.parquet", parquet(records[15:]))
    data = write("data/whole.jsonl", records).parent
    with pytest.raises(ValueError, match=r"whole\.jsonl and .*0\.parquet hold the same data"):
        read(data)
    assert read(data, exclude=("whole.*",)) == [record["text"] for record in records]


def test_a_link_to_a_file_of_the_folder_is_read_once(read, folder):
    data = folder("a.txt", "c.txt")
    (data / "b.txt").symlink_to(data / "a.txt")
    assert read(data) == ["a.txt", "c.txt"]


REPOSITORY = ["a.py", "pyproject.toml", "uv.lock", "docs/a.md", "src/b.py", "src/docs/c.md"]


@pytest.mark.parametrize(
    ("globs", "left_out"),
    [
        (["*.lock", "docs"], ["uv.lock", "docs/a.md", "src/docs/c.md"]),
        (["/docs/"], ["docs/a.md"]),
        (["src/**/*.md", "*.toml"], ["src/docs/c.md", "pyproject.toml"]),
        (["*.py", "!b.py"], ["a.py"]),
    ],
)
def test_exclude_takes_globs_as_in_a_gitignore(read, folder, globs, left_out):
    data = folder(*REPOSITORY)
    assert read(data) == REPOSITORY
    assert read(data, exclude=tuple(globs)) == [name for name in REPOSITORY if name not in left_out]


@pytest.mark.parametrize("top", ["", "one/"])
def test_a_repository_is_read_without_what_git_ignores(read, folder, top):
    kept = [f"{top}{name}" for name in ("package.json", "src/a.js", "src/kept.log")]
    others = [f"{top}{name}" for name in ("a.log", "secrets.js", "node_modules/x/a.js", "src/gen/a.js")]
    rules = {
        f"{top}.gitignore": "node_modules/\n*.log\n/secrets.js",
        f"{top}src/.gitignore": "!kept.log\n/gen",
    }
    data = folder(*kept, *others, **rules)
    assert read(data) == kept and sorted(read(data, split=("all",))) == sorted(kept + others)


def test_a_gitignore_never_hides_a_dataset(read, folder):
    assert "a.txt" in read(folder("Makefile", "a.txt", **{".gitignore": "*.txt\ndata"}))
    with pytest.raises(ValueError, match="as a dataset does"):
        read(folder("setup.py", "data/train.jsonl"))


def test_a_pdf_in_a_split_of_text_is_refused(read, folder):
    assert read(folder("train/a.txt", "test/a.txt", **{"all.zip": PNG})) == ["train/a.txt"]
    with pytest.raises(ValueError, match=r"train/b\.pdf cannot be read"):
        read(folder(**{"train/b.pdf": "%PDF-1.4\n1 0 obj"}))


def test_a_glob_that_leaves_nothing_out_is_refused(read, folder):
    with pytest.raises(ValueError, match=r"--exclude '\*\.lokc' leaves nothing out"):
        read(folder(*REPOSITORY), exclude=("docs", "*.lokc"))


def test_a_glob_may_leave_out_files_of_the_evaluation_data_alone(read, folder, write):
    held_out = (str(folder("a.txt", "b.txt")),)
    assert read(write("c.txt", "trained on"), eval_data=held_out, exclude=("b.txt",)) == ["a.txt"]


def test_join_makes_each_folder_one_document_with_each_file_after_its_path(read, write, tmp_path):
    for name, content in {"b.py": "x = 1\n", "pkg/__init__.py": "", "pkg/a.py": "y"}.items():
        write(f"one/{name}", content)
    write("two/package.json", "{}")
    entries = [
        tmp_path / "one",
        tmp_path / "two",
        write("a.txt", "alone"),
        write("b.jsonl", [{"text": "ab"}]),
    ]
    assert read(*entries) == ["x = 1\n", "{}", "alone", "ab"]
    assert read(*entries, join=True) == [
        "b.py\nx = 1\n\npkg/__init__.py\n\npkg/a.py\ny\n\n",
        "package.json\n{}\n\n",
        "alone",
        "ab",
    ]


def test_join_cuts_a_folder_longer_than_any_context_and_loses_nothing(read, write, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 10)
    write("data/a", "a\n")
    documents = read(write("data/b", "line\n" * 7).parent, join=True)
    assert documents == ["a\na\n\nb\n" + "line\n" * 3, "line\n" * 3, "line\n\n"]


def test_join_keeps_to_the_split_and_refuses_records(read, folder, write):
    assert read(folder("train/a.txt", "test/a.txt"), join=True) == ["train/a.txt\ntrain/a.txt\n\n"]
    with pytest.raises(ValueError, match=r"--join joins text, and a\.jsonl holds records"):
        read(write("records/a.jsonl", [{"text": "ab"}]).parent, join=True)


@pytest.mark.parametrize("last", ["*a29", "{<<: [*a29, *a29]}", "&own [*own]"])
def test_a_card_with_nested_aliases_is_refused_at_once(read, folder, last):
    levels = [f"a{n}: &a{n} {{x: *a{n - 1}, y: *a{n - 1}}}" for n in range(1, 30 if "a29" in last else 1)]
    card = "\n".join(["---", "a0: &a0 {x: 1}", *levels, "configs:", f"- config_name: {last}", "---", ""])
    with pytest.raises(ValueError, match=r"README\.md .* past the limit of 500,000 values"):
        read(folder("a.jsonl", **{"README.md": card}))


def test_a_card_may_have_aliases(read, folder):
    config = {"config_name": "default", "data_files": "FILES"}
    card = f"---\nfiles: &files a.jsonl\nconfigs:\n- {json.dumps(config)}\n---\n".replace('"FILES"', "*files")
    assert read(folder("a.jsonl", "b.jsonl", **{"README.md": card})) == ["a.jsonl"]
