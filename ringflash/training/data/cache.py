"""The tokenised corpus: written once, then memory-mapped by every rank of every run."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from rich import progress
from rich.console import Console

from ringflash import textfiles
from ringflash.training import storage
from ringflash.training.data.records import read_records
from ringflash.training.data.tokenizer import NO_TARGET, Document, Tokenizer

FORMAT = 1


class Corpus:
    """A cache entry. `corpus[i]` is a document."""

    def __init__(self, folder: Path) -> None:
        summary = json.loads((folder / "corpus.json").read_text())
        self.digest: str = summary["digest"]
        self.tokens: int = summary["tokens"]
        self.longest_example: int = summary["longest_example"]
        self._ids = np.memmap(folder / "tokens.bin", "<u4", "r", shape=self.tokens)
        self._edges = np.memmap(folder / "edges.bin", "<i8", "r", shape=summary["documents"] + 1)

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, index: int) -> Document:
        return self._ids[self._edges[index] : self._edges[index + 1]]


def tokenised(files: list[Path], tokenizer: Tokenizer, cache: str | None = None) -> Corpus:
    """The files' corpus. The first process to ask for it builds it while the others wait."""
    root = Path(cache).expanduser() if cache else textfiles.cache_folder("data")
    root.mkdir(parents=True, exist_ok=True)
    folder = root / _key(files, tokenizer)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with storage.new_folder(folder) as draft:
                summary = _write(_documents(files, tokenizer), draft)
                if not summary["documents"]:
                    raise ValueError(f"the data ({files[0]}) has no document of two tokens or more.")
                (draft / "corpus.json").write_text(json.dumps(summary))
    try:
        return Corpus(folder)
    except (ValueError, KeyError, FileNotFoundError) as error:
        raise ValueError(f"the data cache {folder} is damaged ({error}). Delete it.") from None


def is_example(document: Document) -> bool:
    """Whether the document has a prompt, which its targets make no sense without."""
    return bool(document[1:].max(initial=0) >= NO_TARGET)


def _key(files: list[Path], tokenizer: Tokenizer) -> str:
    key = hashlib.sha256(f"{FORMAT} {tokenizer.fingerprint()}".encode())
    for path in files:
        stat = path.stat()
        identity = [str(path.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        key.update(json.dumps(identity).encode())
    return key.hexdigest()[:32]


def _documents(files: list[Path], tokenizer: Tokenizer) -> Iterator[Document]:
    columns = (
        progress.TextColumn("Tokenising"),
        progress.BarColumn(),
        progress.TextColumn("{task.completed:,} of {task.total:,} files, {task.fields[n]:,} tokens"),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True)) as bar:
        task, tokens = bar.add_task("", total=len(files), n=0), 0
        paths = bar.track(files, task_id=task)
        for document in tokenizer.documents(row for path in paths for row in read_records(path)):
            tokens += len(document)
            bar.update(task, n=tokens)
            yield document


def _write(documents: Iterable[Document], folder: Path) -> dict[str, Any]:
    digest = hashlib.sha256()
    count = tokens = longest_example = 0
    with open(folder / "tokens.bin", "wb") as ids, open(folder / "edges.bin", "wb") as edges:
        edges.write(bytes(8))
        for document in documents:
            count, tokens = count + 1, tokens + len(document)
            if is_example(document):
                longest_example = max(longest_example, len(document))
            content, edge = document.astype("<u4").tobytes(), tokens.to_bytes(8, "little")
            ids.write(content)
            edges.write(edge)
            digest.update(content + edge)
    return {
        "format": FORMAT,
        "documents": count,
        "tokens": tokens,
        "longest_example": longest_example,
        "digest": digest.hexdigest(),
    }
